"""Running means, the clock, record keys and the progress bar. Nothing here changes a weight."""
