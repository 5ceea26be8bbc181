import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from hookfit import evaluate, fit, hookimpl, predict
from reference import assert_same_weights, hand_loop, make_model, make_tensors, run_python, sgd


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: (x, y),
        lambda x, y: [x, y],
        TensorDataset,
        lambda x, y: (x.double().numpy(), y.numpy().astype(np.int32)),
        lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
    ],
)
def test_batch_size_gives_a_shuffled_loader(pack):
    x, y = make_tensors(10)
    model = fit(
        make_model(), pack(x, y), batch_size=4, optimizer=sgd, epochs=2, progress=False
    ).model
    expected = hand_loop(make_model(), DataLoader(TensorDataset(x, y), 4, shuffle=True), epochs=2)
    assert_same_weights(model, expected)


HELD_OUT = """
    import sys, torch
    from hookfit import fit, hookimpl

    torch.manual_seed(int(sys.argv[1]))
    seen = {"train": [], "val": []}

    @hookimpl
    def on_batch_end(state, batch):
        seen[state.split] += batch[0][:, 0].int().tolist()

    data = torch.arange(100.0)[:, None], torch.zeros(100, dtype=torch.long)
    fit(torch.nn.Linear(1, 2), data, val=0.1, batch_size=8, plugins=[on_batch_end])
    print([sorted(seen["train"]), seen["val"]])
"""


@pytest.mark.slow
def test_a_held_out_fraction_is_disjoint_and_the_same_in_every_process():
    first, second = (eval(run_python(HELD_OUT, seed).stdout) for seed in (1, 2))
    train, val = first
    assert first == second
    assert (len(train), len(val), sorted(train + val)) == (90, 10, list(range(100)))
    assert val != list(range(90, 100))


def test_validation_is_not_shuffled_and_ready_batches_stay_batches():
    seen = []

    @hookimpl
    def on_batch_end(state, batch):
        if not state.training:
            seen.append(batch[0])

    x, y = make_tensors(6)
    val = {"rows": (x, y), "batches": [(x, y)]}
    fit(make_model(), (x, y), val=val, batch_size=4, plugins=[on_batch_end], progress=False)
    assert [len(each) for each in seen] == [4, 2, 6]
    assert torch.equal(torch.cat(seen[:2]), x)


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"right": b, "left": a}])
def test_nested_arrays_and_small_class_codes(pack):
    class Two(torch.nn.Linear):
        def forward(self, left, right):
            return super().forward(left - right)

    x, y = make_tensors(10)
    model = Two(6, 3)
    data = pack(3 * x.double().numpy(), x.numpy()), y.numpy().astype("int8")
    expected = torch.nn.functional.cross_entropy(model(3 * x, x), y).item()
    assert evaluate(model, data, batch_size=4)["loss"] == pytest.approx(expected)
    assert fit(model, data, val=data, batch_size=4, progress=False).samples == 10


def test_predict_takes_a_batch_object():
    class Graphs:
        def __init__(self, nodes):
            self.nodes = nodes

    class Reader(torch.nn.Linear):
        def forward(self, graphs):
            return super().forward(graphs.nodes)

    x, model = make_tensors(5)[0], Reader(6, 3)
    predicted = predict(model, [Graphs(x[:2]), Graphs(x[2:])])
    torch.testing.assert_close(predicted, model(Graphs(x)))
