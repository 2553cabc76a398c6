"""`warmloop demo`. Every figure that it prints is the bill of a request that was really sent."""
