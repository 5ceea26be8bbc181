"""Activation checkpointing for the blocks that the caller names."""

import difflib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from hookfit import State, UsageError, hookimpl
from hookfit.toolkit import plain_name
from hookfit_speed.checkpointed import CheckpointedForward

Block = str | type[nn.Module]


class Recompute:
    """Keep only the inputs of some blocks, and compute their activations again in backward.

    The gradients stay the same. It costs one more forward pass through these blocks.

    Args:
        blocks: One or several module names, with `*` and `?` as wildcards, or module classes. A
            `ModuleList` stands for its items. Of matches inside each other, the outermost counts.

    Example:
        fit(model, loader, plugins=[Recompute("model.layers.*")])
    """

    def __init__(self, blocks: Block | Sequence[Block]) -> None:
        listed = list(blocks) if isinstance(blocks, (list, tuple)) else [blocks]
        self.blocks: list[Block] = [each for each in listed if isinstance(each, (str, type))]
        if not listed or len(self.blocks) < len(listed):
            raise UsageError(
                f"Recompute got {blocks!r:.60}. Pass a module's name such as 'encoder', a pattern "
                "such as 'layers.*', a class such as nn.TransformerEncoderLayer, or a list of them."
            )

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        inside: set[nn.Module] = set()
        for name, module in self._matches(state.model):
            if module not in inside:
                inside.update(module.modules())
                forward = CheckpointedForward(name, module, state.device)
                forward.install()
                state.add_cleanup(forward.remove)

    def _matches(self, model: nn.Module) -> list[tuple[str, nn.Module]]:
        """The matching modules, outer ones first."""
        named = [(plain_name(name), each) for name, each in model.named_modules() if name]
        found: set[nn.Module] = set()
        for block in self.blocks:
            matching = [each for name, each in named if _is_match(block, name, each)]
            if not (called := [part for each in matching for part in _called_parts(each)]):
                raise _matches_nothing(block, named)
            found.update(called)
        return [(name, each) for name, each in named if each in found]


def _is_match(block: Block, name: str, module: nn.Module) -> bool:
    return fnmatchcase(name, block) if isinstance(block, str) else isinstance(module, block)


def _called_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module; or its children if it only holds them, as a `ModuleList` does."""
    if type(module).forward is not nn.Module.forward:
        yield module
    else:
        for child in module.children():
            yield from _called_parts(child)


def _matches_nothing(block: Block, named: list[tuple[str, nn.Module]]) -> UsageError:
    if isinstance(block, str):
        names = [name for name, _ in named]
        wanted, known = repr(block), difflib.get_close_matches(block, names, 5) or names[:8]
    else:
        wanted, known = block.__name__, sorted({type(each).__name__ for _, each in named})
    return UsageError(
        f"Recompute({wanted}) matches no block of the model. Its submodules include: "
        f"{', '.join(known) or 'none'}. model.named_modules() lists them all."
    )
