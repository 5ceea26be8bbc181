"""Checks of what the optimizers do to the weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit_doctor.checks.gradients import listed
from hookfit_doctor.exam import Exam
from hookfit_doctor.findings import CannotRun, check
from hookfit_doctor.updates import Change, norm, some_values


@check(
    "zero-learning-rate",
    fix="Check the lr= of the optimizer, and that a schedule is stepped and is as long as the run.",
    at="update",
)
def zero_learning_rate(exam: Exam) -> str | None:
    updates = exam.updates
    is_whole_run = exam.has_ended and updates.steps_at_zero == updates.count > 1
    if updates.steps_at_zero < 16 and not (is_whole_run and not exam.state.resumed):
        return None
    return f"Every learning rate has been 0 for at least {updates.steps_at_zero} steps."


@check(
    "updates-rounded-away",
    fix="Keep the trainable weights in float32, and use the AMP plugin for half precision.",
    at="review",
)
def updates_rounded_away(exam: Exam) -> str | None:
    updates, names = exam.updates, exam.names()
    halves = [p for p in updates.latest if p.dtype.itemsize < 4 and p in updates.with_gradient]
    if not halves:
        return None
    if updates.count < 2 or not 0 < updates.rates[-1] <= updates.rates[-2]:
        raise CannotRun("The learning rate is 0, or is still rising.")
    pushed = stuck = 0.0
    shares = {}
    for each in halves:
        if (gradient := updates.latest[each].gradient) is not None and gradient.any():
            # Since the first step, because an optimizer may collect small updates until they count.
            is_stuck = (some_values(each) == updates.first[each]) & (gradient != 0)
            size = each.numel() / len(gradient)
            pushed += size * gradient.count_nonzero().item()
            stuck += size * is_stuck.sum().item()
            shares[each] = size * is_stuck.sum().item()
    if stuck <= pushed / 2:
        return None
    worst = max(shares, key=shares.__getitem__)
    return (
        f"{stuck / pushed:.0%} of the {worst.dtype} weights with a gradient have not changed in "
        f"{exam.steps} steps, as in {names[worst]!r}. Their updates are rounded to 0."
    )


@check(
    "frozen-parameter-moves",
    fix="Leave frozen parameters out of the optimizer and of any hook that changes weights. To "
    "freeze one, set its .grad to None: with a gradient of 0, momentum and weight decay go on.",
    at="update",
)
def frozen_parameter_moves(exam: Exam) -> str | None:
    changes = exam.updates.latest
    moved = [
        each
        for each, change in changes.items()
        if change.is_frozen and _has_moved(change) and not _follows_another(each, changes)
    ]
    if moved:
        names = exam.names()
        return f"An update changed {listed(names[p] for p in moved)}, despite requires_grad=False."
    if exam.moment != "review" or exam.steps > 16:
        return None
    zeroed = [
        each
        for each in changes.keys() - exam.updates.ever_pushed
        if each.ndim > 1 and each.grad is not None and _has_moved(changes[each])
        if not norm(each.grad)
    ]
    # Only if the loss does give it a gradient has a hook set that to 0.
    if zeroed and not exam.training_pass.chooses and exam.updates.count > 4:
        moved = [
            each for each in changes if each in set(zeroed) and exam.gradients.get(each, 0) > 0
        ]
    if not moved:
        return None
    names = exam.names()
    return f"The gradient of {listed(names[p] for p in moved)} is set to 0, but updates change it."


def _has_moved(change: Change) -> bool:
    return not torch.equal(change.before.nan_to_num(), change.after.nan_to_num())


def _follows_another(parameter: Tensor, changes: dict[Tensor, Change]) -> bool:
    """Whether it is an average or a copy of a trainable parameter, as in a target network."""
    own = changes[parameter]
    before, step = own.before.float(), own.after.float() - own.before.float()
    if step.norm() <= 4 * torch.finfo(parameter.dtype).eps * before.norm():
        return True  # Averaging a weight with an equal one changes it by rounding.
    for other, change in changes.items():
        if other.shape == parameter.shape and not change.is_frozen:
            if other.data_ptr() == parameter.data_ptr() != 0:
                return False
            for goal in (change.before, change.after):
                if F.cosine_similarity(step, goal.to(step) - before, dim=0, eps=1e-30) > 0.9:
                    return True
    return False


@check(
    "replicas-drift",
    fix="Make every process do the same to its weights: the same learning rate, and no hook that "
    "changes weights or gradients by its rank, its own batch or its own random numbers.",
    at="update",
)
def replicas_drift(exam: Exam) -> str | None:
    if exam.state.world.size == 1:
        raise CannotRun("There is one process.")
    differing = exam.updates.differing
    return f"The processes hold different values of {listed(differing)}." if differing else None
