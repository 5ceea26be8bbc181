"""Each process's batches count by their items, and are its own."""

import pytest
import torch
import torch.nn.functional as F
from plugins.distributed.ranks import assert_close, both, on_ranks, quiet_fit, steps_of

from reference import hand_loop, make_batches, make_model, sgd


@both
@on_ranks(2)
def test_a_masked_mean_is_that_of_the_joined_batch(kind):
    def masked(scores, y):
        return F.cross_entropy(scores, y, reduction="none").sum() / (y >= 0).sum()

    data = make_batches(4, 4, 4, 4, 4, 4, 4)
    for hidden, (_, y) in zip([4, 3, 0, 1, 2, 4, 0], data, strict=True):
        y[:hidden] = -100
    for accumulate in (1, 2):
        state = quiet_fit(
            make_model(), data, kind, loss=masked, optimizer=sgd, accumulate=accumulate
        )
        whole = steps_of(data, 2 * accumulate)
        assert_close(state.model, hand_loop(make_model(), whole, loss=masked))
    first = quiet_fit(make_model(), data[:4], kind, loss=masked, accumulate=2).history[0]
    x, y = whole[0]
    assert first["train/loss"] == pytest.approx(masked(make_model()(x), y).item())


@on_ranks(2)
def test_a_stream_that_refills_one_buffer_is_dealt_batch_by_batch():
    data = make_batches(*[4] * 6)

    class Refilling:
        def __iter__(self):
            x, y = torch.empty(4, 6), torch.empty(4, dtype=torch.long)
            for batch in data:
                yield x.copy_(batch[0]), y.copy_(batch[1])

    state = quiet_fit(make_model(), Refilling(), "ddp", optimizer=sgd)
    assert_close(state.model, hand_loop(make_model(), steps_of(data, 2)))
