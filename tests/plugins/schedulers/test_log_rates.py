import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from hookfit import fit, snapshot
from hookfit_schedulers import LogRates, Schedule
from reference import Records, StopAt, make_batches, make_model, timeless


def two_groups(model, lr=0.1, names=({}, {})):
    first, last = model[0].parameters(), model[-1].parameters()
    groups = [{"params": first, **names[0]}, {"params": last, "lr": lr * 4, **names[1]}]
    return torch.optim.SGD(groups, lr=lr)


@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5)], ids=["float", "tensor"])
def test_each_step_has_the_rates_that_a_hand_loop_uses(lr):
    optimizer = two_groups(make_model(), 0.5)
    scheduler, expected = StepLR(optimizer, 1, 0.5), []
    for _ in range(3):
        expected.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()

    records = Records()
    fit(
        make_model(),
        make_batches(4, 4, 4),
        optimizer=lambda model: two_groups(model, lr),
        log_every_steps=1,
        plugins=[Schedule(StepLR, step_size=1, gamma=0.5), "log-rates", records],
    )
    assert [[each["lr/0"], each["lr/1"]] for each in records] == [*expected, expected[-1]]


@pytest.mark.parametrize(
    ("names", "keys"),
    [(["body", "head"], ["lr/body", "lr/head"]), (["a", "a"], ["lr/a", "lr/a#1"])],
)
def test_groups_go_by_their_names(names, keys):
    model = make_model()
    optimizer = two_groups(model, names=[{"name": name} for name in names])
    record = fit(model, make_batches(4), optimizer=optimizer, plugins=[LogRates()]).history[-1]
    assert [record[key] for key in keys] == [0.1, 0.4]


def test_a_resume_just_before_the_epoch_record_still_has_the_rates():
    def run(*plugins, **options):
        plugins = [LogRates(), Schedule(StepLR, step_size=1), *plugins]
        return fit(
            make_model(), make_batches(4, 4), optimizer=two_groups, plugins=plugins, **options
        )

    resumed = run(resume=snapshot(run(StopAt(2))))
    assert "lr/1" in resumed.history[-1]
    assert timeless(resumed.history) == timeless(run().history)
