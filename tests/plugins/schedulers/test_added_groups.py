"""A parameter group that joins the optimizer in mid-run."""

import pytest
import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler as lrs

from hookfit import UsageError, finish, fit, hookimpl, init, snapshot, train_step
from hookfit_schedulers import OneCycle, Plateau, Schedule, WarmupCosine, WarmupStableDecay
from reference import StopAt, assert_same_weights, make_batches, make_model

DATA, VAL = make_batches(4, 4, 4, 4), make_batches(4, seed=2)


def sequence(optimizer):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=6), lrs.CosineAnnealingLR(optimizer, 6)]
    return lrs.SequentialLR(optimizer, parts, [6])


def chain(optimizer):
    return lrs.ChainedScheduler([lrs.StepLR(optimizer, 3), lrs.ExponentialLR(optimizer, 0.9)])


ON_THE_CURVE = {
    "cosine": lambda: WarmupCosine(2),
    "stable": lambda: WarmupStableDecay(6, 4),
    "one-cycle": OneCycle,
    "lambda": lambda: Schedule(lrs.LambdaLR, "epoch", lr_lambda=lambda n: 0.5**n),
    "cyclic": lambda: Schedule(lrs.CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=3),
    "restarts": lambda: Schedule(lrs.CosineAnnealingWarmRestarts, T_0=3),
    "sequence": lambda: Schedule(sequence),
}
RELATIVE = {
    "step": lambda optimizer: lrs.StepLR(optimizer, 3, 0.5),
    "linear": lambda optimizer: lrs.LinearLR(optimizer, 1.0, 0.1, 12),
    "annealing": lambda optimizer: lrs.CosineAnnealingLR(optimizer, 12),
    "chain": chain,
}
SCHEDULES = {
    **ON_THE_CURVE,
    **{name: lambda each=each: Schedule(each) for name, each in RELATIVE.items()},
    "plateau": lambda: Plateau(patience=0, threshold=0.9, min_lr=[1e-4]),
    "listed peaks": lambda: OneCycle([0.2]),
}


def add_body(model, optimizer):
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.03})


def adding_in(hook, step=4):
    """Adds the group in the first call of `hook` that comes with at least `step` steps begun."""

    @hookimpl(specname=hook)
    def add(state):
        if state.step >= step and len(state.optimizers[0].param_groups) == 1:
            add_body(state.model, state.optimizers[0])

    return add


def build(has_body=False):
    """The model, its optimizer, and a list that gets each update's rates and momenta."""
    model, seen = make_model(), []
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.9)
    if has_body:
        add_body(model, optimizer)
    optimizer.register_step_post_hook(
        lambda *_: seen.append([(each["lr"], each["momentum"]) for each in optimizer.param_groups])
    )
    return model, optimizer, seen


def train(*plugins, has_body=False, **options):
    model, optimizer, seen = build(has_body)
    options = {"val": VAL, "epochs": 3, "progress": False, **options}
    return fit(model, DATA, optimizer=optimizer, plugins=plugins, **options), seen


@pytest.mark.parametrize(
    "hook", ["on_epoch_start", "on_step_end", "on_epoch_end", "on_save_point", "transform_batch"]
)
@pytest.mark.parametrize("name", ON_THE_CURVE)
def test_it_has_the_rates_of_a_group_that_was_always_there(name, hook):
    _, expected = train(ON_THE_CURVE[name](), has_body=True)
    _, seen = train(ON_THE_CURVE[name](), adding_in(hook))
    assert seen[:3] == [each[:1] for each in expected[:3]]
    assert seen[3] == expected[3][: 2 if hook == "transform_batch" else 1]
    assert seen[4:] == expected[4:]


@pytest.mark.parametrize("name", RELATIVE)
def test_under_a_relative_scheduler_it_has_the_rates_of_a_hand_written_loop(name):
    model, optimizer, expected = build()
    scheduler = RELATIVE[name](optimizer)
    for step, (x, y) in enumerate(DATA * 3):
        if step == 4:
            add_body(model, optimizer)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    state, seen = train(adding_in("on_epoch_start"), Schedule(RELATIVE[name]))
    assert seen == expected
    assert_same_weights(state.model, model)


def test_it_may_be_added_between_two_calls_of_train_step():
    model, optimizer, seen = build()
    state = init(model, optimizer=optimizer, steps=12, plugins=[WarmupCosine(2)], progress=False)
    for step, batch in enumerate(DATA * 3):
        if step == 5:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            optimizer.param_groups[1]["lr"] = 0.03
        state = train_step(state, batch)
    finish(state)
    assert seen[5:] == train(WarmupCosine(2), has_body=True)[1][5:]
    assert "add_param_group" not in vars(optimizer) and not optimizer._optimizer_step_pre_hooks


def test_plateau_lowers_it_down_to_the_last_floor():
    plateau = Plateau(patience=0, threshold=0.9, min_lr=[0.002])
    _, seen = train(plateau, adding_in("on_epoch_start"), epochs=4)
    assert [each[1][0] for each in seen[4::4]] == pytest.approx([0.03, 0.003, 0.002])


@pytest.mark.parametrize(("hook", "stop"), [("on_epoch_start", 6), ("on_save_point", 4)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_script_that_has_the_group_resumes_exactly(name, hook, stop):
    unbroken, expected = train(SCHEDULES[name](), adding_in(hook))
    stopped, first = train(SCHEDULES[name](), adding_in(hook), StopAt(stop))
    resumed, rest = train(SCHEDULES[name](), has_body=True, resume=snapshot(stopped))
    assert first + rest == expected
    assert_same_weights(resumed.model, unbroken.model)


def test_what_a_hook_has_changed_in_the_scheduler_is_kept():
    schedule = WarmupCosine(2)

    @hookimpl
    def on_fit_start():
        schedule.schedulers[0].base_lrs[0] /= 4

    _, expected = train(schedule, on_fit_start, has_body=True)
    assert train(schedule, on_fit_start, adding_in("on_epoch_start"))[1][4:] == expected[4:]


def test_a_list_that_has_no_entry_for_it_is_refused():
    with pytest.raises(UsageError, match=r"added in mid-run.*pass one value"):
        train(Schedule(lrs.LambdaLR, lr_lambda=[lambda n: 1.0]), adding_in("on_epoch_start"))
