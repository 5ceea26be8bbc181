"""The built-in checks, in one file for each subject."""

from hookfit_doctor.checks import data, gradients, loss, model, repeats, sequences, updates
from hookfit_doctor.findings import Check

CHECKS = [
    each
    for subject in (data, repeats, loss, model, sequences, gradients, updates)
    for each in vars(subject).values()
    if isinstance(each, Check)
]
