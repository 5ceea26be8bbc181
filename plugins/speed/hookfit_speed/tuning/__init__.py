"""The search behind `Autotune`. `search.py` leads it, and is the place to start reading."""
