"""The loop and the parts that it runs on. Read `loop.py` first, and then `run.py`."""
