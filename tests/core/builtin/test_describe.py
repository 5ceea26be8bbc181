"""`config=`, `describe`, and what a resume says of a change."""

import argparse
import copy
import dataclasses
import enum
import functools
import json
import math
import pickle
import types
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import TensorDataset

from hookfit import (
    Restore,
    ResumeWarning,
    UsageError,
    accuracy,
    describe,
    evaluate,
    fit,
    hookimpl,
    snapshot,
)
from hookfit.toolkit import flatten, hide_secrets, records_arguments
from reference import (
    ROOT,
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_loader,
    make_model,
    make_tensors,
    run_python,
    sgd,
)

SETTINGS = {"lr": 0.1, "name": "007", "net": {"widths": [8, 4]}}


@dataclasses.dataclass
class Net:
    widths: list


@dataclasses.dataclass(slots=True)
class Settings:
    lr: float
    name: str
    net: Net


@dataclasses.dataclass
class WithUnsetField(Settings):
    later: int = dataclasses.field(init=False)


class PydanticNet(pydantic.BaseModel):
    widths: list[int] = [8, 4]


class PydanticSettings(pydantic.BaseModel):
    lr: float = 0.1
    name: str = "007"
    net: PydanticNet = PydanticNet()


class InTheClass:
    lr, name = 0.1, "007"

    class net:
        widths = [8, 4]  # noqa: RUF012


class PartlyInTheClass:
    lr = 0.1

    def __init__(self):
        self.name, self.net = "007", InTheClass.net()

    def show(self):
        print(self.lr)


class Scale:
    def __init__(self, factor, seen=0):
        self.factor, self._seen = factor, seen

    @hookimpl
    def transform_batch(self, batch):
        self._seen += 1
        return batch[0] * self.factor, batch[1]


def train(**options):
    options = {"optimizer": sgd, "steps": 2, "progress": False} | options
    return fit(make_model(), make_batches(4, 4, 4, 4), **options)


@pytest.mark.parametrize(
    "config",
    [
        SETTINGS,
        Settings(0.1, "007", Net([8, 4])),
        argparse.Namespace(lr=0.1, name="007", net=types.SimpleNamespace(widths=[8, 4])),
        OmegaConf.create({"all": SETTINGS | {"net": {"widths": ["${width}", 4]}}, "width": 8}).all,
        WithUnsetField(0.1, "007", Net([8, 4])),
        PydanticSettings(),
        InTheClass,
        PartlyInTheClass(),
    ],
    ids=["dict", "dataclass", "argparse", "omegaconf", "unset", "pydantic", "class", "object"],
)
def test_every_kind_of_config_reads_the_same(config):
    seen = []

    @hookimpl
    def transform_model(state):
        seen.append(state.config["net"]["widths"])

    state = train(config=config, plugins=[transform_model])
    assert seen == [[8, 4]]
    assert state.config == describe(state)["config"] == SETTINGS
    with pytest.raises(TypeError, match="read-only"):
        state.config["net"]["widths"] = []


def test_a_value_that_omegaconf_never_got_does_not_stop_the_run():
    state = train(config=OmegaConf.create({"unused": "???", "lr": 1}))
    assert state.config == {"unused": "<unreadable: MissingMandatoryValue>", "lr": 1}


@pytest.mark.parametrize("config", ["config.yaml", Path("a.yaml"), Settings, [1], 3])
def test_what_is_no_config_is_refused(config):
    with pytest.raises(UsageError, match=r"config= got .* Pass a mapping"):
        train(config=config)


def test_the_description_has_what_the_run_was_given():
    model = make_model()
    model[0].requires_grad_(False)
    state = fit(
        model,
        make_loader(20, 5),
        loss=nn.CrossEntropyLoss(label_smoothing=0.1),
        optimizer=torch.optim.SGD(model[2].parameters(), lr=0.3),
        val={"clean": make_batches(4, 4)},
        metrics={"acc": accuracy},
        epochs=2,
        plugins=[Scale(2), StopAt(3)],
    )
    state.optimizers[0].param_groups[0]["lr"] = 0  # As a schedule leaves it.
    found = flatten(describe(state))
    expected = {
        "arguments.data": "TensorDataset of 20 samples",
        "arguments.batch_size": 5,
        "arguments.epochs": 2,
        "arguments.loss": "CrossEntropyLoss(label_smoothing=0.1)",
        "arguments.metrics": ["acc"],
        "arguments.val.clean": "list of 2 batches",
        "model.class": "Sequential",
        "model.parameters": 6 * 8 + 8 + 8 * 3 + 3,
        "model.trainable_parameters": 8 * 3 + 3,
        "optimizers.0.class": "SGD",
        "optimizers.0.groups.0.lr": 0.3,
        "plugins.Scale.factor": 2,
        "plugins.Scale.seen": 0,
        "plugins.StopAt.step": 3,
    }
    assert {key: found[key] for key in expected} == expected


def test_a_lazy_model_is_counted_once_it_has_its_size():
    counts = []

    @hookimpl
    def on_fit_start(state):
        counts.append(describe(state)["model"]["parameters"])

    state = fit(nn.LazyLinear(3), make_batches(4), plugins=[on_fit_start])
    assert [*counts, describe(state)["model"]["parameters"]] == [None, 21]


def test_there_is_nothing_to_describe_in_evaluate():
    @hookimpl
    def on_batch_end(state):
        describe(state)

    with pytest.raises(UsageError, match="no run to describe"):
        evaluate(make_model(), make_batches(4), plugins=[on_batch_end])


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (math.inf, "inf"),
        (np.float32(0.5), 0.5),
        (np.bool_(True), True),
        (np.arange(3), [0, 1, 2]),
        (torch.tensor(2), 2),
        (torch.zeros(100, 200), "Tensor of shape (100, 200)"),
        (nn.Parameter(torch.rand(2)), "Parameter of shape (2,)"),
        (nn.Linear(2, 3), "Linear(in_features=2, out_features=3)"),
        (torch.bfloat16, "bfloat16"),
        (Path("a/b"), str(Path("a/b"))),
        (Colour.RED, "RED"),
        ({3, 1, 2}, [1, 2, 3]),
        ({1: (2, None)}, {"1": [2, None]}),
        ({1: "number", "1": "text"}, {"1": "number", "1'": "text"}),
        ((argparse.Namespace(a=1),), [{"a": 1}]),
        (Scale([1, 0.5], Path("a")), "Scale(factor=[1, 0.5], seen='a')"),
        (functools.partial(round, ndigits=2), "round(ndigits=2)"),
        (nn.ReLU, "ReLU"),
        (object(), "object"),
        (range(5), "range(0, 5)"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_any_value_becomes_strict_json(value, expected):
    state = train(config={"value": value}, steps=0)
    assert json.loads(json.dumps(describe(state), allow_nan=False))["config"]["value"] == expected


def paths(ids):
    return [Path(f"{each}.bin") for each in ids]


@pytest.mark.parametrize(
    "kind",
    [list, np.array, torch.tensor, lambda ids: dict(enumerate(ids)), paths],
    ids=["list", "array", "tensor", "dict", "paths"],
)
def test_long_lists_are_short_and_still_told_apart(kind):
    first, second = (
        describe(train(config={"ids": kind([*range(999), last])}, steps=0))["config"]
        for last in (0, 1)
    )
    assert first != second
    assert len(first["ids"]) < 40


def test_credentials_reach_neither_the_description_nor_the_snapshot():
    config = {
        "hf_token": "s3cr3t",
        "db": {"password": 53337, "url": "postgres://me:s3cr3t@host/db?sslpassword=s3cr3t"},
        "credentials": {"user": "s3cr3t"},
        "apiKey": "s3cr3t",
        "opts": ["wandb.api_key=s3cr3t"],
        "store": functools.partial(dict, secret="s3cr3t"),
        "sas": "https://host/a?sv=1&sig=s3cr3t",
    }
    state = train(config=config)
    assert state.config["hf_token"] == "s3cr3t"
    stored = repr([describe(state), snapshot(state)["processes"][0]["objects"]])
    assert "s3cr3t" not in stored
    assert "53337" not in stored


@pytest.mark.parametrize(
    "config",
    [
        *({name: "s3cr3t"} for name in ("HFToken", "AWSSecretKey", "accesskey", "db_pass")),
        {"api_keys": ["s3cr3t"], "hf_token_2": "s3cr3t"},
        {"mirror": {"storage_options": {"key": "s3cr3t"}}},
        {"notify": "https://discord.com/api/webhooks/12/s3cr3t-a"},
        {"kaggle_key": "s3cr3t0a1b2c3d4e5f6a7b"},
        {"data": "s3://AKIA:s3cr3t/s3cr3t+a@bucket/a", "db": "mysql://me:a#s3cr3t@host/db"},
        {"argv": ["train.py", "--token", "s3cr3t"], "line": "train.py --api-key s3cr3t --lr 1"},
        {"options": '{"api_key": "s3cr3t"}', "error": "{'password': 'a s3cr3t'}"},
        {"headers": [("Authorization", "Bearer s3cr3ts3cr3ts3cr3t")], "a": "hf_" + "s3cr3t" * 6},
        OmegaConf.create({"login": "${oc.env:ACME_TOKEN}", "url": "https://host/${login}/a"}),
    ],
    ids=lambda config: next(iter(config)),
)
def test_credentials_in_other_forms(config, monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "a-long-s3cr3t-of-acme")
    assert "s3cr3t" not in repr(describe(train(config=config, steps=0)))


def test_settings_that_only_look_like_credentials_are_kept(monkeypatch):
    monkeypatch.setenv("PWD", folder := str(Path.cwd()))
    monkeypatch.setenv("DB_PASSWORD", "gpt2")
    settings = {"max_tokens": 5, "pad_token": "<pad>", "tokenizer": "gpt2", "key": "val/loss"}
    settings |= {"author": "me", "note": "lr=0.1 and me@example.com", "use_auth_token": True}
    settings |= {"placeholder_token": "sks", "reply_token": "<|assistant|>", "data": folder}
    settings |= {"monitor_key": "val/top5_accuracy_at_10", "url": "http://host:80/a@main"}
    settings |= {"argv": ["--max-tokens", "5", "--use-auth-token", "--tokenizer", "gpt2"]}
    assert hide_secrets(settings) == settings


def test_flatten_loses_no_value():
    assert sorted(flatten({"a.b": 1, "a": {"b": 2}, "c": [{"d": 3}]}).values()) == [1, 2, 3]


def test_arguments_are_found_through_base_classes_and_when_recorded():
    @records_arguments
    class Pause:
        def __init__(self, minutes=1, **rest):
            self.seconds = 60 * minutes

        @hookimpl
        def on_step_end(self):
            pass

    class LoudPause(Pause):
        def __init__(self, volume):
            super().__init__(3, tone="low")
            self.volume = volume

    class NamedScale(Scale):
        def __init__(self, name, **options):
            super().__init__(**options)
            self.name = name

    plugins = [Pause(), LoudPause(11), NamedScale("n", factor=2)]
    assert describe(train(plugins=plugins))["plugins"] == {
        "Pause": {"minutes": 1},
        "LoudPause": {"volume": 11, "minutes": 3, "tone": "low"},
        "NamedScale": {"name": "n", "factor": 2, "seen": 0},
    }


def test_a_resume_names_each_changed_config_value():
    saved = snapshot(train(config=SETTINGS))
    with pytest.warns(ResumeWarning) as caught:
        state = train(steps=4, resume=saved, config={"lr": 0.2, "net": SETTINGS["net"], "new": 1})
    assert [str(each.message) for each in caught] == [
        "The config differs from that of the saved run: config.lr was 0.1 and is now 0.2; "
        "config.name was '007' and is now not set; config.new was not set and is now 1."
    ]
    assert state.inexact == ()


def test_a_changed_argument_of_a_plugin_that_computes_makes_the_resume_inexact():
    saved = snapshot(train(plugins=[Scale(2)]))
    with pytest.warns(ResumeWarning, match=r"bit-identical .*: Scale.factor was 2 and is now 3\.$"):
        state = train(steps=3, resume=saved, plugins=[Scale(3)])
    assert state.inexact == ("Scale.factor was 2 and is now 3.",)
    assert train(steps=4, resume=snapshot(state), plugins=[Scale(3)]).inexact == ()


def test_a_harmless_argument_or_a_plugin_that_only_looks_leaves_the_resume_exact(capsys):
    class Patient(Scale):
        harmless_arguments = ("timeout",)

        def __init__(self, timeout):
            super().__init__(2)
            self.timeout = timeout

    class Looks:
        def __init__(self, keep):
            self.keep = keep

        @hookimpl
        def transform_model(self):
            pass

    saved = snapshot(train(plugins=[Patient(1), Looks(1)]))
    assert train(steps=4, resume=saved, plugins=[Patient(9), Looks(2)]).inexact == ()
    assert "Patient.timeout was 1 and is now 9; Looks.keep was 1" in capsys.readouterr().err


def test_other_changes_are_printed(capsys):
    saved = snapshot(train(plugins=[StopAt(1), Scale(2)]))
    train(steps=4, resume=saved, plugins=[StopAt(3)])
    assert capsys.readouterr().err == (
        "Changed since the saved run: StopAt.step was 1 and is now 3; Scale was removed.\n"
    )


@pytest.mark.parametrize("same_instance", [False, True])
def test_an_unchanged_resume_says_nothing(capsys, same_instance):
    def config():
        return {"nan": math.nan, "f": lambda: 0, "loss": nn.MSELoss(), "thing": object()}

    scale = Scale(1)
    saved = snapshot(train(config=config(), plugins=[scale]))
    plugins = [scale if same_instance else Scale(1)]
    state = train(steps=4, resume=saved, config=config(), plugins=plugins)
    assert (state.inexact, capsys.readouterr().err) == ((), "")
    assert_same_weights(state.model, hand_loop(make_model(), make_batches(4, 4, 4, 4)))


def test_the_description_has_the_learning_rate_that_a_resume_really_uses():
    def rate_after(**options):
        def faster(model):
            return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)

        state = train(steps=4, resume=snapshot(train()), optimizer=faster, **options)
        described = describe(state)["optimizers"][0]["groups"][0]["lr"]
        assert described == state.optimizers[0].param_groups[0]["lr"]
        return described, len(state.inexact)

    with pytest.warns(ResumeWarning, match="gives way"):
        assert rate_after() == (0.1, 0)
    assert rate_after(restore=Restore(without=["optimizer_settings"])) == (0.5, 1)


def test_the_held_out_indices_are_those_that_were_validated():
    x, y = make_tensors(20)
    seen = []

    @hookimpl
    def on_batch_end(state, batch):
        if not state.training:
            seen.append(batch[0])

    state = fit(make_model(), TensorDataset(x, y), val=0.25, batch_size=4, plugins=[on_batch_end])
    assert len(state.val_indices) == 5
    assert torch.equal(torch.cat(seen), x[list(state.val_indices)])
    assert train().val_indices is None


@pytest.mark.slow
def test_the_history_opens_with_torch_load_and_json_where_hookfit_is_not_imported():
    history = train(steps=None, epochs=2, val=make_batches(4)).history
    torch.save(history, "history.pt")
    code = "import json, torch; print(json.dumps(torch.load('history.pt')))"
    assert json.loads(run_python(code).stdout) == json.loads(json.dumps(history)) == list(history)
    assert type(copy.deepcopy(history)[0]) is type(history[0])


def test_ctrl_c_leaves_the_state_and_other_errors_stay_picklable():
    def failing(error):
        @hookimpl
        def on_epoch_start(state):
            if state.epoch == 3:
                raise error

        with pytest.raises(type(error)) as raised:
            train(steps=99, plugins=[on_epoch_start])
        return raised.value

    assert [each["epoch"] for each in failing(KeyboardInterrupt()).state.history] == [1, 2]
    assert pickle.loads(pickle.dumps(failing(OSError("full")))).args == ("full",)


@pytest.mark.slow
def test_ctrl_c_in_a_notebook_says_how_to_get_the_history():
    training = f"""
        import signal, sys
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from hookfit import fit, hookimpl
        from reference import make_batches, make_model

        @hookimpl
        def on_step_end(state):
            if state.step == 5:
                signal.raise_signal(signal.SIGINT)

        fit(make_model(), make_batches(4, 4), epochs=9, plugins=[on_step_end])
    """
    cells = [training.replace("\n        ", "\n"), "len(sys.last_value.state.history)"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in cells])
    nbclient.NotebookClient(notebook, timeout=240, allow_errors=True).execute()
    assert "sys.last_value.state.history" in "".join(notebook.cells[0].outputs[-1].traceback)
    assert notebook.cells[1].outputs[0].data["text/plain"] == "2"
