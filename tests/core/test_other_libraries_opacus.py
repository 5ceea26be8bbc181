"""Under Opacus, the weights and the privacy count are a hand loop's, or the run is refused."""

import contextlib

import pytest
import torch.nn.functional as F
from torch import nn

from hookfit import UsageError, fit
from reference import assert_same_weights, make_batches, make_loader, make_model, sgd

opacus = pytest.importorskip("opacus")
memory = pytest.importorskip("opacus.utils.batch_memory_manager")
pytestmark = pytest.mark.filterwarnings("ignore:(Secure RNG|Full backward hook)")


def private(batch_size, **options):
    model, engine = make_model(), opacus.PrivacyEngine()
    options |= {"noise_multiplier": 1.0, "max_grad_norm": 0.5}
    loader = make_loader(24, batch_size)
    parts = engine.make_private(module=model, optimizer=sgd(model), data_loader=loader, **options)
    return engine, *parts


def in_pieces(loader, optimizer, most):
    if most is None:
        return contextlib.nullcontext(loader)
    return memory.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
    )


@pytest.mark.parametrize("val", [None, make_batches(4)], ids=["", "validated"])
@pytest.mark.parametrize(
    ("batch_size", "most"),
    [(6, None), (1, None), (8, 3), (2, 1)],
    ids=["plain", "empty batches", "pieces", "pieces and empty batches"],
)
def test_the_weights_and_the_privacy_count_are_a_hand_loops(batch_size, most, val):
    by_hand, expected, optimizer, loader = private(batch_size)
    sizes = []
    with in_pieces(loader, optimizer, most) as data:
        for _ in range(3):
            for x, y in data:
                optimizer.zero_grad()
                F.cross_entropy(expected(x), y).backward()
                optimizer.step()
                sizes.append(len(y))
    assert (0 in sizes) == (batch_size < 3)

    engine, model, optimizer, loader = private(batch_size)
    with in_pieces(loader, optimizer, most) as data:
        state = fit(model, data, val=val, optimizer=optimizer, epochs=3, progress=False)
    assert (state.step, state.samples) == (len(sizes), sum(sizes))
    assert_same_weights(model, expected)
    assert engine.accountant.history == by_hand.accountant.history


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew"])
@pytest.mark.parametrize("poisson", [True, False])
def test_accumulation_is_refused_before_any_update(poisson, mode):
    engine, model, optimizer, loader = private(6, poisson_sampling=poisson, grad_sample_mode=mode)
    with pytest.raises(UsageError, match="BatchMemoryManager"):
        fit(model, loader, optimizer=optimizer, accumulate=2, progress=False)
    assert_same_weights(model._module, make_model())
    assert not engine.accountant.history


def test_ghost_clipping():
    def prepared():
        return private(6, grad_sample_mode="ghost", criterion=nn.CrossEntropyLoss())

    _, model, optimizer, loss, loader = prepared()
    with pytest.raises(UsageError, match="not a tensor"):
        fit(model, loader, optimizer=optimizer, loss=loss, progress=False)
    assert_same_weights(model._module, make_model())
