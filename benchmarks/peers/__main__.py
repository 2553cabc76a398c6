"""Makes this folder a package beside the other benchmarks, whose data reading it shares."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from peers.command import main

    main()
