"""`python -m warmloop` is the `warmloop` command."""

from warmloop.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
