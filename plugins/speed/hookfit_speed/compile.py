"""Running the model through `torch.compile`."""

import inspect
from collections.abc import Generator
from typing import Any

import torch
from torch import nn

from hookfit import Output, State, UsageError, hookimpl
from hookfit.toolkit import check_flag, records_arguments

_CUDA_GRAPH_HOOKS = ("run_forward", "run_backward")


@records_arguments
class Compile:
    """Compile the model. `state.model` and saved weights stay as they are without it.

    Args:
        **options: The keyword arguments of `torch.compile`, such as `mode`, `dynamic`, `backend`
            and `fullgraph`.

    Example:
        fit(model, data, plugins=[Compile(mode="reduce-overhead")])
    """

    def __init__(self, **options: Any) -> None:
        parameters = inspect.signature(torch.compile).parameters
        known = [name for name in parameters if name != "model"]
        if unknown := [name for name in options if name not in known]:
            raise UsageError(
                f"Compile got {unknown[0]}=, which torch.compile does not take. "
                f"Its options are: {', '.join(known)}."
            )
        for name, value in options.items():
            if "bool" in str(parameters[name].annotation) and name != "options":
                check_flag(name, value, owner="Compile")
        self.options = options
        if not _may_use_cuda_graphs(options):
            # Setting these hooks to None unregisters them, so that they cost no time.
            vars(self).update(dict.fromkeys(_CUDA_GRAPH_HOOKS))

    # Last, so that what other plugins wrap around the model is compiled too.
    @hookimpl(trylast=True)
    def transform_model(self, model: nn.Module) -> nn.Module:
        try:
            return torch.compile(model, **self.options)  # type: ignore[return-value]
        except RuntimeError as error:
            raise UsageError(
                f"torch.compile refuses the options of Compile, {self.options}: {error}"
            ) from error

    # Outermost, so that compiled calls in other wrappers belong to the same iteration.
    @hookimpl(wrapper=True, tryfirst=True)
    def run_forward(self) -> Generator[None, Output, Output]:
        # Without this mark, torch starts a new iteration at each compiled call under no_grad. If a
        # batch makes two such calls, the second would overwrite the output of the first.
        torch.compiler.cudagraph_mark_step_begin()
        return (yield)

    @hookimpl(wrapper=True)
    def run_backward(self, state: State) -> Generator[None, None, None]:
        if not state.accumulating:
            return (yield)
        # A newly set .grad is the CUDA graph's own buffer, which the next batch would overwrite.
        fresh = [parameter for parameter in state.model.parameters() if parameter.grad is None]
        result = yield
        for parameter in fresh:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        return result


def _may_use_cuda_graphs(options: dict[str, Any]) -> bool:
    return (
        options.get("mode") in ("reduce-overhead", "max-autotune")
        or options.get("backend") == "cudagraphs"
        or any("cudagraphs" in name for name in options.get("options") or ())
    )
