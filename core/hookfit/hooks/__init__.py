"""The plugin system. `hookspecs.py` declares the hooks, and `dispatch.py` calls them."""
