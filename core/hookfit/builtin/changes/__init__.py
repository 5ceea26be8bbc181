"""The built-in plugin `changes`. Start with `plugin.py`."""
