"""State that hooks, data and libraries keep, and what must stay out of a snapshot."""

import os
import signal
import time
from collections import Counter, OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from hookfit import HookfitWarning, Restore, fit, hookimpl, snapshot
from hookfit.inspection.holders import Holder
from hookfit_schedulers import Plateau
from hookfit_speed import MicroBatch
from reference import (
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_model,
    make_tensors,
    sgd,
    timeless,
)

DATA, VAL = make_batches(4, 4, 4), make_batches(5, 3, seed=2)
TOKEN = "Zq8fakeSECRETx7Lp2Wv9"


def run(build, *stops, **options):
    given = {"model": make_model(), "data": DATA, "plugins": [], "optimizer": sgd, **build()}
    given["plugins"] += stops
    return fit(**{"epochs": 3, "progress": False, **given, **options})


def scheduler_in_a_hook():
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])

    @hookimpl
    def on_step_end():
        scheduler.step()

    return {"model": model, "optimizer": optimizer, "plugins": [on_step_end]}


def second_model_with_its_own_optimizer():
    model, critic = make_model(), nn.Linear(6, 1)
    optimizer = torch.optim.Adam(critic.parameters(), 0.1)

    @hookimpl
    def transform_batch(batch):
        optimizer.zero_grad()
        critic(batch[0]).square().mean().backward()
        optimizer.step()
        return batch[0] + critic(batch[0]).detach(), batch[1]

    return {"model": model, "plugins": [transform_batch]}


def teacher_that_follows_through_data():
    model, teacher = make_model(), make_model().requires_grad_(False)

    @hookimpl
    def on_step_end():
        for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.5)

    def forward(model, batch):
        return F.mse_loss(model(batch[0]), teacher(batch[0]) + 1)

    return {"model": model, "forward": forward, "plugins": [on_step_end]}


def flag_of_a_drop_in_the_rate():
    class DropOnce:
        has_dropped = False

        @hookimpl
        def on_step_end(self, state):
            if state.step >= 2 and not self.has_dropped:
                state.optimizers[0].param_groups[0]["lr"] /= 2
                self.has_dropped = True

    return {"plugins": [DropOnce()]}


def flag_of_a_module_hook():
    class Doubling:
        is_ready = False

        @hookimpl
        def transform_batch(self, state):
            if not self.is_ready:
                state.model[0].register_forward_hook(lambda module, given, output: output * 2)
                self.is_ready = True

    return {"plugins": [Doubling()]}


def list_that_is_read_as_it_grows():
    losses = []

    @hookimpl
    def on_batch_end(state, output):
        losses.append(output.loss.item())
        state.optimizers[0].param_groups[0]["lr"] = 0.1 / sum(losses[-3:])

    return {"plugins": [on_batch_end]}


def critic_that_is_first_named_through_its_optimizer():
    model, the_critic = make_model(), nn.Linear(6, 1)
    optimizer = torch.optim.SGD(the_critic.parameters(), 0.1)

    @hookimpl
    def transform_batch(batch):
        optimizer.zero_grad()
        the_critic(batch[0]).square().mean().backward()
        optimizer.step()
        return batch[0] + the_critic(batch[0]).detach(), batch[1]

    return {"model": model, "plugins": [transform_batch]}


def history_that_another_method_reads():
    class AutoClip:
        def __init__(self):
            self.norms, self.best, self.where = [], 9.0, None

        def limit(self):
            return sum(self.norms) / len(self.norms) * self.best / 2

        @hookimpl
        def on_gradients(self, state):
            self.norms.append(nn.utils.clip_grad_norm_(state.parameters(), 99).item())
            if self.norms[-1] < self.best:
                self.best, self.where = self.norms[-1], range(state.step)
            nn.utils.clip_grad_norm_(state.parameters(), self.limit())

    return {"plugins": [AutoClip()]}


def module_hook_that_counts():
    class Fading:
        calls = 0

        def __call__(self, module, given, output):
            self.calls += 1
            return output / self.calls

    model = make_model()
    model[0].register_forward_hook(Fading())
    return {"model": model, "val": VAL}


def counts_and_an_ordered_bank():
    counts, bank = Counter(), OrderedDict()

    def forward(model, batch):
        counts.update(batch[1].tolist())
        bank[counts.total()] = batch[0].mean()
        if len(bank) > 2:
            bank.popitem(last=False)
        x = batch[0] * next(iter(bank.values())) / counts[0]
        return F.cross_entropy(model(x), batch[1])

    counts[0] = 1
    return {"forward": forward}


def generator_that_each_epoch_replaces():
    class Noise:
        rng = np.random.default_rng(0)

        def __init__(self):
            self.rng = np.random.default_rng(0)

        @hookimpl
        def on_epoch_start(self, state):
            self.rng = np.random.default_rng(state.epoch)

        @hookimpl
        def transform_batch(self, batch):
            return batch[0] + self.rng.random(), batch[1]

    return {"plugins": [Noise()]}


def weights_that_a_hook_shares_with_the_sampler():
    weights = torch.ones(70_000, dtype=torch.float64)
    sampler = torch.utils.data.WeightedRandomSampler(weights, 12)

    @hookimpl
    def on_step_end(state):
        weights[state.step :: 12] *= 9

    dataset = TensorDataset(*make_tensors(70_000))
    return {"data": DataLoader(dataset, 4, sampler=sampler), "plugins": [on_step_end]}


def dataset_that_keeps_one_shard():
    class Shards(Dataset):
        x, y = make_tensors(12)
        number = shard = None

        def __len__(self):
            return 12

        def __getitem__(self, index):
            if self.number != index // 6:
                self.number = index // 6
                self.shard = SimpleNamespace(x=self.x.split(6)[self.number])
            return self.shard.x[index % 6], self.y[index]

    return {"data": DataLoader(Shards(), 4, shuffle=True)}


@pytest.mark.parametrize("stop", [1, 3, 5])
@pytest.mark.parametrize(
    "build",
    [
        *(scheduler_in_a_hook, second_model_with_its_own_optimizer),
        *(teacher_that_follows_through_data, flag_of_a_drop_in_the_rate, flag_of_a_module_hook),
        *(list_that_is_read_as_it_grows, counts_and_an_ordered_bank),
        *(generator_that_each_epoch_replaces, weights_that_a_hook_shares_with_the_sampler),
        *(dataset_that_keeps_one_shard, critic_that_is_first_named_through_its_optimizer),
        *(history_that_another_method_reads, module_hook_that_counts),
    ],
)
def test_a_run_in_three_parts_is_exact(build, stop, tmp_path):
    for stops in ([StopAt(stop)], [StopAt(stop + 2)], []):
        resumed = run(build, *stops, "checkpoint", run_dir=tmp_path / "run")
    assert resumed.resumed and not resumed.inexact
    assert_same_weights(resumed.model, run(build).model)


def test_a_log_is_not_restored():
    def build():
        @hookimpl
        def on_step_end(state):
            steps.append(state.step)

        return {"plugins": [on_step_end]}

    steps = []
    saved = snapshot(run(build, StopAt(7)))
    steps = []
    run(build, resume=saved)
    assert steps == [8, 9]


def test_restore_can_leave_out_a_plugins_values():
    class Count:
        steps = 0

        @hookimpl
        def on_step_end(self):
            self.steps += 1

    saved = snapshot(run(dict, Count(), StopAt(7)))
    run(dict, restored := Count(), resume=saved)
    run(dict, afresh := Count(), resume=saved, restore=Restore(without=["Count"]))
    assert (restored.steps, afresh.steps) == (9, 2)


@pytest.mark.parametrize("way", ["flag", "text", "signal"])
def test_a_request_to_stop_is_not_restored(way):
    class Preempted:
        asked, reason, signals = False, None, 0

        def handle(self, number, frame):
            self.signals += 1

        @hookimpl
        def on_step_end(self, state):
            if state.step == 3 and way == "signal":
                signal.raise_signal(signal.SIGINT)
            elif state.step == 3:
                self.asked, self.reason = (True, None) if way == "flag" else (False, "why")

        def should_stop(self):
            return self.asked or self.reason or self.signals

        @hookimpl
        def get_stop_reason(self):
            return "preempted" if self.should_stop() else None

    before = signal.signal(signal.SIGINT, (first := Preempted()).handle)
    try:
        stopped = run(dict, first)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (stopped.step, run(dict, Preempted(), resume=stopped).step) == (3, 9)


@pytest.mark.parametrize("owner", ["dataset", "model", "plugin"])
def test_a_credential_is_not_stored_and_stays_as_the_new_process_has_it(owner, tmp_path):
    class Client:
        def __init__(self):
            self.api_key, self.calls = None, 0

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, saved):
            vars(self).update(saved)

    class Refresh:
        def __init__(self, token, holder):
            self.token, self.holder, self.client = token, holder, Client()
            holder = holder or self
            holder.access_token, holder.headers, holder.expires = (
                "fresh",
                {"Authorization": "fresh"},
                0.0,
            )

        @hookimpl
        def on_epoch_start(self, state):
            holder = self.holder or self
            holder.url = f"https://me:{self.token}@host/data"
            holder.headers = {"Authorization": f"Bearer {self.token}", "epoch": state.epoch}
            self.client.api_key, self.client.calls = self.token, self.client.calls + 1
            if time.time() > holder.expires:
                holder.access_token, holder.expires = self.token, time.time() + 999

    def train(token, stop):
        dataset, model = TensorDataset(*make_tensors(12)), make_model()
        plugin = Refresh(token, {"dataset": dataset, "model": model}.get(owner))
        plugins = [plugin, StopAt(stop), "checkpoint"]
        fit(model, dataset, batch_size=4, epochs=2, plugins=plugins, run_dir=tmp_path / "run")
        return plugin.holder or plugin, plugin.client

    train(TOKEN, stop=4)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not any(TOKEN.encode() in path.read_bytes() for path in files)
    holder, client = train("another", stop=5)
    assert (holder.access_token, holder.headers) == (
        "fresh",
        {"Authorization": "fresh", "epoch": 2},
    )
    assert (client.api_key, client.calls, hasattr(holder, "url")) == (None, 2, False)
    assert owner == "dataset" or holder.expires == 0


@pytest.mark.parametrize("hook", ["on_fit_start", "on_batch_end", "on_step_end", "on_epoch_end"])
def test_training_goes_on_in_train_mode_and_a_frozen_layer_stays_frozen(hook):
    def make():
        model = make_model(norm=True, dropout=0.3)
        model[1].eval()
        return model

    @hookimpl(specname=hook)
    def sample(state):
        state.model.eval()

    trained = fit(make(), DATA, optimizer=sgd, epochs=3, val=VAL, plugins=[sample]).model
    assert_same_weights(trained, fit(make(), DATA, optimizer=sgd, epochs=3).model)
    assert trained[1].num_batches_tracked == 0


def test_a_layer_that_a_hook_has_frozen_stays_frozen_too():
    @hookimpl
    def on_step_end(state):
        (state.model[1] if state.step == 2 else state.model).eval()

    model = fit(make_model(norm=True), DATA, epochs=3, plugins=[on_step_end]).model
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("trains_it", [False, True])
def test_a_large_buffer_that_validation_writes_through_data(trains_it):
    class Table(nn.Linear):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(6, 3)
            self.register_buffer("table", torch.zeros(2**22 + 9))

        def forward(self, x):
            if trains_it or not self.training:
                self.table.data[123_456] += 1
            return super().forward(x + self.table[123_456])

    model = fit(Table(), DATA, optimizer=sgd, epochs=3, val=VAL).model
    assert_same_weights(model, hand_loop(Table(), DATA, epochs=3))


def test_a_parameter_that_the_forward_pass_writes_to():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 6, max_norm=0.5), nn.Linear(6, 3))

    data = [(torch.tensor([n, n + 1]), torch.tensor([0, 1])) for n in range(3)]
    val = [(torch.arange(9), torch.arange(9) % 3)]
    model = fit(make(), data, optimizer=sgd, epochs=3, val=val).model
    assert_same_weights(model, hand_loop(make(), data, epochs=3))


def test_a_metric_that_a_hook_reads_and_resets_gets_all_of_validation(capsys):
    class Scored(nn.Linear):
        seen, lowest = 0, float("inf")

        def forward(self, x):
            if not self.training:
                self.seen, self.lowest = self.seen + len(x), min(self.lowest, len(x))
            return super().forward(x)

    @hookimpl
    def on_epoch_end(state):
        found.append((state.model.seen, state.model.lowest))
        state.model.seen, state.model.lowest = 0, float("inf")

    found = []
    fit(Scored(6, 3), DATA, val=VAL, epochs=3, plugins=[on_epoch_end], progress=False)
    assert found == [(8, 3)] * 3 and not capsys.readouterr().err


def test_what_only_validation_changes_stays_and_is_named_once(capsys):
    hits = {"count": 0}

    def forward(model, batch):
        hits["count"] += 0 if model.training else len(batch[0])
        return F.cross_entropy(model(batch[0]), batch[1])

    fit(make_model(), DATA, forward=forward, val=VAL, epochs=4, progress=False)
    assert hits["count"] == 32
    assert capsys.readouterr().err.count("Validation changes forward=.hits.count") == 1


def test_no_property_of_a_dataset_is_run_and_set_epoch_still_reaches_what_it_wraps():
    class Inner(TensorDataset):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    class Bunch(dict):
        __getattr__ = dict.__getitem__

    class Lazy(Dataset):
        def __init__(self):
            self._inner, self.sampler = Inner(*make_tensors(8)), Bunch()

        @property
        def dataset(self):
            raise AssertionError("This would open a file before the workers are started.")

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self._inner[index]

    epochs = []
    fit(make_model(), Lazy(), batch_size=4, epochs=2, val=VAL, plugins=["checkpoint"])
    assert epochs == [0, 1]


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(6), y


class Stamped(TensorDataset):
    def __getitem__(self, index):
        return (*super().__getitem__(index), os.getpid())


@pytest.mark.parametrize("kind", [Jittered, TensorDataset])
def test_validation_with_persistent_workers_scores_the_same_after_a_resume(kind):
    def build():
        val = DataLoader(kind(*make_tensors(12)), 4, True, num_workers=1, persistent_workers=True)
        return {"val": val, "val_batches": 2, "plugins": [Plateau(patience=0)], "epochs": 4}

    resumed, unbroken = run(build, resume=snapshot(run(build, StopAt(7)))), run(build)
    assert timeless(resumed.history) == timeless(unbroken.history)
    assert_same_weights(resumed.model, unbroken.model)


def test_validation_keeps_its_persistent_workers_if_they_draw_nothing():
    def forward(model, batch):
        workers.extend(batch[2].tolist() if len(batch) > 2 else [])
        return F.cross_entropy(model(batch[0]), batch[1])

    workers = []
    val = DataLoader(Stamped(*make_tensors(8)), 4, num_workers=1, persistent_workers=True)
    fit(make_model(), DATA, forward=forward, val=val, epochs=3)
    assert len(workers) == 24 and len(set(workers)) == 1


def test_hooks_around_a_validation_see_what_its_batches_left():
    tally, seen = {"samples": 0}, []

    class Keeping(nn.Linear):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    def forward(model, batch):
        tally["samples"] += len(batch[0])
        return F.cross_entropy(model(batch[0]), batch[1])

    @hookimpl(wrapper=True)
    def run_validation():
        tally["samples"] = 0
        result = yield
        seen.append(tally["samples"])
        return result

    @hookimpl
    def on_epoch_end(state):
        seen.append(len(state.model.last))

    plugins = [run_validation, on_epoch_end]
    fit(Keeping(6, 3), DATA, forward=forward, val=VAL, epochs=2, plugins=plugins)
    assert seen == [8, 3, 8, 3]


def test_a_flag_of_set_up_and_a_time_are_not_restored():
    class Writer:
        has_header, began = False, None

        @hookimpl
        def on_step_end(self):
            self.began = self.began or time.monotonic()
            if not self.has_header:
                headers.append(self.began)
                self.has_header = True

    headers = []
    run(dict, Writer(), resume=snapshot(run(dict, Writer(), StopAt(4))))
    assert len(set(headers)) == 2


def test_a_hook_that_is_put_on_a_weight_in_mid_run_is_named():
    @hookimpl
    def on_step_end(state):
        if state.step == 3:
            state.model[0].weight.register_hook(torch.zeros_like)

    with pytest.warns(HookfitWarning, match="the hooks of model.0"):
        snapshot(run(dict, on_step_end))


def test_a_value_under_a_secret_name_is_not_stored_at_any_depth():
    class Client:
        def __init__(self):
            self.credentials, self.secrets = {"value": ""}, SimpleNamespace(db="")

        @hookimpl
        def on_epoch_start(self):
            self.credentials["value"] = self.secrets.db = TOKEN
            self.creds, self.headers = ("me", TOKEN), [("Authorization", f"Token {TOKEN}")]

    assert TOKEN not in repr(snapshot(run(dict, Client())))


def test_a_step_does_not_read_a_table_that_never_changes(monkeypatch):
    def forward(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) * table[0]["scale"]

    def read(holder):
        reads[-1] += 1
        return plain_read(holder)

    @hookimpl
    def on_step_end():
        reads.append(0)

    table, reads, plain_read = [{"scale": 1} for _ in range(3000)], [0], Holder.read
    monkeypatch.setattr(Holder, "read", read)
    run(dict, MicroBatch(), on_step_end, forward=forward)
    assert reads[0] > 3000 > 10 * reads[5]
