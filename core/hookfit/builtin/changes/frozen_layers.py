"""Frozen layers and eval modes that hooks have set, for a resume."""

from torch import nn

from hookfit.toolkit import plain_name


class FrozenLayers:
    """The `requires_grad` and `training` flags that hooks change in the course of a run.

    A resumed run does not repeat the hook that froze or thawed a layer, so it is given the result.
    Flags that no hook changed stay as the caller set them.
    """

    def __init__(self, model: nn.Module, loaded: dict[str, bool]) -> None:
        """Note every flag, and then set those that the saved run had changed."""
        self._model = model
        self._loaded, self._first = loaded, self._read()
        if not loaded:
            return
        wanted = self._first | loaded
        for name, (owner, flag) in self._places().items():
            if getattr(owner, flag) == wanted[name]:
                continue
            if isinstance(owner, nn.Module):  # It may override train(). Its children follow later.
                owner.train(wanted[name])
            else:
                setattr(owner, flag, wanted[name])

    def changed(self) -> dict[str, bool]:
        """The flags that have changed in this run or in one that it resumes, by name."""
        changed = dict(self._loaded)
        for name, value in self._read().items():
            if name in self._first and (name in self._loaded or value != self._first[name]):
                changed[name] = value
        return changed

    def _read(self) -> dict[str, bool]:
        return {name: getattr(owner, flag) for name, (owner, flag) in self._places().items()}

    def _places(self) -> dict[str, tuple[object, str]]:
        model = self._model
        owners = {"training": model.named_modules(), "requires_grad": model.named_parameters()}
        return {
            plain_name(f"{name}.{flag}").lstrip("."): (owner, flag)
            for flag, named in owners.items()
            for name, owner in named
        }
