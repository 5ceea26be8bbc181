"""`collate_fn=`, and the arguments that other trainers call otherwise."""

import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

from hookfit import UsageError, evaluate, fit, predict, snapshot
from reference import StopAt, assert_same_weights, hand_loop, make_batches, make_model, sgd

SEQUENCES = [torch.arange(1, 2 + n % 5) + n % 3 for n in range(14)]


def collate(sequences):
    return pad_sequence(sequences, batch_first=True), torch.tensor([len(s) % 2 for s in sequences])


def bag():
    torch.manual_seed(0)
    return nn.EmbeddingBag(9, 2, padding_idx=0)


@pytest.mark.parametrize("data", [SEQUENCES, Subset(SEQUENCES, range(14))], ids=type)
def test_it_trains_and_resumes_as_a_shuffling_loader_does(data):
    hand_loop(expected := bag(), DataLoader(data, 4, shuffle=True, collate_fn=collate), epochs=2)
    options = {"batch_size": 4, "collate_fn": collate, "optimizer": sgd, "epochs": 2}
    saved = snapshot(fit(bag(), data, plugins=[StopAt(6)], **options))
    assert_same_weights(fit(bag(), data, resume=saved, **options).model, expected)


def test_held_out_samples_evaluate_and_predict_are_collated_too():
    options = {"batch_size": 4, "collate_fn": collate}
    state = fit(model := bag(), SEQUENCES, val=0.5, **options)
    held_out = [SEQUENCES[index] for index in state.val_indices]
    x, y = collate(held_out)
    loss = pytest.approx(nn.functional.cross_entropy(model(x), y).item())
    assert state.history[-1]["val/loss"] == loss
    assert evaluate(model, held_out, **options)["loss"] == loss
    torch.testing.assert_close(predict(model, held_out, **options), model(x))


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}])
def test_it_is_refused_where_it_would_be_ignored(options):
    with pytest.raises(UsageError, match="would be ignored"):
        fit(bag(), DataLoader(SEQUENCES, 4), collate_fn=collate, **options)


@pytest.mark.parametrize("several", [lambda x: {"a": x, "b": x}, lambda x: [x, x]])
def test_several_training_loaders_are_answered_with_the_classes_that_join_them(several):
    with pytest.raises(UsageError, match="Cycled"):
        fit(bag(), several(DataLoader(SEQUENCES)))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("callbacks", "plugins"),
        ("data_collator", "collate_fn"),
        ("eval_dataset", "val"),
        ("eval_on_start", "val_first"),
        ("accumulate_grad_batches", "accumulate"),
        ("output_dir", "run_dir"),
    ],
)
def test_another_trainers_argument_is_answered_with_ours(theirs, ours):
    with pytest.raises(TypeError) as caught:
        fit(make_model(), make_batches(4), **{theirs: None})
    assert re.findall(r"(\w+)=", str(caught.value)) == [ours]
    assert ours in inspect.signature(fit).parameters
