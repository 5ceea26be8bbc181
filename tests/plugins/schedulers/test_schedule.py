import copy
import functools
import io
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.optim import SGD, Adam, swa_utils
from torch.optim import lr_scheduler as lrs

import hookfit
from hookfit import ResumeWarning, SkipStep, UsageError, fit, hookimpl, snapshot
from hookfit_schedulers import OneCycle, Plateau, Schedule, WarmupCosine
from reference import StopAt, assert_same_weights, make_batches, make_model, sgd, timeless

pytestmark = pytest.mark.filterwarnings("error:Detected call of")

DATA = make_batches(4, 4, 4, 4)


def sequence(optimizer, total_steps):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=2), lrs.CosineAnnealingLR(optimizer, 9)]
    return lrs.SequentialLR(optimizer, parts, [total_steps // 4 + 1])


def chain(optimizer):
    return lrs.ChainedScheduler([lrs.ConstantLR(optimizer), lrs.ExponentialLR(optimizer, 0.9)])


class Wrapping(lrs.LRScheduler):
    """Its state holds a function and another scheduler, as many published ones do."""

    def __init__(self, optimizer):
        self.shape, self.inner = (lambda step: 1 / (1 + step)), lrs.StepLR(optimizer, 2, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        self.inner.last_epoch += 2
        return [base * self.shape(self.inner.last_epoch) for base in self.base_lrs]


FACTORIES = {
    "step": (lrs.StepLR, {"step_size": 2, "gamma": 0.5}),
    "multi-step": (lrs.MultiStepLR, {"milestones": [1, 2, 2, 7]}),
    "lambda": (lrs.LambdaLR, {"lr_lambda": [lambda n: 0.9**n, lambda n: 1 / (n + 1)]}),
    "multiplicative": (lrs.MultiplicativeLR, {"lr_lambda": lambda n: 0.9}),
    "polynomial": (lrs.PolynomialLR, {"total_iters": 10, "power": 2}),
    "cosine": (lrs.CosineAnnealingLR, {"T_max": 7}),
    "restarts": (lrs.CosineAnnealingWarmRestarts, {"T_0": 2, "T_mult": 2}),
    "cyclic": (lrs.CyclicLR, {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 3}),
    "one-cycle": (lrs.OneCycleLR, {"max_lr": [0.1, 0.3]}),
    "swa": (swa_utils.SWALR, {"swa_lr": 0.01, "anneal_epochs": 5}),
    "sequence": (sequence, {}),
    "chain": (chain, {}),
    "wrapping": (Wrapping, {}),
}
TAKE_TOTAL = ("one-cycle", "sequence")


def two_groups(model):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.03}]
    return SGD(groups, lr=0.1, momentum=0.9)


def rates(*optimizers):
    return [float(group["lr"]) for each in optimizers for group in each.param_groups]


class Rates(list):
    """Every group's rate, as each update is about to be made."""

    @hookimpl
    def on_gradients(self, state):
        self.append(rates(*state.optimizers))


def train(*plugins, model=None, data=DATA, **options):
    options = {"optimizer": two_groups, "epochs": 3, "progress": False, **options}
    seen = Rates()
    return fit(model or make_model(), data, plugins=[*plugins, seen], **options), seen


def without_pickle(tree):
    torch.save(tree, file := io.BytesIO())
    with torch.serialization.safe_globals([Counter]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("name", FACTORIES)
def test_rates_and_weights_are_those_of_a_hand_written_loop(name, interval):
    factory, options = FACTORIES[name]
    total = {"total_steps": 12 if interval == "step" else 3} if name in TAKE_TOTAL else {}
    model, expected = make_model(), []
    optimizer = two_groups(model)
    scheduler = factory(optimizer, **options, **total)
    for _ in range(3):
        for x, y in DATA:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            expected.append(rates(optimizer))
            optimizer.step()
            if interval == "step":
                scheduler.step()
        if interval == "epoch":
            scheduler.step()

    state, seen = train(Schedule(factory, interval, **options))
    assert seen == expected
    assert [record["lr"] for record in state.history] == [each[0] for each in expected[3::4]]
    assert_same_weights(state.model, model)


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("name", FACTORIES)
def test_every_scheduler_resumes_exactly_without_pickle(name, interval):
    def schedule():
        return Schedule(FACTORIES[name][0], interval, **FACTORIES[name][1])

    unbroken, expected = train(schedule())
    saved, seen = None, []
    for stop in (1, 3, 4, 5, 8, 11, None):
        state, part = train(schedule(), StopAt(stop), resume=saved)
        saved, seen = without_pickle(snapshot(state)), seen + part
    assert seen == expected
    assert timeless(state.history) == timeless(unbroken.history)
    assert_same_weights(state.model, unbroken.model)


def test_the_same_objects_can_resume():
    model, schedule = make_model(), OneCycle()
    optimizer = two_groups(model)
    state, first = train(schedule, StopAt(5), model=model, optimizer=optimizer)
    _, rest = train(schedule, model=model, optimizer=optimizer, resume=state)
    assert first + rest == train(OneCycle())[1]


def test_a_schedule_follows_accumulation():
    schedule = Schedule(lrs.OneCycleLR, max_lr=0.1)
    _, seen = train(schedule, data=make_batches(*[2] * 5), accumulate=2)
    assert len(seen) == schedule.schedulers[0].total_steps == 9
    assert seen[-1][0] == pytest.approx(0.1 / 25 / 1e4)


def test_a_skipped_step_does_not_move_the_schedule():
    @hookimpl
    def on_batch_end(state):
        if state.step in (1, 4):
            raise SkipStep

    _, seen = train(Schedule(lrs.ExponentialLR, gamma=0.5), on_batch_end)
    assert seen == train(Schedule(lrs.ExponentialLR, gamma=0.5))[1][:10]


def test_every_optimizer_is_scheduled_unless_one_is_chosen():
    def two(model):
        return [SGD(model[0].parameters(), lr=0.5), Adam(model[2].parameters(), lr=0.25)]

    halve = functools.partial(Schedule, lrs.ExponentialLR, gamma=0.5)
    assert train(halve(), optimizer=two)[1][2] == [0.125, 0.0625]
    assert train(halve(optimizer=1), optimizer=two)[1][2] == [0.5, 0.0625]
    apart = halve(optimizer=0), WarmupCosine(4, optimizer=1)
    assert train(*apart, optimizer=two)[1][2] == [0.125, 0.25 * 3 / 4]


def test_a_tensor_rate_keeps_its_identity_and_resumes():
    def optimizer(model):
        return Adam(model.parameters(), lr=torch.tensor(0.01))

    model = make_model()
    own = optimizer(model)
    rate = own.param_groups[0]["lr"]
    _, expected = train(WarmupCosine(), model=model, optimizer=own)
    assert train(WarmupCosine(), model=model, optimizer=own)[1] == expected
    assert own.param_groups[0]["lr"] is rate
    stopped, first = train(WarmupCosine(), StopAt(5), optimizer=optimizer)
    assert first + train(WarmupCosine(), optimizer=optimizer, resume=stopped)[1] == expected


@pytest.mark.parametrize("make", [WarmupCosine, OneCycle, lambda: Schedule(sequence)])
def test_larger_totals_go_on_along_the_longer_curve(make):
    short, _ = train(make(), epochs=1)
    with pytest.warns(ResumeWarning, match="total_steps was 4 and is now 12.* step 5 of the new"):
        stopped, first = train(make(), StopAt(7), resume=short)
    assert first + train(make(), resume=stopped)[1] == train(make())[1][4:]


def test_larger_totals_are_exact_for_a_scheduler_without_a_total():
    short, _ = train(Schedule(chain), epochs=1)
    assert_same_weights(
        train(Schedule(chain), resume=short)[0].model, train(Schedule(chain))[0].model
    )


def test_changed_arguments_are_not_overruled_by_the_saved_ones():
    @hookimpl
    def on_step_end(state):
        state.optimizers[0].param_groups[0]["weight_decay"] = state.step / 100

    stopped, _ = train(Schedule(lrs.CosineAnnealingLR, T_max=6), StopAt(4), on_step_end)
    with pytest.warns(ResumeWarning, match="T_max was 6 and is now 20"):
        state, seen = train(Schedule(lrs.CosineAnnealingLR, T_max=20), resume=stopped)
    assert seen == train(Schedule(lrs.CosineAnnealingLR, T_max=20))[1][4:]
    assert state.optimizers[0].param_groups[0]["weight_decay"] == 0.04
    with pytest.warns(ResumeWarning, match="another interval="):
        train(Schedule(lrs.CosineAnnealingLR, "epoch", T_max=6), resume=stopped)


def test_a_schedule_added_at_a_resume_spans_the_rest_of_the_run():
    stopped, _ = train(epochs=1)
    with pytest.warns(ResumeWarning, match="starts afresh"):
        stopped, first = train(OneCycle(), StopAt(6), resume=stopped)
    assert first + train(OneCycle(), resume=stopped)[1] == train(OneCycle(), epochs=2)[1]


@pytest.mark.filterwarnings("ignore::hookfit.ResumeWarning")
def test_a_schedule_that_replaces_another_starts_from_the_rate_before_that():
    cosine, cycle = WarmupCosine(), OneCycle()
    for old, new in ((cosine, cycle), (cycle, cosine), (cosine, Plateau("train/loss"))):
        assert train(new, resume=train(old, epochs=1)[0])[1] == train(new, epochs=2)[1]
    kept, added = Schedule(lrs.StepLR, step_size=3), Schedule(lrs.ExponentialLR, gamma=1)
    for each in (added, Plateau("train/loss")):
        assert train(kept, each, resume=train(kept, epochs=1)[0])[1] == train(kept)[1][4:]


def test_a_run_that_train_epoch_extends_does_not_stay_at_the_end_of_its_curve():
    seen = Rates()
    state = hookfit.init(
        make_model(), DATA, optimizer=sgd, plugins=[OneCycle(), seen], progress=False
    )
    state = hookfit.train_epoch(state)
    with pytest.warns(ResumeWarning, match="total_steps was 4 and is now 8"):
        hookfit.finish(hookfit.train_epoch(state))
    assert seen[4:] == train(OneCycle(), optimizer=sgd, epochs=2)[1][4:]


@pytest.mark.parametrize(
    "make", [WarmupCosine, OneCycle, lambda: Schedule(lrs.CosineAnnealingLR, T_max=12)]
)
def test_a_used_optimizer_starts_over_unless_its_rate_was_set(make):
    model, schedule = make_model(), make()
    optimizer = sgd(model)
    options = {"model": model, "optimizer": optimizer}
    _, first = train(schedule, **options)
    assert train(schedule, **options)[1] == first

    loaded = sgd(model)
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(schedule, model=model, optimizer=loaded)[1] == first

    optimizer.param_groups[0]["lr"] = 0.05
    assert train(schedule, **options)[1] == [[pytest.approx(rate / 2)] for (rate,) in first]


@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(lrs.OneCycleLR, max_lr=0.1, total_steps=20),
        Schedule(lrs.OneCycleLR, max_lr=0.1, epochs=4, steps_per_epoch=5),
        Schedule(functools.partial(lrs.OneCycleLR, total_steps=20), max_lr=0.1),
    ],
)
def test_a_total_that_is_given_is_kept(schedule):
    train(schedule, data=iter(DATA), epochs=1)
    assert schedule.schedulers[0].total_steps == 20


def test_an_unknown_total_is_an_error_and_steps_mends_it():
    with pytest.raises(UsageError, match=r"WarmupCosine needs the run's total.* Pass steps="):
        train(WarmupCosine(), data=iter(DATA), epochs=1)
    assert len(train(WarmupCosine(), data=iter(DATA), epochs=None, steps=3)[1]) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Schedule(lrs.StepLR(sgd(make_model()), 1))], "got a StepLR, not a factory"),
        (lambda: [Schedule(lrs.StepLR)], "missing a required argument: 'step_size'"),
        (lambda: [Schedule(lrs.StepLR, step_size=1, gama=0.5)], "unexpected keyword.*gama"),
        (lambda: [Schedule(chain, "batch")], "Pass 'step' or 'epoch'"),
        (lambda: [Schedule(lrs.ReduceLROnPlateau)], r"Use Plateau\(monitor\)"),
        (lambda: [Schedule(lambda optimizer: None)], "has no step"),
        (lambda: [Schedule(lambda _: chain(sgd(make_model())))], "for another optimizer"),
        (lambda: [Schedule(chain, optimizer=1)], "last optimizer is number 0"),
        (lambda: [Schedule(chain, optimizer=sgd(make_model()))], "the optimizer's place"),
        (lambda: [Plateau("train/loss"), WarmupCosine()], "would undo what Plateau does"),
        (lambda: [OneCycle(), Schedule(chain)], "would undo what Schedule does"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(make, message):
    model = make_model()
    with pytest.raises(UsageError, match=message):
        train(*make(), model=model)
    assert_same_weights(model, make_model())
