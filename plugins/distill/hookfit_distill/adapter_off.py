"""A teacher that is the student with its adapter switched off."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from hookfit import UsageError
from hookfit.toolkit import uncompiled


class AdapterOff:
    """Stands for the student without its adapter, as a teacher. It needs no second model.

    It may be one of several teachers.

    Args:
        switch: `switch(model)` returns a context in which the adapter is off. It is not needed
            for a PEFT model, or for a Transformers model with `add_adapter`. If you pass it, it is
            up to you to freeze the parameters outside the adapter.

    Example:
        fit(get_peft_model(base, LoraConfig()), data, plugins=[Distill(AdapterOff(), alpha=0.2)])
    """

    def __init__(self, switch: Callable[[Any], AbstractContextManager[object]] | None = None):
        if switch is not None and (not callable(switch) or isinstance(switch, nn.Module)):
            raise UsageError(
                f"AdapterOff got a {type(switch).__name__}. It uses the run's own model, so pass "
                "nothing, or a function of the model that returns a context."
            )
        self.switch = switch


class Switch:
    """Switches the adapter of one run's student."""

    def __init__(self, teacher: AdapterOff, student: nn.Module) -> None:
        self._student = uncompiled(student)
        self._off = teacher.switch or _library_switch(self._student)
        self._must_check = teacher.switch is None

    @contextmanager
    def off(self) -> Iterator[None]:
        # PEFT makes the whole adapter trainable as it switches it on, also parts that were frozen.
        flags = [(each, each.requires_grad) for each in self._student.parameters()]
        try:
            with self._off(self._student):
                if self._must_check:
                    self._check_frozen()
                yield
        finally:
            for parameter, flag in flags:
                if parameter.requires_grad != flag:
                    parameter.requires_grad_(flag)

    def _check_frozen(self) -> None:
        """PEFT freezes an adapter that is off, so what is still trainable is the teacher's."""
        student: Any = self._student
        base = student.get_base_model() if hasattr(student, "get_base_model") else student
        for name, parameter in base.named_parameters():
            if parameter.requires_grad:
                raise UsageError(
                    f"{name!r} is trained but is not part of the adapter, so training would change "
                    "the teacher. Freeze it, list it in modules_to_save=, or give Distill a copy "
                    "of the base model."
                )
        self._must_check = False


def _library_switch(model: Any) -> Callable[[Any], AbstractContextManager[object]]:
    if hasattr(model, "disable_adapter"):
        return lambda model: model.disable_adapter()
    if hasattr(model, "disable_adapters") and getattr(model, "peft_config", None):
        return _disabled
    raise UsageError(
        f"AdapterOff() found no adapter in the {type(model).__name__}. Wrap it with "
        "peft.get_peft_model, or pass AdapterOff(switch), where switch(model) returns a context "
        "in which your adapter is off."
    )


@contextmanager
def _disabled(model: Any) -> Iterator[None]:
    model.disable_adapters()
    try:
        yield
    finally:
        model.enable_adapters()
        # Transformers switches modules_to_save off, but not on again.
        for module in model.modules():
            if getattr(module, "disable_adapters", None) is True:
                module.enable_adapters(True)
