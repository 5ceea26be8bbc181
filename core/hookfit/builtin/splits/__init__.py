"""The built-in plugin `splits`. `plugin.py` reads the losses, and `verdict.py` judges them."""
