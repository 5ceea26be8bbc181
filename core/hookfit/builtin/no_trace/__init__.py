"""The built-in plugin `no-trace`. Start with `plugin.py`."""
