"""A collate function that returns None costs only that batch, or an error says what to do."""

import pytest
from torch.utils.data import default_collate

from hookfit import SkipStep, UsageError, evaluate, fit, hookimpl
from reference import assert_same_weights, hand_loop, joined, make_loader, make_model, sgd

BATCHES = list(make_loader(24))


def loader(*unusable):
    def collate(samples):
        batch = default_collate(samples)
        return None if any(batch[0].equal(BATCHES[each][0]) for each in unusable) else batch

    return make_loader(24, collate_fn=collate)


def test_the_rest_of_its_window_is_trained_on():
    state = fit(make_model(), loader(0, 4, 5), optimizer=sgd, accumulate=3, progress=False)
    expected = hand_loop(make_model(), [joined(BATCHES[1:3]), BATCHES[3]])
    assert_same_weights(state.model, expected, atol=1e-7)
    assert state.samples == 12


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_with_no_other_batch_is_an_error_whose_advice_works(accumulate):
    options = {"optimizer": sgd, "accumulate": accumulate, "progress": False}
    with pytest.raises(UsageError, match=r"A batch is None.*SkipStep"):
        fit(make_model(), loader(2, 3), **options)

    @hookimpl
    def transform_batch(batch):
        if batch is None:
            raise SkipStep

    model = fit(make_model(), loader(2, 3), plugins=[transform_batch], **options).model
    assert_same_weights(model, fit(make_model(), BATCHES[:2] + BATCHES[4:], **options).model)


def test_in_validation_it_is_an_error():
    with pytest.raises(UsageError, match=r"A batch is None.*skips None"):
        evaluate(make_model(), loader(1), progress=False)
