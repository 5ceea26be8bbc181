"""A resume names other data, losses and layers, and says nothing to an unchanged script."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from hookfit import Restore, ResumeError, ResumeWarning, fit, hookimpl, init, snapshot
from reference import StopAt, assert_same_weights, make_batches, make_model, make_tensors

X, Y = make_tensors(40)


def train(epochs=2, **changed):
    options = {"model": make_model(), "data": make_batches(4, 4), "progress": False}
    return fit(epochs=epochs, **options | changed)


class Samples(Dataset):
    def __init__(self, x=X, y=Y, transform=None):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        x = self.x[index]
        return self.transform(x) if self.transform else x, self.y[index]


class Table(Samples):
    def __init__(self, x):
        self.frame, self.y = pd.DataFrame(x.numpy()).assign(name="sample"), Y

    def __getitem__(self, index):
        return self.frame.iloc[index, :6].to_numpy("float32"), self.y[index]


class Files(Samples):
    def __init__(self, folder, x=None):
        if x is not None:
            Path(folder).mkdir(exist_ok=True)
            for index, sample in enumerate(x):
                np.save(f"{folder}/{index}.npy", sample)
        self.y, self.paths = Y, [f"{Path(folder).absolute()}/{index}.npy" for index in range(40)]

    def __getitem__(self, index):
        return np.load(self.paths[index]), self.y[index]


class Stream(IterableDataset):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return zip(*make_tensors(16, self.seed), strict=True)


def loader(dataset, **options):
    return DataLoader(dataset, 8, **options)


def edited(tensor, row):
    tensor = tensor.clone()
    tensor[row] = (tensor[row] + 1) % 3
    return tensor


def without_fold(fold):
    return [index for index in range(40) if index // 8 != fold]


# Each takes whether to make the changed data. These folds begin and end with the same batches.
IN_MEMORY = {
    "batches": lambda new: make_batches(4, 4, seed=1 + new),
    "one label": lambda new: loader(TensorDataset(X, edited(Y, 21) if new else Y)),
    "one sample": lambda new: loader(Samples(edited(X, 21) if new else X)),
    "fold": lambda new: loader(Subset(Samples(), without_fold(2 + new))),
    "sampled fold": lambda new: loader(Samples(), sampler=SubsetRandomSampler(without_fold(new))),
    "arrays": lambda new: loader(Samples((edited(X, 21) if new else X).numpy())),
    "lists": lambda new: loader(Samples(list(X), (edited(Y, 21) if new else Y).tolist())),
    "table": lambda new: loader(Table(edited(X, 21) if new else X)),
    "one more sample": lambda new: loader(Samples(X[: 38 + new], Y[: 38 + new])),
}
ONLY_IN_BATCHES = {
    "files": lambda new: loader(Files("files", X + new)),
    "transform": lambda new: loader(Samples(transform=torch.tanh if new else torch.sin)),
    "stream": lambda new: loader(Stream(1 + new)),
}
DATA = IN_MEMORY | ONLY_IN_BATCHES


@pytest.mark.parametrize("argument", ["data", "val"])
@pytest.mark.parametrize("kind", DATA)
def test_a_finished_run_is_not_the_result_of_other_data(kind, argument):
    saved = snapshot(train(**{argument: DATA[kind](False)}))
    with pytest.warns(ResumeWarning, match="trains no further"):
        assert not train(resume=saved, **{argument: DATA[kind](False)}).inexact
    name = "the data" if argument == "data" else "the validation set"
    with pytest.raises(ResumeError, match=f"(?s){name} differs.*run_dir=.*Restore"):
        train(resume=saved, **{argument: DATA[kind](True)})


@pytest.mark.parametrize("kind", DATA)
def test_more_epochs_with_another_validation_set_warn_once(kind):
    saved = snapshot(train(val={"same": make_batches(4), "new": DATA[kind](False)}))
    val = {"same": make_batches(4), "new": DATA[kind](True)}
    with pytest.warns(ResumeWarning, match="the validation set new differs") as caught:
        state = train(3, resume=saved, val=val)
    assert len(caught) == len(state.inexact) == 1
    state = train(4, resume=snapshot(state), val=val)
    keys = "val/new/loss", "val/same/loss", "train/loss"
    assert [state.outdated_records(key) for key in keys] == [2, 0, 0]


class WithRelu(nn.Linear):
    def forward(self, x):
        return F.relu(super().forward(x))


def with_gelu():
    class WithRelu(nn.Linear):
        def forward(self, x):
            return F.gelu(super().forward(x))

    return WithRelu(6, 3)


def smoothed(amount):
    return lambda prediction, target: F.cross_entropy(prediction, target, label_smoothing=amount)


def calling(criterion):
    return lambda prediction, target: criterion(prediction, target)


def after_linear(*layers):
    return nn.Sequential(nn.Linear(6, 3), *layers)


def with_rate(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


@hookimpl
def transform_batch(batch):
    return batch[0] * 2, batch[1]


CHANGES = {
    "model.1 was ReLU and is now Tanh": (
        "model",
        lambda new: after_linear(nn.Tanh() if new else nn.ReLU()),
    ),
    "model.1.p was 0.1 and is now 0.5": (
        "model",
        lambda new: after_linear(nn.Dropout(0.5 if new else 0.1)),
    ),
    "model.1, Tanh, is new": ("model", lambda new: after_linear(*[nn.Tanh()] * new)),
    "the code of model was edited": ("model", lambda new: with_gelu() if new else WithRelu(6, 3)),
    "loss.label_smoothing was 0.0 and is now 0.5": (
        "loss",
        lambda new: nn.CrossEntropyLoss(label_smoothing=new / 2),
    ),
    "loss.weight was": ("loss", lambda new: nn.CrossEntropyLoss(torch.tensor([1.0, 1, 1 + new]))),
    "loss.amount was 0.0 and is now 0.5": ("loss", lambda new: smoothed(new / 2)),
    "loss.criterion.reduction was 'mean' and is now 'sum'": (
        "loss",
        lambda new: calling(nn.CrossEntropyLoss(reduction="sum" if new else "mean")),
    ),
    "loss.amount was 0 and is now 0.1": ("loss", lambda new: smoothed(0.1 if new else 0)),
    "loss was cross_entropy and is now nll_loss": ("loss", lambda new: F.nll_loss if new else None),
    "loss.ignore_index was 1 and is now 2": (
        "loss",
        lambda new: partial(F.cross_entropy, ignore_index=1 + new),
    ),
    "the code of forward was edited": (
        "forward",
        lambda new: (lambda m, b: m(b[0]).mean() * 2) if new else lambda m, b: m(b[0]).mean() + 2,
    ),
}
SETTINGS = {
    "config.seed was 0 and is now 1": ("config", lambda new: {"seed": int(new)}),
    "lr=0.2 gives way to 0.1": ("optimizer", lambda new: with_rate(0.2 if new else 0.1)),
    "accumulate= was 1 and is now 2": ("accumulate", lambda new: 1 + new),
    "transform_batch was added": ("plugins", lambda new: [transform_batch] * new),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_another_loss_or_layer_is_named(cause):
    argument, make = CHANGES[cause]
    saved = snapshot(train(**{argument: make(False)}))
    assert not train(3, resume=saved, **{argument: make(False)}).inexact
    with pytest.warns(ResumeWarning, match=cause):
        (reason,) = train(3, resume=saved, **{argument: make(True)}).inexact
    assert cause in reason


@pytest.mark.parametrize("cause", CHANGES | SETTINGS)
def test_a_finished_run_is_not_the_result_of_another_script(cause):
    argument, make = (CHANGES | SETTINGS)[cause]
    saved = snapshot(train(**{argument: make(False)}))
    with pytest.raises(ResumeError, match=cause):
        train(resume=saved, **{argument: make(True)})


def test_a_run_that_a_plugin_stopped_has_finished_too():
    saved = snapshot(train(plugins=[StopAt(3)]))
    with pytest.raises(ResumeError, match="the data differs"):
        train(resume=saved, plugins=[StopAt(3)], data=make_batches(4, 4, seed=2))


def test_the_advice_of_the_refusal_works():
    saved, data = snapshot(train()), make_batches(4, 4, seed=2)
    assert not train(resume=saved, data=data, restore=Restore(weights_only=True)).resumed
    state = train(3, resume=saved, data=data, restore=Restore(without=["data"]))
    assert state.epoch == 3 and state.outdated_records("train/loss") == 2


def noisy(x):
    return x + torch.rand(6) + random.random() + np.float32(np.random.rand())


class Caching(Samples):
    def __init__(self):
        super().__init__()
        self.cache = torch.rand(40, 6, generator=torch.Generator().manual_seed(id(self)))

    def __getitem__(self, index):
        self.cache[index] = self.x[index]
        return self.cache[index], self.y[index]


class Curriculum(Samples):
    scale = 0

    def set_epoch(self, epoch):
        self.scale = epoch

    def __getitem__(self, index):
        return self.x[index] * self.scale, self.y[index]


def moved_files():
    Files("first", X)
    return loader(Files(shutil.copytree("first", f"job-{len(list(Path().iterdir()))}")))


UNCHANGED = {
    "augmented": lambda: loader(Samples(transform=noisy), shuffle=True),
    "workers": lambda: loader(Samples(transform=noisy), shuffle=True, num_workers=1),
    "persistent": lambda: loader(
        Samples(transform=noisy), shuffle=True, num_workers=1, persistent_workers=True
    ),
    "own generator": lambda: loader(Samples(), shuffle=True, generator=torch.Generator()),
    "cache": lambda: loader(Caching()),
    "curriculum": lambda: loader(Curriculum()),
    "moved files": moved_files,
    "stream": lambda: loader(Stream(1)),
}


@pytest.mark.parametrize("in_a_notebook", [False, True])
@pytest.mark.parametrize("kind", UNCHANGED)
def test_an_unchanged_script_gets_no_alarm(kind, in_a_notebook, capsys):
    def script():
        random.seed(0)
        np.random.seed(0)
        return {
            "model": make_model(dropout=0.5),
            "data": UNCHANGED[kind](),
            "val": UNCHANGED[kind](),
        }

    given = script()
    saved = snapshot(train(**given))
    again = (lambda: given) if in_a_notebook else script
    with pytest.warns(ResumeWarning, match="trains no further"):
        assert not train(resume=saved, **again()).inexact
    resumed = train(3, resume=saved, **again())
    assert not resumed.inexact and capsys.readouterr().err == ""
    assert_same_weights(resumed.model, train(3, **script()).model)


def test_noise_that_no_seed_repeats_is_not_taken_for_other_data():
    def make():
        return loader(Samples(transform=lambda x: x + np.float32(np.random.default_rng().random())))

    saved = snapshot(train(data=make(), val=make()))
    with pytest.warns(ResumeWarning, match="trains no further"):
        assert not train(resume=saved, data=make(), val=make()).inexact


def test_what_a_hook_changes_is_not_taken_for_another_script():
    def script():
        model, val = after_linear(nn.Dropout(0.1)), Samples(transform=lambda x: x * val.scale)
        val.scale = 0.0

        @hookimpl
        def on_epoch_start(state):
            model[1].p = val.scale = state.epoch / 10 + 0.2

        return {"model": model, "val": loader(val), "plugins": [on_epoch_start]}

    given = script()
    saved = snapshot(train(**given))
    assert not train(3, resume=saved, **script()).inexact
    assert not train(3, resume=saved, **given).inexact


def test_a_compiled_model_and_a_renamed_function_are_the_same():
    def first(prediction, target):
        return F.cross_entropy(prediction, target)

    def second(scores, labels):
        # Only the names and the layout differ.
        return F.cross_entropy(
            scores,
            labels,
        )

    saved = snapshot(train(loss=first))
    compiled = torch.compile(make_model(), backend="eager")
    assert not init(compiled, make_batches(4, 4), loss=second, epochs=3, resume=saved).inexact


def test_the_comparison_uses_up_no_stream_and_draws_nothing():
    class Live(IterableDataset):
        def __init__(self):
            self.source = iter(make_batches(*[4] * 20))

        def __iter__(self):
            return self.source

    options = {"epochs": None, "steps": 2, "val_batches": 1}
    saved = snapshot(train(data=Live(), val=Live(), **options))
    data, val = Live(), Live()
    with pytest.warns(ResumeWarning, match="trains no further"):
        train(resume=saved, data=data, val=val, **options)
    assert len(list(data.source)) == len(list(val.source)) == 20

    saved = snapshot(train(data=UNCHANGED["augmented"](), val=UNCHANGED["augmented"]()))
    with pytest.warns(ResumeWarning, match="trains no further"):
        train(resume=saved, data=UNCHANGED["augmented"](), val=UNCHANGED["augmented"]())
    assert torch.equal(torch.get_rng_state(), saved["processes"][0]["rng"]["torch"])


def test_data_far_larger_than_memory_is_only_sampled():
    def huge(value):
        x = torch.full((1, 6), value).expand(10**11, 6)
        return loader(TensorDataset(x, Y[:1].expand(10**11)))

    saved = snapshot(train(data=huge(1.0), epochs=None, steps=2))
    with pytest.raises(ResumeError, match=r"data\.dataset\.tensors\.0 holds other values"):
        train(resume=saved, data=huge(2.0), epochs=None, steps=2)


@pytest.mark.parametrize(
    "column",
    [
        X.to_sparse(),
        [X.to_sparse()] * 40,
        X.to("meta"),
        np.array([{"a": 1}, None] * 20),
        np.array(["a/b.png"] * 40),
        np.zeros(40, dtype=[("a", "f4"), ("b", "i2")]),
        np.zeros((40, 0)),
        np.full(40, np.nan),
        np.zeros(40, dtype="datetime64[s]"),
        [b"x" * 10_000] * 40,
        [object() for _ in range(40)],
        pd.Series(["a"] * 40, dtype="category"),
        pd.RangeIndex(40),
    ],
    ids=lambda column: type(column).__name__,
)
def test_any_other_column_is_read_in_silence(column, capsys):
    data = Samples()
    data.other = column
    saved = snapshot(train(1, data=data, batch_size=8, val=0.2))
    assert not train(data=data, batch_size=8, val=0.2, resume=saved).inexact
    assert capsys.readouterr().err == ""


def test_no_credential_or_address_is_stored():
    secret = "hf_" + "Zq8fakeSECRETx7Lp2Wv9" * 2

    class Remote(nn.Linear):
        def __init__(self, api_key, word, client):
            super().__init__(6, 3)
            self.api_key, self.word, self.client = api_key, word, client

    data = Samples()
    data.by_key = {f"https://user:{secret}@host/x": X, object(): X}
    loss = partial(lambda prediction, target, token: prediction.mean(), token=secret)
    saved = snapshot(train(model=Remote(secret, secret, object()), data=loader(data), loss=loss))
    text = json.dumps(saved["processes"][0]["objects"]["builtin:describe"]["experiment"])
    assert "Remote" in text and "SECRET" not in text and "0x" not in text


def held_out(samples, epochs, val=0.2, seed=1, **options):
    x, y = make_tensors(60, seed)
    return train(epochs, data=(x[:samples], y[:samples]), batch_size=16, val=val, **options)


@pytest.mark.parametrize(
    ("then", "samples", "val", "restore"),
    [
        (0.2, 41, 0.2, None),
        (0.2, 39, 0.2, None),
        (0.2, 40, 0.3, None),
        (None, 40, 0.2, None),
        (0.2, 41, 0.2, Restore(without=["data"])),
    ],
)
def test_a_resume_does_not_hold_out_what_was_trained_on(then, samples, val, restore):
    saved = snapshot(held_out(40, 1, then))
    with pytest.raises(ResumeError, match="samples that were trained on"):
        held_out(samples, 2, val, resume=saved, restore=restore)


def test_nor_does_it_if_the_samples_come_in_another_order():
    saved = snapshot(train(1, data=(X, Y), batch_size=8, val=0.2))
    with pytest.raises(ResumeError, match="in another order"):
        train(data=(X.flip(0), Y.flip(0)), batch_size=8, val=0.2, resume=saved)


def test_new_samples_may_be_split_anew():
    saved = snapshot(held_out(40, 1))
    with pytest.warns(ResumeWarning, match="the validation set differs"):
        assert held_out(50, 2, seed=2, resume=saved, restore=Restore(without=["data"])).epoch == 2


def test_a_grown_dataset_goes_on_with_the_same_held_out_samples():
    first, grown = held_out(40, 1), TensorDataset(*make_tensors(60, 1))
    rest = [index for index in range(60) if index not in first.val_indices]
    given = {"data": Subset(grown, rest), "val": Subset(grown, first.val_indices), "batch_size": 16}
    state = train(resume=snapshot(first), restore=Restore(without=["data"]), **given)
    assert state.epoch == 2 and state.outdated_records("val/loss") == 0


def test_every_reason_is_listed():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        @hookimpl
        def transform_batch(self, batch):
            return batch[0] * self.factor, batch[1]

    saved = snapshot(train(plugins=[Scale(1)]))
    with pytest.warns(ResumeWarning):
        state = train(3, resume=saved, plugins=[Scale(2)], loss=F.nll_loss, accumulate=2)
    for cause in ("nll_loss", "accumulate=", "Scale.factor"):
        assert sum(cause in reason for reason in state.inexact) == 1
