"""Matching hidden layers."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hookfit import Output, UsageError, finish, fit, hookimpl, init, snapshot
from hookfit_distill import Distill
from reference import StopAt, adam, assert_same_weights, make_batches, make_loader, make_model, sgd

run = functools.partial(fit, optimizer=sgd, progress=False)
DATA = make_batches(4, 4, 3)


def wide():
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(inplace=True), nn.Linear(12, 3))


def test_same_as_a_hand_written_loop():
    teacher = wide()
    plugin = Distill(teacher, alpha=0, features={"1": "0", "2": "2"}, feature_weight=3)
    still = run(
        make_model(), DATA, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0), plugins=[plugin]
    )
    student, projection = make_model(), nn.Linear(8, 12)
    projection.load_state_dict(still.modules["distill"][0].state_dict())
    optimizer, errors = sgd(nn.ModuleList([student, projection])), []
    for x, y in DATA:
        optimizer.zero_grad()
        hidden = F.mse_loss(projection(student[:2](x)), teacher[0](x).detach())
        error = (hidden + F.mse_loss(student(x), teacher(x).detach())) / 2
        (F.cross_entropy(student(x), y) + 3 * error).backward()
        optimizer.step()
        errors += [error.item()] * len(x)

    state = run(make_model(), DATA, plugins=[plugin])
    assert_same_weights(state.model, student, atol=1e-6)
    assert_same_weights(state.modules["distill"][0], projection, atol=1e-6)
    assert state.modules["distill"][1].weight.numel() == 0
    assert state.history[0]["train/feature_loss"] == pytest.approx(sum(errors) / 11, rel=1e-5)


def test_images_are_projected_over_channels():
    def network(width, stride=1):
        pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)]
        return nn.Sequential(nn.Conv2d(1, width, 3, stride), *pool)

    data = [(torch.randn(4, 1, 8, 8), torch.tensor([0, 1, 2, 0]))]
    state = run(network(2), data, plugins=[Distill(network(5), features={"0": "0"})])
    assert state.modules["distill"][0].weight.shape == (5, 2)
    with pytest.raises(UsageError, match=r"\(4, 2, 6, 6\).*\(4, 5, 3, 3\).*resolution"):
        run(network(2), data, plugins=[Distill(network(5, 2), features={"0": "0"})])


def test_projections_draw_nothing_from_the_runs_generator():
    plugin = Distill(wide(), alpha=0, features={"1": "1"}, feature_weight=0)
    taught = run(make_model(dropout=0.3), DATA, plugins=[plugin])
    assert_same_weights(taught.model, run(make_model(dropout=0.3), DATA).model)


@pytest.mark.parametrize("optimizer", [None, adam, lambda m: torch.optim.Adagrad(m.parameters())])
@pytest.mark.parametrize("stop", [0, 1, 5, 7])
def test_exact_resume(stop, optimizer):
    def arguments():
        plugins = [Distill(wide(), features={"1": "1", "3": "2"})]
        model, data = make_model(dropout=0.3), make_loader(shuffle=True)
        return model, data, plugins

    def train(*more, **options):
        model, data, plugins = arguments()
        return run(model, data, epochs=2, optimizer=optimizer, plugins=[*plugins, *more], **options)

    if stop:
        saved = snapshot(train(StopAt(stop)))
    else:
        model, data, plugins = arguments()
        state = init(model, data, epochs=2, optimizer=optimizer, plugins=plugins, progress=False)
        saved = snapshot(finish(state))
    resumed, unbroken = train(resume=saved), train()
    assert_same_weights(resumed.model, unbroken.model)
    assert_same_weights(resumed.modules["distill"], unbroken.modules["distill"])
    assert saved["model"].keys() == make_model(dropout=0.3).state_dict().keys()


def test_lbfgs():
    plugin = Distill(wide(), features={"1": "1", "2": "2"})
    lbfgs = lambda model: torch.optim.LBFGS(model.parameters(), max_iter=5)  # noqa: E731
    first, last = run(make_model(), DATA[:1], optimizer=lbfgs, epochs=2, plugins=[plugin]).history
    assert last["train/feature_loss"] < first["train/feature_loss"]


@pytest.mark.parametrize("fails", [False, True])
def test_torch_hooks_go_when_the_run_ends(fails):
    student, teacher, copies = make_model(), wide(), []

    class Other:
        @hookimpl(trylast=True)
        def on_fit_start(self, state):
            copies.append(copy.deepcopy(state.model))

        @hookimpl
        def on_step_end(self):
            assert student[1]._forward_hooks
            if fails:
                raise KeyboardInterrupt

    try:
        run(student, DATA, plugins=[Distill(teacher, features={"1": "1"}), Other()])
    except KeyboardInterrupt:
        assert fails
    assert not any(part._forward_hooks for each in (student, teacher, *copies) for part in each)


def test_with_several_teachers_a_name_starts_with_an_index():
    teachers = [make_model(5), wide()]
    state = run(make_model(), DATA, plugins=[Distill(teachers, features={"1": "1.0"})])
    assert state.modules["distill"][0].weight.shape == (12, 8)


def test_activation_checkpoints():
    def train(reentrant):
        def forward(model, batch):
            x = batch[0].clone().requires_grad_()
            prediction = (
                model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
            )
            return Output(F.cross_entropy(prediction, batch[1]), prediction, batch[1])

        plugin = Distill(wide(), features={"1": "1"})
        return run(make_model(), DATA, forward=forward, plugins=[plugin]).model

    assert_same_weights(train(False), train(None))
    with pytest.raises(UsageError, match="use_reentrant=False"):
        train(True)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.relu, self.spare = make_model(), nn.ReLU(), nn.Linear(1, 1)

    def forward(self, x):
        return self.relu(self.encoder(self.relu(x)))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"encodr": "encoder"}, "'encodr'.*the student. Did you mean 'encoder'"),
        ({"encoder": "1"}, "'1'.*the teacher. Did you mean 'encoder.1'"),
        ({"xyz": "encoder"}, r"named_modules\(\).*'encoder'"),
        ({"spare": "encoder"}, "'spare' in the student, which was not called"),
        ({"encoder": "relu"}, "'relu' in the teacher, which was called 2 times"),
    ],
)
def test_names_that_cannot_be_matched(features, message):
    with pytest.raises(UsageError, match=message):
        run(Named(), DATA, plugins=[Distill(Named(), features=features)])
