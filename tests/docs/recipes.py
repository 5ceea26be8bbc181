"""Loading and running the recipes in docs/examples."""

import importlib.util
import io
import sys
from contextlib import redirect_stdout
from unittest import mock

import torch

from reference import (
    ROOT,
)

EXAMPLES = ROOT / "docs" / "examples"


def recipe(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_script(name, *arguments):
    """What the recipe prints when it is run with these arguments."""
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), redirect_stdout(printed):
        recipe(name).main()
    return printed.getvalue()


def seeded(build, *arguments):
    torch.manual_seed(0)
    return build(*arguments)
