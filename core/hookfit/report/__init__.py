"""Means, metrics, the clock and the progress bar. Nothing here changes a weight."""
