"""Frozen layers and eval modes that hooks have set, for a resume."""

from torch import nn

from hookfit.tensors.weights import plain_name


class Switches:
    """The `requires_grad` and `training` flags that hooks change in the course of a run.

    A resumed run does not repeat the hook that froze or thawed a layer, so it is given the result.
    Flags that no hook changed stay as the caller set them.
    """

    def __init__(self) -> None:
        self._loaded: dict[str, bool] = {}
        self._first: dict[str, bool] = {}

    def load(self, saved: dict[str, bool]) -> None:
        """Take the flags of a snapshot. They are set in `start`."""
        self._loaded = saved

    def start(self, model: nn.Module) -> None:
        """Call this after `on_fit_start`: note every flag, and then set the loaded ones."""
        self._first = {name: getattr(*place) for name, place in _flags(model).items()}
        wanted = self._first | self._loaded
        for name, (owner, flag) in _flags(model).items() if self._loaded else ():
            if getattr(owner, flag) == wanted[name]:
                continue
            if isinstance(owner, nn.Module):  # It may override train(). Its children follow later.
                owner.train(wanted[name])
            else:
                setattr(owner, flag, wanted[name])

    def changed(self, model: nn.Module) -> dict[str, bool]:
        now = {
            name: getattr(*place) for name, place in _flags(model).items() if name in self._first
        }
        return self._loaded | {
            name: value
            for name, value in now.items()
            if name in self._loaded or value != self._first[name]
        }


def _flags(model: nn.Module) -> dict[str, tuple[object, str]]:
    owners = {"training": model.named_modules(), "requires_grad": model.named_parameters()}
    return {
        plain_name(f"{name}.{flag}").lstrip("."): (owner, flag)
        for flag, named in owners.items()
        for name, owner in named
    }
