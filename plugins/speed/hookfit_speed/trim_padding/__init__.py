"""Running the rows of a batch in groups of like length, without their padding.

padding.py      finds the padding in a batch and in a module's arguments
groups.py       divides the rows into groups
calls.py        calls a module once for each group, and joins the outputs
casts.py        lets the groups share autocast's copies of frozen weights
experiment.py   finds out which modules can be called that way, with the same results
steady.py       turns dropout off for that experiment
closeness.py    compares its passes
readers.py      finds the metrics that would see what was left out
watch.py        notices what has changed in a module since
host_copies.py  keeps the lengths of rows where the host can read them
trimmer.py      keeps the findings, and checks in each step that the loss has read no padding
"""

from hookfit_speed.trim_padding.plugin import TrimPadding
from hookfit_speed.trim_padding.trimmer import Trimmer

__all__ = ["TrimPadding", "Trimmer"]
