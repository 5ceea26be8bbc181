"""The plugins that every run has. `hooks/defaults.py` lists them, and imports each when needed.

They keep hookfit's promises with the same hooks and public names that any plugin can use.
"""
