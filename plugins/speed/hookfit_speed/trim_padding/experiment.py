"""Finding out which modules of a model ignore their padding, and whether anything else reads it.

Two short rows go through the caller's forward pass twice, without dropout. The first time they keep
all their padding. The second time, the outermost modules that take them get one row at a time
without any, and the padded positions of their outputs are filled with noise. The real positions,
the loss and the gradients must then be the same. If a module fails, those inside it are tried.

Every process makes the same number of passes, since the caller's loss may talk to the others.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookfit import Batch, Output, State, UsageError
from hookfit.toolkit import (
    Journal,
    Trial,
    checked_indices,
    count_samples,
    is_out_of_memory,
    without_cudnn,
)
from hookfit_speed.cutting import Cutter, copied
from hookfit_speed.joining import CannotJoin, tensors_in
from hookfit_speed.process_settings import use_precision
from hookfit_speed.stand_ins import probing, standing_in
from hookfit_speed.trim_padding.calls import Call, GroupedCall, PaddedSequence, Recipe
from hookfit_speed.trim_padding.closeness import (
    are_close,
    gradients_are_close,
    tolerance_of,
    trees_are_close,
)
from hookfit_speed.trim_padding.groups import count_weights, make_groups
from hookfit_speed.trim_padding.padding import Padding, is_table, learn_padding, named_tensors
from hookfit_speed.trim_padding.readers import find_reading_metric
from hookfit_speed.trim_padding.steady import WithoutDropout
from hookfit_speed.trim_padding.watch import find_batch_norm, foreign_hooks, hooks_of

NO_MEMORY = "there is too little memory to find out whether the padding matters"


class Finding(NamedTuple):
    """What an experiment has shown.

    Attributes:
        recipes: By the name of each module whose calls can be cut.
        cause: Why there are none.
        fills_predictions: Whether the predictions have padded positions, which are not computed.
    """

    recipes: dict[str, Recipe]
    cause: str | None = None
    fills_predictions: bool = False


@dataclass
class _SeenCall:
    """A call of the first pass that had padded arguments."""

    callers: list[str]  # The modules that it was made inside of.
    arguments: list[str]
    padding: dict[str, Padding]
    lacks_positions: bool
    outputs: list[Tensor] = field(default_factory=list)


class _Pass(NamedTuple):
    output: Output
    gradients: tuple[Tensor | None, ...]


class _Unfit(Exception):
    """The calls of a module cannot be cut. The message says why."""


class _Failed(Exception):
    """A pass has raised an error in some process."""


def examine(state: State, batch: Batch, lengths: list[int]) -> Finding | None:
    """None if this batch shows nothing, as when it has no label that counts.

    Args:
        lengths: How many real positions each sample has.
    """
    experiments = [_Experiment(state, rows) for rows in (_short_rows(batch, lengths), batch)]
    for experiment in experiments:
        try:
            if experiment.run_whole(must_have_a_slope=experiment is experiments[0]):
                return experiment.find_modules()
        except torch.OutOfMemoryError:
            return Finding({}, NO_MEMORY)
        except _Failed as failure:
            if experiment is experiments[-1]:  # Two rows may only be too few for this loss.
                return Finding({}, f"a trial pass fails with {failure}")
    return None


def _short_rows(batch: Batch, lengths: list[int]) -> Batch:
    if len(lengths) <= 2 or count_samples(batch) != len(lengths):
        return batch
    first, second = sorted(sorted(range(len(lengths)), key=lengths.__getitem__)[:2])
    try:
        return Cutter()(batch, len(lengths), slice(first, second + 1, second - first))
    except UsageError:
        return batch


class _Experiment:
    def __init__(self, state: State, batch: Batch) -> None:
        self._state, self._batch = state, batch
        self._batch_tables = {
            name: tensor for name, tensor in named_tensors(batch, "batch") if is_table(tensor)
        }
        self._modules = {
            name: module
            for name, module in state.model.named_modules()
            if type(module).forward is not nn.Module.forward and count_weights(module)
        }
        self._weights = [w for w in state.parameters() if w.requires_grad and state.training]
        self._steady = WithoutDropout()
        self._seen: dict[str, list[_SeenCall | None]] = {}  # Each module's calls, in order.
        self._callers: list[str] = []

    def run_whole(self, must_have_a_slope: bool) -> bool:
        """Make the first pass, and say whether its loss can show anything in every process."""
        self._whole = self._pass({name: partial(self._watch, name) for name in self._modules})
        loss = self._whole.output.loss
        is_telling = loss is None or bool(loss.isfinite().all())
        if loss is not None and must_have_a_slope:
            is_telling &= bool(loss.any())
        return all(self._state.world.gather(is_telling))

    def _watch(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, seen = Call(args, kwargs), None
        if call.tables and call.is_plain() and (padding := self._padding_of(call)):
            takes_positions = "position_ids" in inspect.signature(forward).parameters
            lacks_positions = takes_positions and "call.position_ids" not in call.tensors
            seen = _SeenCall([*self._callers], list(call.tensors), padding, lacks_positions)
        self._seen.setdefault(name, []).append(seen)
        self._callers.append(name)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._callers.pop()
        if seen:
            seen.outputs = [tensor.detach().clone() for tensor in tensors_in(output)]
        return output

    def _padding_of(self, call: Call) -> dict[str, Padding]:
        padding: dict[str, Padding] = {}
        for shape in dict.fromkeys(table.shape for table in call.tables.values()):
            tables = (call.tables | self._batch_tables).items()
            found = learn_padding({name: t.cpu() for name, t in tables if t.shape == shape})
            if found.keys() & call.tables.keys():
                padding |= found
        return padding

    def find_modules(self) -> Finding:
        # A module that gives a loss is called whole, so that the loss needs no weighing.
        unfit = {
            name
            for name, calls in self._seen.items()
            if any(not tensor.ndim for call in filter(None, calls) for tensor in call.outputs)
        }
        causes: list[str] = []
        numbered: set[str] = set()
        while recipes := self._state.world.gather(self._outermost(unfit, numbered))[0]:
            trimmed, failures = self._run_trimmed(recipes)
            if not failures:
                finding = self._judge(recipes, trimmed)
                return finding._replace(cause=causes[-1]) if finding.cause and causes else finding
            name, cause = failures[0]  # Later modules may only have got its wrong outputs.
            if name not in numbered and all(self._state.world.gather(self._may_be_numbered(name))):
                numbered.add(name)
            else:
                unfit.add(name)
                causes.append(f"{_called(name)} {cause}")
        no_module = "no module takes the padded rows and gives an output for each, without a loss"
        return Finding({}, causes[0] if causes else no_module)

    def _outermost(self, unfit: set[str], numbered: set[str]) -> dict[str, Recipe]:
        fit = {name: list(filter(None, calls)) for name, calls in self._seen.items()}
        fit = {name: calls for name, calls in fit.items() if calls and name not in unfit}
        recipes = {}
        for name, calls in fit.items():
            if fit.keys().isdisjoint(calls[0].callers):
                padding = {k: v for call in reversed(calls) for k, v in call.padding.items()}
                recipes[name] = Recipe(calls[0].arguments, padding, [], name in numbered)
        return recipes

    def _may_be_numbered(self, name: str) -> bool:
        """Cutting on the left moves a row, which matters to a model that has learned positions."""
        return any(
            call.lacks_positions and any(padding.left for padding in call.padding.values())
            for call in filter(None, self._seen.get(name, ()))
        )

    def _run_trimmed(self, recipes: dict[str, Recipe]) -> tuple[_Pass | str, list[tuple[str, str]]]:
        """The pass or its error, and the modules that failed in it. It completes the recipes."""
        failures: list[tuple[str, str]] = []
        to_come = {name: list(self._seen.get(name, ())) for name in recipes}

        def call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            seen = to_come[name].pop(0) if to_come[name] else None
            if seen and seen.arguments == recipes[name].arguments and not self._callers:
                self._callers.append(name)
                try:
                    return self._in_groups(name, recipes[name], seen, forward, Call(args, kwargs))
                except _Unfit as unfit:
                    failures.append((name, str(unfit)))
                except CannotJoin:
                    failures.append((name, "gives an output that is not one for each row or token"))
                except Exception as error:
                    failures.append((name, f"fails without its padding, with {_brief(error)}"))
                finally:
                    self._callers.pop()
            return forward(*args, **kwargs)

        trimmed: _Pass | str
        try:
            trimmed = self._pass({name: partial(call, name) for name in recipes})
        except _Failed as failure:
            trimmed = str(failure)
        return trimmed, [found for own in self._state.world.gather(failures) for found in own]

    def _in_groups(
        self, name: str, recipe: Recipe, seen: _SeenCall, forward: Callable[..., Any], call: Call
    ) -> Any:
        module = self._modules[name]
        if norm := find_batch_norm(module.named_modules(prefix=name)):
            raise _Unfit(f"has the BatchNorm {norm!r}, which takes statistics over the whole batch")
        sequences = call.sequences(recipe.padding, self._batch_tables, Tensor.cpu)
        by_row = list(zip(*(sequence.spans for sequence in sequences), strict=True))
        # Even rows of one length go apart, to show whether they affect each other.
        grouped = GroupedCall(call, sequences, make_groups(by_row, pass_cost=-1, most=4))
        runs = grouped.run(forward, recipe.numbers_positions)
        next(runs)  # A first call may set things up.
        _check_unchanged(module, runs)
        parts = tensors_in(grouped.outputs[-1])
        if len(parts) != len(seen.outputs):
            raise CannotJoin
        follows = list(map(partial(_followed, sequences, grouped), range(len(parts)), seen.outputs))
        recipe.follows[:] = recipe.follows or follows
        output = grouped.join(recipe.follows, _noise)
        for joined, whole, argument in zip(tensors_in(output), seen.outputs, follows, strict=True):
            if joined.shape != whole.shape:
                raise CannotJoin
            if argument is not None:
                is_real = (grouped.sources(grouped.place_of(argument)) >= 0).to(whole.device)
                joined, whole = joined[is_real], whole[is_real]
            if not are_close(joined, whole, tolerance_of(self._steady).values):
                raise _Unfit(
                    "gives other values for a row without its padding. It may lack an attention "
                    "mask, pool or convolve over the padding, mix samples, or draw random numbers"
                )
        return output

    def _judge(self, recipes: dict[str, Recipe], trimmed: _Pass | str) -> Finding:
        if isinstance(trimmed, str):
            return Finding({}, f"the forward pass fails on the joined outputs, with {trimmed}")
        whole, tolerance = self._whole, tolerance_of(self._steady)
        cause, fills = None, False
        scores = [(output.loss, dict(output.logs)) for output in (trimmed.output, whole.output)]
        if not trees_are_close(*scores, tolerance=tolerance.values):
            cause = (
                "the loss reads the outputs at padded positions. Set the labels there to -100, "
                "and pool with the attention mask"
            )
        elif not gradients_are_close(trimmed.gradients, whole.gradients, tolerance):
            cause = "the gradients depend on the padding, although the loss does not yet"
        else:
            predictions = trimmed.output.prediction, whole.output.prediction
            fills = not trees_are_close(*predictions, tolerance=tolerance.values)
        if fills and (metric := self._reading_metric(trimmed.output)) is not None:
            cause = f"the metric {metric!r} may read the predictions at padded positions"
        findings = self._state.world.gather(Finding({} if cause else recipes, cause, fills))
        return max(findings, key=lambda found: (bool(found.cause), found.fills_predictions))  # type: ignore[no-any-return]

    def _reading_metric(self, trimmed: Output) -> str | None:
        metrics = [self._state.arguments.get(name) for name in ("metrics", "val_metrics")]
        device = self._state.device
        with Trial(*metrics, device=device), torch.no_grad(), checked_indices(device):
            return find_reading_metric(self._state, self._whole.output, trimmed)

    def _pass(self, stand_ins: dict[str, Callable[..., Any]]) -> _Pass:
        """A forward pass, and in training a backward pass. Any process's error is raised in all."""
        state, result, failure = self._state, None, None
        try:
            with self._without_trace():
                with standing_in({self._modules[name]: call for name, call in stand_ins.items()}):
                    output = state.forward(state.model, copied(self._batch))
                result = _Pass(output, self._gradients(output.loss))
        except Exception as error:
            failure = NO_MEMORY if is_out_of_memory(error) else _brief(error)
        if failure := next(filter(None, state.world.gather(failure)), None):
            raise torch.OutOfMemoryError if failure == NO_MEMORY else _Failed(failure)
        assert result is not None
        return result

    def _gradients(self, loss: Tensor | None) -> tuple[Tensor | None, ...]:
        if loss is None or not loss.requires_grad or not self._weights:
            return ()
        return torch.autograd.grad(loss.sum(), self._weights, allow_unused=True)

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        state = self._state
        hooks: list[object] = [module._backward_hooks for module in state.model.modules()]
        hooks += [weight._backward_hooks for weight in self._weights]
        kept = state.model, *state.modules.values(), state.forward, hooks
        with (
            warnings.catch_warnings(),
            Trial(*kept, device=state.device, copy_weights=False) as trial,
            torch.compiler.set_stance("force_eager"),
            probing(),
            without_cudnn(),
            checked_indices(state.device),
            self._steady,
        ):
            warnings.simplefilter("ignore")  # The real pass gives those that apply.
            trial.callback(use_precision("highest"))
            yield


def _check_unchanged(module: nn.Module, runs: Iterator[None]) -> None:
    """Run the other groups. The module may keep a log, and its layers' hooks all but tensors."""
    _, *layers = module.modules()
    inner = [hook for layer in layers for hook in foreign_hooks(layer)]
    others = [hook for part in module.modules() for hook in hooks_of(part) if hook not in inner]
    journal = Journal({"model": module}, skip=others)
    list(runs)
    for change in journal.changes():
        is_state = ".hook " not in change.path and not journal.is_log(change)
        if is_state or tensors_in(change.new):
            raise _Unfit(f"changes {change.key!r} in each call, and would in each group")


def _followed(
    sequences: list[PaddedSequence], grouped: GroupedCall, index: int, whole: Tensor
) -> str | None:
    """The argument whose positions a tensor of the output has. A hidden size may be as wide."""
    parts = [tensors_in(output)[index] for output in grouped.outputs]
    if all(part.shape[1:2] == whole.shape[1:2] for part in parts):
        return None
    for sequence in sequences:
        if whole.shape[1:2] == (sequence.width,):
            return sequence.names[0]
    raise CannotJoin


def _noise(real: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(real.shape, generator=generator, device="cpu").to(real)
    return noise * (1 + 2 * real.detach().abs().max())


def _called(name: str) -> str:
    return f"the module {name!r}" if name else "the model"


def _brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"
