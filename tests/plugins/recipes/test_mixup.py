import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import UsageError, accuracy, evaluate, fit, hookimpl, snapshot
from hookfit_distill import Distill
from hookfit_recipes import Mixup
from reference import StopAt, assert_same_weights, make_batches, make_loader, make_model, sgd

DOUBLE = torch.float64
DATA = make_batches(6, 4, 5, 3, dtype=DOUBLE)
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=DOUBLE)


def train(*plugins, model=None, data=DATA, **options):
    options = {"optimizer": sgd, "progress": False, **options}
    return fit(model or make_model(dtype=DOUBLE), data, plugins=plugins, **options)


def draw(count, alpha=1.0):
    concentration = torch.tensor(alpha, dtype=DOUBLE)
    share = torch.distributions.Beta(concentration, concentration).sample().item()
    return max(share, 1 - share), torch.randperm(count)


def mixed(x, y):
    """Blended inputs and blended one-hot targets. An ignored target is a row of zeros."""
    share, order = draw(len(x))
    rows = F.one_hot(y.clamp(min=0), 3).double() * (y >= 0)[:, None]
    return torch.lerp(x[order], x, share), torch.lerp(rows[order], rows, share)


def by_hand(loss, data=DATA, accumulate=1):
    """`loss(logits, blended inputs, blended targets)` sees each window as one batch."""
    model = make_model(dtype=DOUBLE)
    optimizer = sgd(model)
    for start in range(0, len(data), accumulate):
        parts = [mixed(*batch) for batch in data[start : start + accumulate]]
        x, soft = map(torch.cat, zip(*parts, strict=True))
        optimizer.zero_grad()
        loss(model(x), x, soft).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_is_cross_entropy_on_blended_targets(reduction, accumulate):
    data = [(x, y.masked_fill(torch.arange(len(y)) % 3 == 1, -100)) for x, y in DATA]

    def soft_loss(logits, x, soft):
        total = -(soft * CLASS_WEIGHTS * logits.log_softmax(1)).sum()
        return total / {"mean": (soft * CLASS_WEIGHTS).sum(), "sum": 1, "none": len(x)}[reduction]

    loss = nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction=reduction)
    state = train(Mixup(1.0), data=data, loss=loss, accumulate=accumulate)
    assert_same_weights(state.model, by_hand(soft_loss, data, accumulate), atol=1e-12)


@pytest.mark.parametrize("order", [1, -1])
def test_distillation_sees_the_blended_inputs_and_loss_in_either_order(order):
    teacher = make_model(7, dtype=DOUBLE)

    def blended(logits, x, soft):
        theirs = (teacher(x).detach() / 2).softmax(1)
        divergence = F.kl_div((logits / 2).log_softmax(1), theirs, reduction="batchmean")
        return 0.25 * 4 * divergence + 0.75 * F.cross_entropy(logits, soft)

    state = train(*[Mixup(1.0), Distill(teacher, temperature=2, alpha=0.25)][::order])
    assert_same_weights(state.model, by_hand(blended), atol=1e-6)


def test_a_closure_sees_the_same_blend_again():
    @hookimpl
    def run_optimizer(state, closure):
        closure()
        state.optimizers[0].step()

    again = train(Mixup(1.0), run_optimizer, accumulate=2)
    assert_same_weights(again.model, train(Mixup(1.0), accumulate=2).model)


def test_metrics_use_the_larger_share_and_validation_is_not_mixed():
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    data = [(torch.eye(3), torch.arange(3))] * 20
    options = {"metrics": {"acc": accuracy}, "optimizer": torch.optim.SGD(model.parameters(), 1e-9)}
    record = train(Mixup(2.0), model=model, data=data, val=data, **options).history[-1]
    plain = evaluate(model, data, plugins=["mixup"], progress=False)["loss"]
    assert record["train/acc"] == 1
    assert record["train/loss"] > record["val/loss"] == plain == pytest.approx(0.5514, abs=1e-4)


def test_several_inputs_and_a_regression_loss():
    class Halves(nn.Linear):
        def forward(self, left, right):
            return super().forward(torch.cat([left, right], 1))

    def run(kind, split):
        torch.manual_seed(0)
        data = [(split(x), x[:, :2]) for x, _ in DATA]
        return train(Mixup(1.0), model=kind(6, 2, dtype=DOUBLE), data=data, loss=F.mse_loss).model

    whole = run(nn.Linear, lambda x: x)
    assert_same_weights(run(Halves, lambda x: x.split(3, 1)), whole)
    assert_same_weights(run(Halves, lambda x: {"left": x[:, :3], "right": x[:, 3:]}), whole)


@pytest.mark.parametrize("stop", [2, 5, 6])
def test_it_resumes_exactly(stop):
    def run(*more, **options):
        model, data = make_model(dropout=0.2), make_loader(shuffle=True)
        return train(Mixup(), *more, model=model, data=data, epochs=2, **options)

    assert_same_weights(run(resume=snapshot(run(StopAt(stop)))).model, run().model)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: Mixup(0), "alpha=0"),
        (lambda: train("mixup", forward=lambda model, batch: None), "needs loss="),
        (lambda: train("mixup", data=[{"input": DATA[0][0]}]), "cannot tell inputs from targets"),
        (lambda: train("mixup", data=[(DATA[0][0].long(), DATA[0][1])]), "torch.int64"),
        (lambda: train("mixup", data=[(["text"] * 6, DATA[0][1])]), "found a str"),
    ],
)
def test_mistakes(run, message):
    with pytest.raises(UsageError, match=message):
        run()
