"""Reading weights that an index spreads over several files, as Hugging Face libraries save them."""

import os
from functools import partial
from pathlib import Path

from torch import Tensor

from hookfit import ResumeError
from hookfit.toolkit import read_json
from hookfit_checkpoint import tensorfile
from hookfit_checkpoint.contents import errors_as_damage
from hookfit_checkpoint.manifest import damaged

SUFFIX = ".safetensors.index.json"


def find(folder: Path) -> Path | None:
    """The index in a folder, if it has one."""
    usual, found = folder / f"model{SUFFIX}", sorted(folder.glob(f"*{SUFFIX}"))
    if len(found) > 1 and usual not in found:
        names = " and ".join(path.name for path in found)
        raise ResumeError(f"{folder} has {names}. Pass the one that you mean.")
    return usual if usual in found else next(iter(found), None)


def read(index: Path) -> dict[str, Tensor]:
    """The tensors that the index lists, memory-mapped."""
    listing = read_json(index, {"weight_map": {str: str}}, damaged=partial(damaged, index))
    if not (files := listing["weight_map"]):
        raise damaged(index, "its 'weight_map' is empty")
    opened: dict[str, dict[str, Tensor]] = {}
    for name, file in files.items():
        if Path(file).name != file:
            raise damaged(index, f"it lists {file!r:.80}, which is no file name in its folder")
        path = index.parent / file
        if file not in opened:
            if not os.path.isfile(path):
                raise ResumeError(f"{index} lists {file:.200}, which is missing. Fetch that file.")
            with errors_as_damage(path):
                opened[file] = tensorfile.read(path)[0]
        if name not in opened[file]:
            raise ResumeError(
                f"{index} says that {name!r} is in {file}, which lacks it. The files may be from "
                "two saves. Fetch the whole folder again."
            )
    return {name: opened[file][name] for name, file in files.items()}
