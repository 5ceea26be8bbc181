"""The loaders of Accelerate and Lightning train as in a plain loop, and resume."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from hookfit import evaluate, fit, snapshot
from reference import (
    StopAt,
    assert_same_weights,
    hand_loop,
    make_loader,
    make_model,
    make_tensors,
    sgd,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*LeafSpec")]


def prepared(**options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(make_loader(shuffle=True), **options)


def of_fabric():
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup_dataloaders(make_loader(shuffle=True))


def combined(first=None):
    from lightning.pytorch.utilities import CombinedLoader

    return CombinedLoader(
        {"a": first or make_loader(shuffle=True), "b": make_loader(8)}, "max_size_cycle"
    )


def joined(batch):
    """CombinedLoader yields the batches, and two indices."""
    return [torch.cat(part) for part in zip(*batch[0].values(), strict=True)]


LOADERS = {
    "accelerate": (prepared, list),
    "accelerate, with a state": (lambda: prepared(use_stateful_dataloader=True), list),
    "accelerate, with a seeded sampler": (
        lambda: prepared(use_seedable_sampler=True, data_seed=1),
        list,
    ),
    "fabric": (of_fabric, list),
    "combined": (combined, joined),
}


class Unpacked:
    def __init__(self, loader, unpack):
        self.loader, self.unpack = loader, unpack

    def __iter__(self):
        for batch in self.loader:
            yield self.unpack(batch)


@pytest.mark.parametrize("stop", [2, 5, 8])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_run_equals_a_plain_loop(kind, stop):
    build, unpack = LOADERS[kind]

    def forward(model, batch):
        x, y = unpack(batch)
        return F.cross_entropy(model(x), y)

    def train(**options):
        data, val, model = build(), build(), make_model(dropout=0.2)
        torch.manual_seed(0)
        return fit(model, data, val=val, forward=forward, optimizer=sgd, epochs=3, **options)

    data, expected = Unpacked(build(), unpack), make_model(dropout=0.2)
    torch.manual_seed(0)
    hand_loop(expected, data, epochs=3)

    resumed = train(resume=snapshot(train(plugins=[StopAt(stop)])))
    assert (resumed.step, resumed.inexact) == (15, ())
    assert_same_weights(resumed.model, expected)
    assert evaluate(expected, build(), forward=forward)["loss"] > 0


def test_set_epoch_reaches_the_samplers_in_a_combined_loader():
    dataset = TensorDataset(*make_tensors())
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    data = combined(DataLoader(dataset, 4, sampler=sampler))
    fit(make_model(), data, forward=lambda model, batch: model(joined(batch)[0]).mean(), epochs=3)
    assert sampler.epoch == 2
