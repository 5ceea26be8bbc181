"""Entry points, set-up, the loop and snapshots. Read `loop.py` and `run.py` first."""
