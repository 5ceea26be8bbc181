"""Choosing the parts of a model that FSDP gathers one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

# For a smaller layer, a separate all-gather costs time and saves little memory.
_LEAST_PARAMETERS = 100_000


def find_blocks(model: nn.Module, chosen: Callable[[nn.Module], bool] | None) -> list[nn.Module]:
    """The submodules to pass to `fully_shard`, inner ones first, as it requires.

    A submodule that shares a parameter with the rest of the model is left out.
    """
    if chosen is None:
        found = list(_large_layers(model))
    else:
        found = [each for each in model.modules() if each is not model and chosen(each)]
    uses = _count_uses(model)
    return [
        block
        for block in reversed(found)
        if (inside := _count_uses(block))
        and all(uses[key] == count for key, count in inside.items())
    ]


def _large_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The large children of the outermost `ModuleList`s and `Sequential`s."""
    for child in module.children():
        listed = isinstance(module, (nn.ModuleList, nn.Sequential))
        if listed and type(child).forward is not nn.Module.forward and not _is_stack(child):
            if sum(p.numel() for p in child.parameters()) >= _LEAST_PARAMETERS:
                yield child
        else:
            yield from _large_layers(child)


def _is_stack(module: nn.Module) -> bool:
    """Whether `module` holds its own list of layers, as `nn.TransformerEncoder` does."""
    return any(
        isinstance(child, nn.ModuleList) and len(child) > 1 and name in ("layers", "blocks")
        for name, child in module.named_children()
    )


def _count_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
