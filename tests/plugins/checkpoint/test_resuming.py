import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hookfit import ResumeError, ResumeWarning, UsageError, hookimpl
from hookfit_checkpoint import Checkpoint
from loaders import EXACT, WITH_WORKERS
from reference import (
    Records,
    StopAt,
    adam,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_loader,
    make_model,
    run_python,
    timeless,
)


class Scheduled:
    def __init__(self, make=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)):
        self.make = make

    @hookimpl
    def on_fit_setup(self, state):
        self.scheduler = self.make(state.optimizers[0])
        self.state_dict = self.scheduler.state_dict
        self.load_state_dict = self.scheduler.load_state_dict

    @hookimpl
    def on_step_end(self, state):
        plateau = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        self.scheduler.step(*[state.step] * plateau)


@pytest.mark.parametrize("stop", range(1, 10))
def test_a_stop_at_each_step(train, stop, capsys):
    unbroken, records = train(Scheduled(), run_dir="unbroken"), Records()
    train(Scheduled(), StopAt(stop), records)
    resumed = train(scheduled := Scheduled(), records, seed=1)
    assert_same_weights(resumed.model, unbroken.model)
    assert timeless(resumed.history) == timeless(records) == timeless(unbroken.history)
    assert scheduled.scheduler.last_epoch == 9
    assert f"Resumed at step {stop} " in capsys.readouterr().err


class Crash(Exception):
    pass


@pytest.mark.slow
@settings(max_examples=12)
@given(
    stops=st.dictionaries(st.integers(1, 5), st.sampled_from(["stop", "crash"]), min_size=1),
    accumulate=st.integers(1, 3),
    every_steps=st.sampled_from([None, 1, 2]),
    val_every_steps=st.sampled_from([None, 2]),
    background=st.booleans(),
)
def test_any_series_of_stops_and_crashes(
    train, stops, accumulate, every_steps, val_every_steps, background
):
    def run(*plugins, seed):
        checkpoint = Checkpoint(every_steps=every_steps, monitor="val/loss", background=background)
        return train(
            *(checkpoint, Scheduled(), *plugins),
            seed=seed if any(Path(folder).glob("checkpoints/*")) else 0,
            data=make_loader(18, shuffle=True),
            accumulate=accumulate,
            val_every_steps=val_every_steps,
            run_dir=folder,
        )

    @hookimpl
    def on_step_end(state):
        if state.step == step:
            raise Crash

    folder = first = tempfile.mkdtemp(dir=".")
    unbroken = run(seed=0)
    folder = tempfile.mkdtemp(dir=".")
    for step, how in sorted(stops.items()):
        if how == "stop":
            run(StopAt(step), seed=step)
        else:
            with pytest.raises(Crash):
                run(on_step_end, seed=step)
    resumed = run(seed=9)
    assert_same_weights(resumed.model, unbroken.model)
    assert timeless(resumed.history) == timeless(unbroken.history)
    best = (load_file(f"{each}/best.safetensors") for each in (folder, first))
    torch.testing.assert_close(*best, rtol=0, atol=0)


RESUME_ALL = """
import warnings
import hookfit
from loaders import EXACT, WITH_WORKERS
from reference import make_model, sgd
warnings.simplefilter("error", hookfit.HookfitWarning)
for name, make_data in (EXACT | WITH_WORKERS).items():
    model = make_model(1, dropout=0.3)
    hookfit.fit(model, make_data(), optimizer=sgd, epochs=3, run_dir=name, plugins=["checkpoint"])
"""


@pytest.mark.slow
def test_every_loader_resumes_in_a_new_process(train):
    for name, make_data in (EXACT | WITH_WORKERS).items():
        train(StopAt(9), model=make_model(dropout=0.3), data=make_data(), val=None, run_dir=name)
    resumed = run_python(RESUME_ALL)
    assert resumed.stderr.count("Resumed at step 9 ") == len(EXACT | WITH_WORKERS)
    for name, make_data in (EXACT | WITH_WORKERS).items():
        model = make_model(dropout=0.3)
        wanted = hand_loop(model, make_data(), epochs=3).state_dict()
        found = load_file(f"{name}/checkpoints/step-00000018/model.safetensors")
        assert all(torch.equal(found[key], wanted[key]) for key in wanted), name


def test_a_stream_stopped_at_step_6_of_10(train):
    class Four(IterableDataset):
        def __iter__(self):
            return iter(make_batches(4, 4, 4, 4))

    options = {"data": DataLoader(Four(), None), "epochs": None, "steps": 10, "log_every_steps": 1}
    train(StopAt(6), **options)
    resumed = train(records := Records(), seed=1, **options)
    assert [each["step"] for each in records if each["kind"] == "step"] == [7, 8, 9, 10]
    assert_same_weights(resumed.model, train(run_dir="unbroken", **options).model)


OPTIMIZERS = [
    each
    for each in vars(torch.optim).values()
    if isinstance(each, type) and each not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]
SCHEDULERS = {
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "WarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "Plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=2),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [3]
    ),
}


def assert_resumes(train, make_plugins=list, make_model=lambda seed: None, **options):
    def run(*plugins, seed=0, **more):
        model = make_model(seed)
        return train(*make_plugins(), *plugins, model=model, seed=seed, **options, **more)

    run(StopAt(4), epochs=2)
    assert_same_weights(run(seed=1, epochs=2).model, run(run_dir="unbroken", epochs=2).model)


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_torch_optimizer(train, kind):
    options = {"max_iter": 2} if kind is torch.optim.LBFGS else {}

    def optimizer(model):
        return kind([p for p in model.parameters() if p.dim() == 2], lr=0.01, **options)

    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))

    assert_resumes(train, make_model=model, optimizer=optimizer, val=None)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_torch_schedulers(train, name):
    assert_resumes(train, lambda: [Scheduled(SCHEDULERS[name])], val=None)


def test_sparse_momentum(train):
    def model(seed):
        torch.manual_seed(seed)
        return nn.Embedding(3, 3, sparse=True)

    data = [(y.flip(0), y) for _, y in make_batches(4, 4, 4)]
    assert_resumes(train, make_model=model, data=data, val=None)


def test_channels_last_with_a_fused_optimizer(train):
    def model(seed):
        torch.manual_seed(seed)
        layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, (3, 1)), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    assert_resumes(train, make_model=model, optimizer=None)


def test_a_lazy_model(train):
    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(3))

    assert_resumes(train, make_model=model)


def test_larger_totals_go_on_and_the_same_ones_warn(train, saved_steps):
    train(epochs=2)
    with pytest.warns(ResumeWarning, match="Pass larger epochs="):
        assert train(checkpoint := Checkpoint(), seed=1, epochs=2).step == 6
    assert (saved_steps(), checkpoint.last.name) == ([3, 6], "step-00000006")
    assert_same_weights(train(seed=1).model, train(run_dir="unbroken").model)


def test_step_10_comes_after_step_9(train):
    train(Checkpoint(every_steps=1), epochs=None, steps=10)
    train(records := Records(), epochs=None, steps=11, log_every_steps=1)
    assert {each["step"] for each in records} == {11}


def test_what_changed_is_named(train):
    train(Scheduled(), StopAt(4))
    wider = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Tanh(), nn.Linear(9, 3))
    with pytest.raises(ResumeError, match=r"'0.weight' has shape \(8, 6\), but \(9, 6\)"):
        train(model=wider)
    with pytest.warns(ResumeWarning) as caught:
        train(data=make_loader(12, 3, shuffle=True))
    for part in ("state for 'Scheduled'", "batch size was 4 and is now 3", "batch 1 of this epoch"):
        assert any(part in str(each.message) for each in caught)


@pytest.mark.parametrize("path", ["", "checkpoints", "checkpoints/step-00000006"])
def test_resuming_a_path_in_another_folder(train, saved_steps, path):
    train(epochs=2, run_dir="first")
    resumed = train(Checkpoint(resume=Path("first", path)), seed=1)
    assert_same_weights(resumed.model, train(run_dir="unbroken").model)
    assert (saved_steps("first"), saved_steps()) == ([3, 6], [9])


def test_paths_that_cannot_be_resumed(train):
    Path("weights.safetensors").touch()
    for path, message in {"lats": "does not exist", ".": "no checkpoint"}.items():
        with pytest.raises(ResumeError, match=message):
            train(Checkpoint(resume=path))
    with pytest.raises(ResumeError, match="load_weights"):
        train(Checkpoint(resume="weights.safetensors"))


def test_resume_false_refuses_a_used_folder(train, saved_steps):
    train(Checkpoint(resume=False))
    with pytest.raises(UsageError, match="has checkpoints up to step-00000009"):
        train(Checkpoint(resume=False))
    assert saved_steps() == [6, 9]


def test_the_committed_checkpoint_of_format_1(train):
    # It is this run, stopped at step 4. Its data has the same bits on every machine.
    samples = TensorDataset((torch.arange(72).view(12, 6) % 7 - 3) / 4, torch.arange(12) % 3)
    options = {"data": DataLoader(samples, 4, shuffle=True), "optimizer": adam}
    shutil.copytree(Path(__file__).with_name("format-1"), "run/checkpoints")
    resumed = train(Scheduled(), seed=1, **options)
    unbroken = train(Scheduled(), run_dir="unbroken", **options)
    assert resumed.resumed
    assert_same_weights(resumed.model, unbroken.model, atol=1e-5)  # Another CPU wrote it.


@pytest.mark.parametrize("starts_on_cpu", [False, True])
def test_a_run_moves_between_devices(device, train, starts_on_cpu):
    devices = ("cpu", device) if starts_on_cpu else (device, "cpu")
    train(StopAt(4), model=make_model(), optimizer=adam, device=devices[0])
    with pytest.warns(ResumeWarning, match="the device was"):
        resumed = train(model=make_model(1), optimizer=adam, device=devices[1])
    unbroken = train(model=make_model(), optimizer=adam, run_dir="unbroken")
    assert_same_weights(resumed.model.cpu(), unbroken.model, atol=1e-4)
