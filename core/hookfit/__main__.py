"""`python -m hookfit` is the same as the `hookfit` command."""

import sys

from hookfit.toolkit import run_command

if __name__ == "__main__":
    sys.exit(run_command())
