"""Choosing the parts of a model that FSDP gathers one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

# Below this, a gather of its own costs more time than it saves memory.
_LEAST_PARAMETERS = 100_000


def find_blocks(model: nn.Module, chosen: Callable[[nn.Module], bool] | None) -> list[nn.Module]:
    """Inner blocks before outer ones. One that shares a parameter with the outside is left out."""
    if chosen is None:
        found = list(_layers(model))
    else:
        found = [each for each in model.modules() if each is not model and chosen(each)]
    uses = _uses(model)
    return [
        block
        for block in reversed(found)
        if (inside := _uses(block)) and all(uses[key] == count for key, count in inside.items())
    ]


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The large members of the outermost lists of layers."""
    for child in module.children():
        listed = isinstance(module, (nn.ModuleList, nn.Sequential))
        if listed and type(child).forward is not nn.Module.forward and not _is_stack(child):
            if sum(p.numel() for p in child.parameters()) >= _LEAST_PARAMETERS:
                yield child
        else:
            yield from _layers(child)


def _is_stack(module: nn.Module) -> bool:
    """Whether `module` holds a list of like layers, as an encoder inside a Sequential does."""
    return any(
        isinstance(child, nn.ModuleList) and len(child) > 1 and name in ("layers", "blocks")
        for name, child in module.named_children()
    )


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
