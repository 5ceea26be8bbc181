"""Train and eval modes, switched without thawing what the user froze."""

from collections.abc import Callable, Iterable

from torch import nn


def remember_modes(roots: Iterable[nn.Module]) -> Callable[[], None]:
    """A function that puts every submodule back in the mode it has now."""
    modes = [(module, module.training) for root in roots for module in root.modules()]

    def restore() -> None:
        # Parents come before their children, and an overridden train() gets its call.
        for module, training in modes:
            if module.training != training:
                module.train(training)

    return restore


def start_training(roots: Iterable[nn.Module]) -> None:
    """Keep each submodule's mode, unless the root itself is in eval mode."""
    for root in roots:
        if not root.training:
            root.train()
