import copy
import os
from pathlib import Path

import pytest
import torch
import transformers as hf
from plugins.transformers.models import ARCHITECTURES, batches, build, loss_of
from plugins.transformers.runs import FOLDER, assert_equal, best_loss, train, val_batch
from torch import nn

from hookfit import HookfitWarning, ResumeWarning, UsageError, fit, get_weights, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_recipes import EMA, EarlyStop
from hookfit_transformers import SavePretrained
from reference import StopAt


def shipped(name="llama"):
    kind = getattr(hf, ARCHITECTURES[name][0])
    model, report = kind.from_pretrained(FOLDER, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_folder_scores_the_best_validation_loss(name):
    plain = train(build(name), name=name).model
    state = train(
        build(name), SavePretrained(), Checkpoint(monitor="val/score", mode="max"), name=name
    )
    assert loss_of(shipped(name), val_batch(name)) == best_loss(state)
    assert_equal(state.model.state_dict(), plain.state_dict())
    assert state.model.config.to_dict() == plain.config.to_dict()


@pytest.mark.parametrize(
    "plugins",
    [
        lambda: [EMA(0.5), Checkpoint(monitor="val/score", mode="max", background=True)],
        lambda: [
            Checkpoint(monitor="val/score", mode="max"),
            EarlyStop(patience=9, restore_best=True),
        ],
        lambda: [EarlyStop("val/score", mode="max", restore_best=True), EMA(0.5)],
    ],
    ids=["averages", "Checkpoint before EarlyStop", "EarlyStop"],
)
def test_the_best_weights_are_those_that_were_validated(plugins):
    state = train(build(), *plugins(), SavePretrained())
    assert loss_of(shipped(), val_batch()) == best_loss(state)


def test_without_a_monitor_it_takes_the_last_weights():
    state = train(build(), plugin := SavePretrained(), "checkpoint")
    assert_equal(shipped().state_dict(), state.model.state_dict())
    assert plugin.path == FOLDER.absolute()


def test_averages_need_no_validation_and_keep_the_models_dtype_and_ties():
    model = build("gpt2").bfloat16()
    train(model, ema := EMA(0.5), "save-pretrained", name="gpt2", val=None)
    loaded = shipped("gpt2")
    assert_equal(loaded.state_dict(), {name: each.bfloat16() for name, each in ema.weights.items()})
    assert not torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert b"lm_head" not in (FOLDER / "model.safetensors").read_bytes()


def test_a_resumed_run_replaces_its_folder_and_knows_the_best_of_before():
    def run(*plugins):
        return train(
            build(), Checkpoint(monitor="val/score", mode="max"), SavePretrained(), *plugins
        )

    run(StopAt(3))
    first = shipped().lm_head.weight.clone()
    run(StopAt(5))
    state = run()
    assert not torch.equal(first, shipped().lm_head.weight)
    assert loss_of(shipped(), val_batch()) == best_loss(state)
    assert [name for name in os.listdir("run") if "pretrained" in name] == ["pretrained"]


def test_a_finished_run_writes_its_folder_when_it_is_started_again():
    state = train(build(), Checkpoint(monitor="val/score", mode="max"))
    with pytest.warns(ResumeWarning, match="trains no further"):
        train(build(seed=1), Checkpoint(monitor="val/score", mode="max"), SavePretrained())
    assert loss_of(shipped(), val_batch()) == best_loss(state)


def test_best_weights_that_no_longer_fit_are_not_mixed_in():
    @hookimpl
    def on_epoch_start(state):
        if state.epoch == 3:
            state.model.register_buffer("added", torch.ones(1))

    with pytest.warns(HookfitWarning, match="not used.*'added' is missing"):
        state = train(
            build(), Checkpoint(monitor="val/score", mode="max"), SavePretrained(), on_epoch_start
        )
    loaded = hf.AutoModelForCausalLM.from_pretrained(FOLDER)
    assert_equal(loaded.lm_head.weight, state.model.lm_head.weight)


def test_wrappers_leave_no_trace_in_the_folder():
    model = build()
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        train(torch.compile(model, backend="eager"), SavePretrained())
    assert_equal(shipped().state_dict(), get_weights(model))
    assert shipped().config.architectures == ["LlamaForCausalLM"]


class Tokenizer:
    def __init__(self, fails=False):
        self.fails = fails

    def save_pretrained(self, folder):
        if self.fails:
            raise OSError("No space left on device")
        (folder / "tokenizer.json").write_text("{}")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_write_that_fails_leaves_the_earlier_folder_whole():
    train(build(), "checkpoint", SavePretrained(Tokenizer()), StopAt(2))
    before = contents(FOLDER)
    assert "tokenizer.json" in before
    with pytest.raises(OSError, match="No space"):
        train(build(), "checkpoint", SavePretrained(Tokenizer(fails=True)))
    assert contents(FOLDER) == before
    assert not list(Path("run").glob(".pretrained*"))


def test_what_a_kill_left_behind_is_cleared():
    for name in (".pretrained.new", ".pretrained.old"):
        build(seed=1).save_pretrained(Path("run", name), max_shard_size=1000)
    state = train(build(), SavePretrained())
    assert os.listdir("run") == ["pretrained"]
    assert not list(FOLDER.glob("model-*"))
    assert_equal(shipped().state_dict(), state.model.state_dict())


@pytest.mark.parametrize("owner", ["the user", "another run", "this run and the user"])
def test_a_folder_that_is_not_wholly_this_runs_is_set_aside(owner, capsys):
    resumes = ["checkpoint"] if owner == "this run and the user" else []
    if owner == "the user":
        build(seed=1).save_pretrained(FOLDER)
    else:
        train(build(), SavePretrained(), *resumes, StopAt(2))
    if resumes:
        (FOLDER / "README.md").write_text("A model card.")
    before = contents(FOLDER)
    state = train(build(), SavePretrained(), *resumes)
    assert contents("run/pretrained.1") == before
    assert "to pretrained.1" in capsys.readouterr().err
    assert_equal(shipped().state_dict(), state.model.state_dict())


def test_a_run_that_fails_writes_nothing():
    @hookimpl
    def on_epoch_end():
        raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        train(build(), plugin := SavePretrained(), on_epoch_end)
    assert plugin.path is None and not FOLDER.exists()


def test_weights_that_are_nan_are_not_written():
    class Spoil:
        @hookimpl
        def get_final_weights(self, state):
            return {"lm_head.weight": state.model.lm_head.weight * torch.nan}

    with pytest.warns(HookfitWarning, match="'lm_head.weight' holds NaN"):
        train(build(), SavePretrained(), Spoil())
    assert not FOLDER.exists()


def test_mistakes_are_refused_before_the_first_step():
    for tokenizer in ("gpt2", hf.GPT2Tokenizer):
        with pytest.raises(UsageError, match=r"AutoTokenizer\.from_pretrained"):
            SavePretrained(tokenizer)
    with pytest.raises(UsageError, match="merge="):
        SavePretrained(merge="no")
    with pytest.raises(UsageError, match="this Linear has none"):
        fit(nn.Linear(1, 2), [(torch.ones(1, 1), torch.tensor([1]))], plugins=["save-pretrained"])
    before = copy.deepcopy(model := build())
    with pytest.raises(UsageError, match="listed twice"):
        fit(model, batches(), plugins=[SavePretrained(), SavePretrained(merge=True)])
    assert_equal(model.state_dict(), before.state_dict())
