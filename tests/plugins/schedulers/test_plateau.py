import math

import pytest
import torch.nn.functional as F
from torch.optim.lr_scheduler import LinearLR, ReduceLROnPlateau

from hookfit import ResumeWarning, UsageError, fit, hookimpl, snapshot
from hookfit_schedulers import Plateau, Schedule
from reference import StopAt, assert_same_weights, make_batches, make_model, sgd, timeless

DATA, VAL = make_batches(4, 4, 4, 4), make_batches(8, seed=2)


def train(*plugins, data=DATA, **options):
    options = {"optimizer": sgd, "val": VAL, "epochs": 6, "progress": False, **options}
    return fit(make_model(), data, plugins=plugins, **options)


def scores(*values):
    @hookimpl
    def transform_record(state, record):
        return {**record, "val/score": values[len(state.history) % len(values)]}

    return transform_record


def rate(state):
    return state.optimizers[0].param_groups[0]["lr"]


def test_it_matches_a_hand_written_loop_that_also_warms_up():
    model, expected = make_model(), []
    optimizer = sgd(model)
    warmup = LinearLR(optimizer, 0.1, total_iters=6)
    plateau = ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.1)
    for _ in range(6):
        for x, y in DATA:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            used = optimizer.param_groups[0]["lr"]
            optimizer.step()
            warmup.step()
        expected.append(used)
        plateau.step(F.cross_entropy(model(VAL[0][0]), VAL[0][1]).item())
    state = train(
        Plateau(factor=0.5, patience=1, threshold=0.1),
        Schedule(LinearLR, start_factor=0.1, total_iters=6),
    )
    assert [record["lr"] for record in state.history] == expected
    assert expected[-1] < 0.06
    assert_same_weights(state.model, model)


class Unsized:
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize("data", [DATA, Unsized()], ids=["sized", "unsized"])
def test_it_steps_once_for_each_validation_before_the_save(data):
    saved = {}

    @hookimpl(tryfirst=True)
    def on_save_point(state):
        saved[state.step] = snapshot(state)["optimizers"][0]["param_groups"][0]["lr"]

    plateau = Plateau("val/score", "max", factor=0.5, patience=0)
    train(on_save_point, plateau, scores(1.0), data=data, epochs=2, val_every_steps=2)
    assert list(saved.values()) == [0.1, 0.1, 0.1, 0.05, 0.05, 0.025, 0.025, 0.0125]


@pytest.mark.parametrize("stop", range(1, 16))
def test_it_resumes_exactly(stop):
    def run(*more, **options):
        plateau = Plateau("val/score", "min", factor=0.5, patience=1, cooldown=1)
        return train(plateau, scores(1, 2), *more, epochs=4, val_every_steps=2, **options)

    unbroken, resumed = run(), run(resume=snapshot(run(StopAt(stop))))
    assert rate(resumed) == rate(unbroken) == 0.025
    assert timeless(resumed.history) == timeless(unbroken.history)
    assert_same_weights(resumed.model, unbroken.model)


def test_a_resume_takes_new_settings_but_not_another_monitors_best():
    stopped = train(Plateau("val/score", "max"), scores(9.0), epochs=3)
    again = train(Plateau("val/score", "max", patience=2), scores(9.0), epochs=4, resume=stopped)
    assert rate(again) == pytest.approx(0.01)
    with pytest.warns(ResumeWarning, match="patience starts afresh"):
        assert rate(train(Plateau(patience=2), epochs=4, resume=stopped)) == 0.1


def test_an_infinite_score_is_never_the_best():
    plateau = Plateau("val/score", "max", patience=1)
    assert rate(train(plateau, scores(math.inf, 1, 2, 3, 4, 5))) == 0.1


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: Plateau("val/acc"), "mode='max'"),
        (lambda: Plateau(factor=2), "factor=2"),
        (lambda: Plateau(patience=-1), "patience=-1"),
        (lambda: Plateau(cool_down=1), "no argument 'cool_down'"),
        (lambda: train(Plateau(), val=None), "needs validation data"),
        (lambda: train(Plateau("val/los", "min")), "Did you mean 'val/loss'"),
    ],
)
def test_mistakes(run, message):
    with pytest.raises(UsageError, match=message):
        run()
