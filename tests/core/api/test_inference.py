import pytest
import torch
import torch.nn.functional as F

from hookfit import Output, UsageError, accuracy, evaluate, fit, predict, preserve_rng
from reference import joined, make_batches, make_loader, make_model, make_tensors


def test_evaluate_gives_validations_numbers_without_the_split():
    val, metrics = make_batches(4, 4, 1), {"acc": accuracy}
    state = fit(make_model(dropout=0.5), make_batches(4), val=val, metrics=metrics, progress=False)
    expected = {key: state.history[0][f"val/{key}"] for key in ("loss", "acc")}
    assert evaluate(state.model, val, metrics=metrics, progress=False) == expected
    assert evaluate(state.model, {"a": val}, progress=False) == {"a/loss": expected["loss"]}


@pytest.mark.parametrize("function", [evaluate, predict])
def test_modes_and_generators_are_left_as_they_were(function):
    model = make_model(dropout=0.5, norm=True)
    model[1].eval()
    before = torch.get_rng_state()
    function(model, make_loader(), progress=False)
    assert torch.equal(torch.get_rng_state(), before)
    assert [module.training for module in model] == [True, False, True, True, True]


def test_preserve_rng_covers_a_loaders_own_generator():
    loader = make_loader(shuffle=True, generator=torch.Generator().manual_seed(0))
    with preserve_rng(data=loader):
        first = torch.rand(1), joined(loader)
    torch.testing.assert_close((torch.rand(1), joined(loader)), first)


@pytest.mark.parametrize(
    ("pack", "batch_size"),
    [
        (lambda x, y: x, 4),
        (lambda x, y: x.numpy(), 4),
        (lambda x, y: (x, y), 4),
        (lambda x, y: list(x.split(4)), None),
        (lambda x, y: ((part,) for part in x.split(4)), None),
        (lambda x, y: [(x, ["not", "a", "target"])], None),
    ],
)
def test_predict_keeps_the_order(pack, batch_size):
    model, (x, y) = make_model(dropout=0.5), make_tensors(10)
    found = predict(model, pack(x, y), batch_size=batch_size, progress=False)
    assert not found.requires_grad
    torch.testing.assert_close(found, model.eval()(x))


def test_predict_joins_nested_predictions():
    def forward(model, batch):
        parts = {"both": (model(batch[0]), batch[1]), "names": ["a"] * len(batch[1]), "no": None}
        return Output(prediction=parts)

    data, model = make_batches(2, 1), make_model()
    found = predict(model, data, forward=forward, progress=False)
    x, y = joined(data)
    torch.testing.assert_close(found.pop("both"), (model(x), y))
    assert found == {"names": ["a"] * 3, "no": None}


def test_a_sampling_model_stays_random():
    def forward(model, batch):
        return torch.rand(len(batch[0]))

    model = make_model()
    first, second = (predict(model, make_loader(), forward=forward) for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), "one number"),
        (lambda model, batch: batch[0].T, "Pad them"),
    ],
)
def test_predictions_that_cannot_be_joined(forward, message):
    with pytest.raises(UsageError, match=message):
        predict(make_model(), make_batches(2, 1), forward=forward, progress=False)
