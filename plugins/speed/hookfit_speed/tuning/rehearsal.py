"""Running a step on a copy of a batch, outside the engine and unseen by other plugins."""

import copy
import math
import statistics
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookfit import Batch, State, UsageError, to_device
from hookfit.toolkit import Trial, map_children
from hookfit_speed.amp import AMP
from hookfit_speed.prefetch import prefetched
from hookfit_speed.tuning.choice import Choice, Switchboard

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Result(NamedTuple):
    """What a forward and a backward pass gave, how long they took, and if they drew numbers."""

    loss: float
    gradients: list[Tensor | None]
    seconds: float
    is_random: bool


class Rehearsal:
    """The run's own model, loss and optimizers, to be used inside `no_trace`.

    Every pass starts from the same weights, buffers, attributes and random numbers.

    Args:
        model: The module that batches go through.

    Attributes:
        batch: The batch of every pass. The model only ever gets copies of it.
        page_faults: How many the latest timed passes and update caused, each.
        given_dtype: That of an `AMP` that the caller has listed.
    """

    def __init__(self, state: State, model: nn.Module, batch: Batch) -> None:
        self._state, self._model, self.batch = state, model, batch
        self._parameters = [each for each in state.parameters() if each.requires_grad]
        self._board = Switchboard(state)
        self._for_updates: list[Tensor | None] = []
        self.page_faults = {"passes": 0.0, "update": 0.0}
        listed = (each.dtype for each in state.hooks.plugins.values() if isinstance(each, AMP))
        self.given_dtype = next(listed, None)

    @contextmanager
    def no_trace(self) -> Iterator[None]:
        state = self._state
        kept = [self._model, state.model, *state.modules.values(), *state.optimizers, state.forward]
        # A hook on a module or a parameter may collect what it sees.
        kept += [vars(each).get(name) for each in self._model.modules() for name in _MODULE_HOOKS]
        kept += [getattr(each, name) for each in self._parameters for name in _TENSOR_HOOKS]
        with warnings.catch_warnings(), Trial(*kept, device=state.device):
            warnings.simplefilter("ignore")  # The real step gives those that still apply.
            for optimizer in state.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = (
                        0.0  # An update takes as long, and leaves the weights as they are.
                    )
            try:
                yield
            finally:
                self._board.close()

    @contextmanager
    def _under(self, choice: Choice) -> Iterator[Trial]:
        self._board.switch(choice)
        state = self._state
        with Trial(self._model, state.forward, device=state.device, copy_weights=False) as trial:
            yield trial

    def result(self, choice: Choice, *, training: bool = True, nudge: float = 0.0) -> Result:
        """The loss and gradients. `nudge` is a relative error to give the weights first."""
        with self._under(choice) as trial:
            if not training:
                trial.eval(self._model)
            if nudge:
                _nudge(self._parameters, nudge)
            drawn = _generator_states(self._state.device)
            batch, began = _copied(self.batch), self.now()
            loss = self._passes(batch)
            seconds = self.now() - began
            is_random = not all(map(torch.equal, drawn, _generator_states(self._state.device)))
            gradients = [each.grad for each in self._parameters]
        self._for_updates = self._for_updates or gradients
        return Result(float(loss), gradients, seconds, is_random)

    def validate(self, choice: Choice) -> None:
        """A forward pass as validation makes it, in which some layers take other paths."""
        with self._under(choice) as trial, torch.no_grad():
            trial.eval(self._model)
            self._forward(_copied(self.batch))

    def seconds(self, choice: Choice, part: str, repeats: int, *, warm_up: bool) -> float:
        """The median time of the "passes" or of the "update"."""
        with self._under(choice):
            count = repeats + warm_up
            if part == "update":
                self._set_gradients()
            faults = _page_faults()
            times = self._time_passes(count) if part == "passes" else self._time_updates(count)
            self.page_faults[part] = (_page_faults() - faults) / count
            return statistics.median_low(times[warm_up:])

    def now(self) -> float:
        if self._state.device.type != "cpu":
            torch.accelerator.synchronize(self._state.device)
        return perf_counter()

    def _time_passes(self, count: int) -> list[float]:
        device, times = self._state.device, []
        batches: Iterable[Batch] = (_copied(self.batch) for _ in range(count))
        if device.type != "cpu":  # The copy to the device is part of the time.
            batches = [_copied(self.batch, "cpu") for _ in range(count + 1)]
            if "prefetch" in self._board.choice:
                batches = prefetched(batches, device)
        upcoming = iter(batches)
        for _ in range(count):
            if device.type == "cpu":
                batch, began = next(upcoming), self.now()
            else:
                began, batch = self.now(), to_device(next(upcoming), device)
            self._passes(batch)
            times.append(self.now() - began)
        return times

    def _set_gradients(self) -> None:
        for parameter, gradient in zip(self._parameters, self._for_updates, strict=True):
            if gradient is not None:  # A copy, since some optimizers write to the gradients.
                is_dense = gradient.layout == torch.strided
                copied = (
                    torch.empty_like(parameter).copy_(gradient) if is_dense else gradient.clone()
                )
                parameter.grad = copied

    def _time_updates(self, count: int) -> list[float]:
        fusion, times = self._board.fusion, []
        for _ in range(count):
            began = self.now()
            if fusion:
                fusion.start_step()
            for optimizer in self._state.optimizers:
                if not isinstance(optimizer, torch.optim.LBFGS):  # Its work is more passes.
                    optimizer.step()
            times.append(self.now() - began)
        if fusion:
            fusion.end_step()
        return times

    def _passes(self, batch: Batch) -> Tensor:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._forward(batch)
        if loss is None:
            raise UsageError("the model gives no loss without the other plugins")
        loss.backward()
        return loss.detach()

    def _forward(self, batch: Batch) -> Tensor | None:
        given: AbstractContextManager[object] = nullcontext()
        if self.given_dtype is not None:
            given = torch.autocast(self._state.device.type, self.given_dtype)
        with given, self._board.autocast(), self._board.compiled():
            return self._state.forward(self._model, batch).loss


def differences(result: Result, reference: Result) -> tuple[float, float]:
    """How far the loss and the gradients are from the reference's, as shares of their size."""
    errors, sizes = 0.0, 0.0
    for gradient, expected in zip(result.gradients, reference.gradients, strict=True):
        if gradient is None or expected is None:
            errors += 0.0 if gradient is expected else math.inf
        else:
            errors, sizes = errors + _norm(gradient - expected) ** 2, sizes + _norm(expected) ** 2
    loss = _share(abs(result.loss - reference.loss), abs(reference.loss))
    return loss, _share(math.sqrt(errors), math.sqrt(sizes))


def _share(error: float, size: float) -> float:
    if not math.isfinite(error + size):
        return math.inf
    return error / size if size else math.inf if error else 0.0


def _norm(tensor: Tensor) -> float:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return float(torch.linalg.vector_norm(values))


def _page_faults() -> int:
    if sys.platform != "linux":
        return 0
    import resource  # Windows has no such module.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _generator_states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _nudge(parameters: list[Tensor], share: float) -> None:
    """Replace each parameter's data. The trial puts the old data back."""
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        noise = torch.empty(parameter.shape, device="cpu").uniform_(-1, 1, generator=generator)
        parameter.data = parameter.data.clone().mul_(1 + share * noise.to(parameter.device))


def _copied(value: Any, device: str | None = None) -> Any:
    """A batch that the model may write to. `deepcopy` would copy all that a slice was cut from."""
    if isinstance(value, Tensor):
        return value.detach().to(device=device, copy=True).requires_grad_(value.requires_grad)
    changed = map_children(value, lambda child: _copied(child, device))
    return copy.deepcopy(value) if changed is value else changed
