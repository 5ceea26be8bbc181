"""What every plugin for an experiment tracker needs, whichever service it speaks to."""
