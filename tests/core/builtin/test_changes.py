"""A resume restores what the run changed outside any state_dict, or names it."""

import io
import itertools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset

from hookfit import HookfitWarning, ResumeWarning, fit, hookimpl, snapshot
from reference import StopAt, assert_same_weights, make_batches, make_model, make_tensors, sgd

DATA = make_batches(4, 4, 4)


class Remembering(nn.Module):
    """Keeps something of each batch for the next."""

    def __init__(self, where):
        super().__init__()
        self.where, self.net = where, make_model()
        self.hidden, self._calls, self._initialised, self.bank = None, 0, False, []
        self.register_buffer("running", torch.zeros(6), persistent=False)
        self.register_buffer("table", torch.ones(6), persistent=False)
        self.queue, self.array = deque(maxlen=2), np.zeros(6, "float32")

    def forward(self, x):
        if self.where == "buffer":
            x = x - self.running.data.lerp_(x.mean(0), 0.5)
        elif self.where == "tensor":
            x = x if self.hidden is None else x + self.hidden.detach()
            self.hidden = self.net[0].weight.mean(0) + x.mean(0)
        elif self.where == "counter":
            self._calls += 1
            x = x * self._calls**-0.5
        elif self.where == "flag" and not self._initialised:
            self.net[0].bias.data.fill_(x.mean())
            self._initialised = True
        elif self.where == "list":
            self.bank.append(x.mean(0))
            x = x - sum(self.bank[-3:])
        elif self.where == "queue":
            self.queue.append(x.mean(0))
            x = x - sum(self.queue)
        elif self.where == "array":
            self.array += x.mean(0).numpy()
            x = x - torch.from_numpy(self.array)
        return self.net(x * self.table)


def of_model(where):
    return lambda: {"model": Remembering(where)}


def dropout_schedule():
    @hookimpl
    def on_epoch_start(state):
        state.model[2].p = np.linspace(0, 0.6, 4)[state.epoch]

    return {"model": make_model(dropout=0.1), "plugins": [on_epoch_start]}


def loss_setting():
    loss = nn.CrossEntropyLoss()

    @hookimpl
    def on_step_end(state):
        if state.step == 2:
            loss.label_smoothing = 0.3

    return {"model": make_model(), "loss": loss, "plugins": [on_step_end]}


def plugin_setting():
    class Annealing:
        strength = 0.0

        @hookimpl
        def on_epoch_start(self, state):
            self.strength = state.epoch / 3

        @hookimpl
        def transform_batch(self, batch):
            return batch[0] + self.strength, batch[1]

    return {"model": make_model(), "plugins": [Annealing()]}


def enclosed_settings():
    beta, config = 0.0, {"scale": 1.0}

    @hookimpl
    def on_epoch_start(state):
        nonlocal beta
        beta, config["scale"] = state.epoch / 3, 1 / state.epoch

    def forward(model, batch):
        return F.cross_entropy(model(batch[0] * config["scale"]), batch[1], label_smoothing=beta)

    return {"model": make_model(), "forward": forward, "plugins": [on_epoch_start]}


def dataset_setting():
    class Harder(Dataset):
        x, y = make_tensors(12)
        noise = 0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return self.x[index] + self.noise, self.y[index]

    class Curriculum:
        @hookimpl
        def on_epoch_start(self, state):
            dataset.noise = state.epoch

    dataset = Harder()
    return {"model": make_model(), "data": DataLoader(dataset, 4), "plugins": [Curriculum()]}


def pruned():
    model = make_model()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return {"model": model}


class Calling(nn.Module):
    """A model whose forward pass is `function(self, x)`, and whose attributes are given."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.net, self.function = make_model(), function
        vars(self).update(attributes)

    def forward(self, x):
        return self.net(self.function(self, x))


def values_shared_with_a_hook():
    config, shift = {"input": {"scale": 1.0}}, torch.zeros(())

    @hookimpl
    def on_step_end(state):
        config["input"]["scale"] = 1 / state.step
        shift.fill_(state.step / 9)

    def function(self, x):
        return x * self.config["input"]["scale"] + self.shift

    return {"model": Calling(function, config=config, shift=shift), "plugins": [on_step_end]}


def tensor_that_is_trained():
    scale = torch.ones(6, requires_grad=True)
    model = Calling(lambda self, x: x * self.scale, scale=scale)
    return {"model": model, "optimizer": torch.optim.SGD([*model.parameters(), scale], 0.1)}


def buffer_registered_in_forward():
    def function(self, x):
        self.register_buffer("last", getattr(self, "last", 0) + x.mean(0), persistent=False)
        return x - self.last

    return {"model": Calling(function)}


def hook_added_in_forward():
    def function(self, x):
        if not self.is_ready:
            self.net[0].register_forward_hook(lambda module, given, output: output * 2)
            self.is_ready = True
        return x

    return {"model": Calling(function, is_ready=False)}


def function_built_in_forward():
    def function(self, x):
        if not self.is_ready:
            self.is_ready, self.activation = True, torch.tanh
        return self.activation(x)

    return {"model": Calling(function, is_ready=False)}


def state_beside_a_distribution():
    def function(self, x):
        self.posterior = torch.distributions.Normal(x, 1)
        self.hidden = x.mean(0) + (0 if self.hidden is None else self.hidden / 2)
        return x + self.hidden

    return {"model": Calling(function, posterior=None, hidden=None)}


def table_beside_an_object():
    def function(self, x):
        if self.table is None:
            self.table, self.length, self.activation = torch.arange(6), 6, torch.tanh
        return self.activation(x * self.table / self.length)

    return {"model": Calling(function, table=None, length=0)}


def logs_and_caches():
    def function(self, x):
        self.outputs.append({"mean": x.numpy()})
        self.calls += 1
        return self.net[0].cache.setdefault((len(x), x.device), 2) * x / self.calls

    model = Calling(function, outputs=[], calls=0)
    model.net[0].cache = {}
    return {"model": model}


def plugin_that_builds_an_object():
    class Noise:
        def __init__(self):
            self.is_ready, self.log, self.shift = False, None, torch.zeros(6)

        @hookimpl
        def on_epoch_start(self):
            if not self.is_ready:
                self.is_ready, self.log = True, io.StringIO()
            self.log.write("epoch")
            self.shift = torch.rand(6)

        @hookimpl
        def transform_batch(self, batch):
            return batch[0] + self.shift, batch[1]

    return {"model": make_model(), "plugins": [Noise()]}


def run(build, *stops, resume=None):
    options = {"data": DATA, "plugins": [], "optimizer": sgd, **build()}
    options["plugins"] += stops
    return fit(**options, epochs=3, resume=resume, progress=False)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "build",
    [
        *map(of_model, ["buffer", "tensor", "counter", "flag", "list", "queue", "array"]),
        *(dropout_schedule, loss_setting, plugin_setting, enclosed_settings, dataset_setting),
        *(pruned, values_shared_with_a_hook, tensor_that_is_trained, buffer_registered_in_forward),
        *(hook_added_in_forward, function_built_in_forward, logs_and_caches),
        *(plugin_that_builds_an_object, state_beside_a_distribution, table_beside_an_object),
    ],
)
def test_a_run_in_three_parts_is_exact(build):
    saved = through_a_file(snapshot(run(build, StopAt(4))))
    saved = through_a_file(snapshot(run(build, StopAt(5), resume=saved)))
    assert_same_weights(run(build, resume=saved).model, run(build).model)


def named(build, path, stop=4):
    """A warning names the path at the save, and so do a warning and `inexact` at the resume."""
    with pytest.warns(HookfitWarning, match=f"A resume from this snapshot.*{path}"):
        saved = snapshot(run(build, StopAt(stop)))
    with pytest.warns(ResumeWarning) as caught:
        resumed = run(build, resume=saved)
    return path in str(caught[0].message) and path in resumed.inexact[0]


def test_a_counter_that_decides_when_an_object_is_built_is_named():
    def function(self, x):
        if self.calls == 0:
            self.activation = torch.tanh
        self.calls += 1
        return self.activation(x / self.calls)

    assert named(lambda: {"model": Calling(function, calls=0)}, "model.calls")


def test_an_object_that_each_step_reads_and_replaces_is_named():
    def function(self, x):
        prior, self._posterior = self._posterior, torch.distributions.Normal(x.mean(0), 1)
        return x if prior is None else x - prior.mean

    assert named(lambda: {"model": Calling(function, _posterior=None)}, "model._posterior")


def test_what_changes_inside_an_object_that_was_built_on_first_use_is_named():
    def function(self, x):
        if self.count is None:
            self.count = SimpleNamespace(calls=0)
        self.count.calls += 1
        return x / self.count.calls

    assert named(lambda: {"model": Calling(function, count=None)}, "model.count")


def test_a_layer_that_a_hook_has_replaced_is_named():
    @hookimpl
    def on_step_end(state):
        if state.step == 3:
            state.model[1] = nn.Softsign()

    assert named(lambda: {"model": make_model(), "plugins": [on_step_end]}, "model.1")


def test_the_position_of_an_iterator_is_named():
    def build():
        unlabelled = itertools.cycle(DATA)

        def forward(model, batch):
            return F.cross_entropy(model(batch[0] + next(unlabelled)[0]), batch[1])

        return {"model": make_model(), "forward": forward}

    assert named(build, "forward=.unlabelled")


def test_what_lies_deeper_than_the_walk_goes_is_named():
    def build():
        nested = [0]
        for _ in range(300):
            nested = [nested]
        return {"model": Calling(lambda self, x: x, nested=nested)}

    assert named(build, "model.nested")


def test_a_change_in_a_collection_that_is_too_long_to_save_is_named():
    def function(self, x):
        self.names[-1] += "x"
        return x

    assert named(lambda: {"model": Calling(function, names=["a"] * 200_000)}, "model.names")


def test_a_run_that_is_never_saved_says_nothing(recwarn):
    def function(self, x):
        self.last = [self.last, object()][1]
        return x

    run(lambda: {"model": Calling(function, last=object())})
    assert not recwarn


def test_a_hook_that_builds_an_object_once_for_each_stage_builds_it_again():
    class Stages:
        stage, transform = None, torch.clone

        @hookimpl
        def on_epoch_start(self, state):
            if self.stage != (stage := min(state.epoch, 2)):
                self.stage, self.transform = stage, lambda x: x * stage

        @hookimpl
        def transform_batch(self, batch):
            return self.transform(batch[0]), batch[1]

    def train(epochs, resume=None):
        options = {"optimizer": sgd, "resume": resume, "progress": False}
        return fit(make_model(), DATA, plugins=[Stages()], epochs=epochs, **options)

    assert_same_weights(train(3, resume=train(2)).model, train(3).model)


def test_what_the_run_did_not_change_stays_as_the_caller_built_it():
    model = Remembering("buffer")
    model.table.fill_(2)
    model.where = "nowhere"
    saved = snapshot(run(of_model("buffer"), StopAt(4)))
    with pytest.warns(ResumeWarning, match="model.where was 'buffer' and is now 'nowhere'"):
        run(lambda: {"model": model}, resume=saved)
    assert model.where == "nowhere" and model.table[0] == 2


def test_a_generator_that_the_model_makes_on_first_use_is_named():
    class Late(nn.Linear):
        generator = None

        def forward(self, x):
            self.generator = self.generator or torch.Generator().manual_seed(0)
            return super().forward(x + torch.rand(6, generator=self.generator))

    assert named(lambda: {"model": Late(6, 3)}, "model.generator")


def test_a_generator_of_a_plugin_that_only_reports_is_not_missed():
    class Logger:
        reports_only = True

        @hookimpl
        def on_record(self):
            self.names = np.random.default_rng()

    def build():
        return {"model": make_model(), "plugins": [Logger()]}

    saved = snapshot(run(build, StopAt(4)))
    assert_same_weights(run(build, resume=saved).model, run(build).model)
