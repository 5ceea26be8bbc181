"""Checks of where gradients go, and of their size."""

import math
import re
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

from hookfit.toolkit import find_inside, plain_name
from hookfit_doctor.batches import leaves
from hookfit_doctor.exam import Exam
from hookfit_doctor.findings import CannotRun, check
from hookfit_doctor.tracing import Activation, graph_leaves
from hookfit_doctor.updates import norm


def listed(names: Iterable[str]) -> str:
    """Up to three names, and how many more there are."""
    names = list(names)
    shown = ", ".join(map(repr, names[:3]))
    return shown + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@check(
    "no-gradient",
    fix="Look for a layer that forward() does not use, and for .detach(), .data or no_grad after "
    "it. If it is meant to stay as it is, freeze it with .requires_grad_(False).",
    at="review",
)
def no_gradient(exam: Exam) -> str | None:
    updates, names = exam.updates, exam.names()
    if updates.count < 2:
        raise CannotRun("It needs two updates.")
    idle = updates.trainable - updates.with_gradient
    for optimizer in exam.state.optimizers:  # One may wait for its turn, as in a GAN.
        held = {each for group in optimizer.param_groups for each in group["params"]}
        if not held & updates.with_gradient:
            idle -= held
    suspects = [each for each in names if each in idle and not updates.has_moved(each)]
    if suspects:
        reached = {*_reached(exam), *_optional_outputs(exam)}
        suspects = [
            p for p in suspects if p not in reached and not _is_spare_branch(exam, names[p])
        ]
    if not suspects:
        return None
    return f"{listed(names[p] for p in suspects)} got no gradient in {updates.count} steps."


def _reached(exam: Exam) -> list[Tensor]:
    loss = exam.training_pass.output.loss
    assert loss is not None
    return graph_leaves(loss)


def _optional_outputs(exam: Exam) -> list[Tensor]:
    """What lies behind the fields of a record that a module offers, such as an unused pooler."""
    found: list[Tensor] = []
    for _, fields in exam.training_pass.offered:
        behind = graph_leaves(*fields)
        if exam.updates.with_gradient.intersection(behind):
            found += behind
    return found


def _is_spare_branch(exam: Exam, name: str) -> bool:
    """Whether this is in an expert or a task's head that has not been chosen so far."""
    seen, model = exam.training_pass, exam.state.model
    if name.rpartition(".")[0] in set(map(plain_name, seen.called)) - _containers(model):
        return False
    names_a_task = any(isinstance(each, (str, int)) for _, each in leaves(exam.batch))
    names = exam.names()
    shape = next(each.shape for each, known in names.items() if known == name)
    parts = name.split(".")
    for other in exam.updates.with_gradient & names.keys():
        others = names[other].split(".")
        differing = [
            n for n, pair in enumerate(zip(parts, others, strict=False)) if len(set(pair)) > 1
        ]
        if len(parts) != len(others) or len(differing) != 1:
            continue
        is_listed = ".".join(parts[: differing[0]]) in _containers(model)
        if (seen.chooses or names_a_task) and (is_listed or other.shape[1:] == shape[1:]):
            return True
        if is_listed and not re.fullmatch(r"\d+", parts[differing[0]]):  # Chosen by a key.
            return True
    return False


def _containers(model: nn.Module) -> set[str]:
    """The modules that only hold others, and have no forward method."""
    named = model.named_modules()
    return {plain_name(name) for name, each in named if type(each).forward is nn.Module.forward}


def _lasting_leaves(exam: Exam) -> list[Tensor]:
    """The tensors that get a gradient, without those that each forward pass makes anew."""
    known = {*exam.names(), *exam.state.parameters()}
    found = _reached(exam)
    if all(each in known for each in found):
        return found
    loss = exam.run(exam.batch, gradients=True).output.loss
    assert loss is not None
    again = known.union(graph_leaves(loss))
    return [each for each in found if each in again]


def _describe(exam: Exam, found: list[Tensor]) -> str:
    names = exam.names()
    for prefix, module in exam.state.model.named_modules():
        for key, value in vars(module).items():
            if key not in ("_modules", "_parameters", "_buffers"):
                path = f"{prefix}.{key}".lstrip(".")
                if isinstance(value, Tensor):
                    names.setdefault(value, path)
                for inner, hidden in find_inside(value, nn.Module, depth=2).items():
                    names = {p: f"{path}{inner}.{n}" for n, p in hidden.named_parameters()} | names
    order = {each: place for place, each in enumerate(names)}
    found = sorted(found, key=lambda each: order.get(each, len(order)))
    return listed(names.get(each, f"a tensor of shape {tuple(each.shape)}") for each in found)


@check(
    "not-optimized",
    fix="Build the optimizer from all parameters, after the last layer is added. Keep layers in "
    "nn.ModuleList and tensors in nn.Parameter. To freeze one, use .requires_grad_(False).",
)
def not_optimized(exam: Exam) -> str | None:
    held = set(exam.state.parameters())
    found = [each for each in exam.once(_lasting_leaves) if each not in held]
    # A plugin may train it with an optimizer of its own, so first see whether it moves.
    found = [each for each in found if not exam.updates.has_moved(each) and each.grad is not None]
    if not found or exam.moment == "start":
        return None
    return f"A gradient reaches {_describe(exam, found)}, which no optimizer holds."


@check(
    "not-in-model",
    fix="Make it part of the model: keep layers in nn.ModuleList and tensors in nn.Parameter. Or "
    "return its module from a get_modules hook.",
    at="start",
)
def not_in_model(exam: Exam) -> str | None:
    state = exam.state
    owners = find_inside(getattr(state.forward, "__self__", None), nn.Module, depth=2).values()
    known = {*exam.names(), *(each for owner in owners for each in owner.parameters())}
    held = set(state.parameters())
    found = [each for each in _reached(exam) if each in held and each not in known]
    # A learned temperature or loss weight is not needed to use the model.
    if not any(each.ndim > 1 for each in found):
        return None
    return (
        f"The optimizer trains {_describe(exam, found)}, which the model's state_dict lacks. It is "
        "not saved or moved with the model."
    )


def _hidden_activations(exam: Exam) -> list[Activation]:
    """Those that a layer follows. A last sigmoid or a hinge loss may well be flat."""
    seen = exam.training_pass
    return [each for each in seen.activations if each.layers_before < len(seen.layers)]


@check(
    "dead-layer",
    fix="Lower the learning rate, check how that layer's weights and bias are initialized, or "
    "use LeakyReLU.",
)
def dead_layer(exam: Exam) -> str | None:
    for each in _hidden_activations(exam):
        # A wide layer that has been trained may rightly use few of its units for one batch.
        is_dead = each.flat_units >= 0.9 and (1 - each.flat_units) * each.units < 100
        if is_dead and each.name not in ("tanh", "sigmoid"):
            if exam.moment == "start" and not _has_weights(exam, each.after):
                continue  # A layer that starts at 0 may still be moved by another path.
            return (
                f"{each.flat_units:.0%} of the units of the {each.name} after {each.after!r} are "
                "off for every sample of a batch, so they pass no gradient."
            )
    return None


def _has_weights(exam: Exam, layer: str) -> bool:
    return any(each.any() for each in exam.state.model.get_submodule(layer).parameters())


@check(
    "saturated-layer",
    fix="Initialize that layer with smaller weights, scale the inputs, or normalize before the "
    "activation.",
)
def saturated_layer(exam: Exam) -> str | None:
    limit = 0.65 if exam.state.step == 1 else 0.95  # Training rightly saturates many units.
    for each in _hidden_activations(exam):
        if each.name in ("tanh", "sigmoid") and each.flat_values >= limit:
            return (
                f"{each.flat_values:.0%} of the values of the {each.name} after {each.after!r} are "
                "at its limits, where it passes almost no gradient."
            )
    return None


def _by_layer(exam: Exam) -> list[tuple[str, float, float]]:
    """Each weight matrix's name, gradient norm and own norm, in the order of the forward pass."""
    gradients, names, model = exam.gradients, exam.names(), exam.state.model
    layers = map(model.get_submodule, dict.fromkeys(exam.training_pass.layers))
    weights = dict.fromkeys(p for layer in layers for p in layer.parameters(recurse=False))
    found = [each for each in weights if each.ndim > 1 and each in gradients]
    if not found:
        raise CannotRun("No layer with a weight matrix gets a gradient.")
    numbers = torch.stack([n.cpu() for p in found for n in (gradients[p], norm(p))]).tolist()
    return list(zip((names[each] for each in found), numbers[::2], numbers[1::2], strict=True))


def _mostly_rises(values: list[float]) -> bool:
    return sum(a < b for a, b in pairwise(values)) >= 0.75 * (len(values) - 1)


@check(
    "vanishing-gradients",
    fix="Use ReLU with Kaiming initialization, normalization layers or residual connections. If "
    "it is exactly 0, look for round, sign, a tensor hook or weights that all start at 0.",
)
def vanishing_gradients(exam: Exam) -> str | None:
    layers = exam.once(_by_layer)
    # Without the last layer, which may start small on purpose.
    norms = [gradient for _, gradient, _ in layers[:-1]]
    if len(norms) >= 3 and 0 < norms[0] < 1e-4 * norms[-1] and _mostly_rises(norms):
        return (
            f"The gradient norm shrinks from layer to layer, from {norms[-1]:.2g} at "
            f"{layers[-2][0]!r} to {norms[0]:.2g} at {layers[0][0]!r}."
        )
    updates = exam.updates
    if exam.moment == "start" or updates.count - updates.steps_at_zero < 4 or layers[0][1]:
        return None
    stuck = [name for name, gradient, _ in layers if not gradient]
    # Only the first review: later, a hinge loss may rightly have no gradient left.
    is_stuck = exam.steps <= 16 and exam.training_pass.output.loss and len(stuck) >= len(layers) / 2
    if not is_stuck or exam.training_pass.chooses:
        return None
    return f"After {updates.count} updates, the gradient of {listed(stuck)} is still exactly 0."


@check(
    "exploding-gradients",
    fix="Initialize with smaller weights, lower the learning rate, add normalization layers, or "
    "clip the gradients. For NaN, look for a sqrt, log or division at 0.",
    at=("start", "review"),
)
def exploding_gradients(exam: Exam) -> str | None:
    layers, seen = exam.once(_by_layer), exam.training_pass
    assert seen.output.loss is not None
    loss = abs(seen.output.loss.item())
    if not math.isfinite(loss):
        raise CannotRun("The loss is not finite.")
    # The gradient of a squared error, or of a sum over the batch, rightly grows with the loss.
    is_bounded = seen.losses and all(each.kind != "distance" for each in seen.losses)
    scale = 1.0 if is_bounded and seen.output.reduction == "mean" else max(1.0, math.sqrt(loss))
    name, gradient, weight = max(layers, key=lambda each: each[1] if each[1] >= 0 else math.inf)
    if gradient <= 3e3 * scale or gradient <= 100 * weight:
        return None
    return (
        f"The gradient of {name!r} has the norm {gradient:.2g}, and the weight itself {weight:.2g}."
    )
