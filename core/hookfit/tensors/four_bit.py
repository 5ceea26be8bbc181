"""Loading the 4-bit layers of bitsandbytes, which cannot load their own `state_dict`.

Such a layer saves its packed `weight`, and beside it the scales that give the bits their meaning,
under keys such as `weight.absmax`. Its `load_state_dict` knows only the first.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hookfit.values.types import Tree


def scale_keys(live: Mapping[str, Tree]) -> dict[str, list[str]]:
    """For each 4-bit weight in a `state_dict(keep_vars=True)`, the keys of its scales."""
    found: dict[str, list[str]] = {
        key: [] for key, value in live.items() if getattr(value, "quant_state", None) is not None
    }
    if found:
        for key in live:
            for owner in (key.rsplit(".", 1)[0], key.rsplit(".", 2)[0]):
                if owner != key and owner in found:
                    found[owner].append(key)
                    break
    return found


def set_scales(weight: Any, scales: Mapping[str, Tensor]) -> None:
    """In place, because the layer refers to the same `quant_state` as its weight."""
    copies = {key: value.clone() for key, value in scales.items()}
    loaded = type(weight.quant_state).from_dict(copies, weight.device)
    vars(weight.quant_state).update(vars(loaded))
