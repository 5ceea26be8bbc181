"""What only a real GPU can show: its memory, its streams, cuDNN, NCCL and its fused kernels."""

import pytest
import torch
import torch.nn.functional as F
from devices.steps import moved
from plugins.distributed.ranks import both, launch, quiet_fit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import fit, get_weights
from hookfit_distributed import parallel
from hookfit_speed import AMP, Autotune, FusedOptimizer, MicroBatch, Prefetch, Profile
from reference import adam, assert_same_weights, hand_loop, make_batches, make_model, run_python

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn, self.head = nn.LSTM(32, 64, batch_first=True, **options), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.rnn(x.flatten(1, 2))[0][:, -1])


def convolutional():
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, stride=2)
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Flatten(), nn.Linear(64 * 14 * 14, 10))


def attentive():
    layer = nn.TransformerEncoderLayer(32, 2, 2048, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(96 * 32, 10))


MODELS = pytest.mark.parametrize("build", [convolutional, Recurrent, attentive])


def seeded(build, **options):
    torch.manual_seed(0)
    return build(**options).cuda()


def images(batches=6, rows=128):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(batches * rows, 3, 32, 32, generator=generator)
    y = torch.randint(10, (len(x),), generator=generator)
    return list(zip(x.split(rows), y.split(rows), strict=True))


@MODELS
def test_the_hand_loops_weights(build):
    state = fit(seeded(build), images(), optimizer=adam, val=images(2), val_every_steps=2)
    assert_same_weights(state.model, hand_loop(seeded(build), moved(images(), "cuda"), adam))


@MODELS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_amp_gives_the_weights_of_autocast_and_grad_scaler(build, dtype):
    model = seeded(build)
    optimizer, scaler = sgd(model), torch.amp.GradScaler(enabled=dtype is torch.float16)
    for x, y in moved(images(), "cuda"):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    state = fit(seeded(build), images(), optimizer=sgd, plugins=[AMP(dtype)])
    assert_same_weights(state.model, model)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_fusing_gives_the_weights_of_torchs_fused_optimizer(kind):
    model = seeded(convolutional)
    fit(model, images(), optimizer=kind(model.parameters()), plugins=[FusedOptimizer()])
    by_hand = hand_loop(
        seeded(convolutional), moved(images(), "cuda"), lambda m: kind(m.parameters(), fused=True)
    )
    assert_same_weights(model, by_hand)


@pytest.mark.parametrize("workers", [0, 2])
def test_prefetch_has_no_race_while_the_device_lags_behind(workers):
    def run(*plugins):
        model = seeded(convolutional)
        model.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
        x, y = map(torch.cat, zip(*images(20), strict=True))
        loader = DataLoader(TensorDataset(x, y), 128, shuffle=True, num_workers=workers)
        return fit(model, loader, optimizer=sgd, check_finite=False, plugins=plugins).model

    assert_same_weights(run(Prefetch()), run())


@pytest.fixture
def one_gib():
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_micro_batch_survives_running_out_of_memory(one_gib):
    def wide():  # A batch's activations take 2 GiB a layer.
        return nn.Sequential(nn.Linear(6, 2**15), nn.Tanh(), nn.Linear(2**15, 3))

    batches = make_batches(2**14, 2**14)
    with pytest.raises(torch.OutOfMemoryError):
        hand_loop(seeded(wide), moved(batches, "cuda"), sgd)
    micro = MicroBatch()
    state = fit(seeded(wide), batches, optimizer=sgd, val=batches, plugins=[micro])
    assert micro.size < 2**14 and micro.inference_size < 2**14
    torch.cuda.set_per_process_memory_fraction(1.0)
    whole = hand_loop(seeded(wide), moved(batches, "cuda"), sgd)
    assert_same_weights(state.model, whole, atol=1e-6)


@MODELS
def test_profile_counts_flops(build, capsys):
    fit(seeded(build), images(12), plugins=[Profile()])
    printed = "".join(capsys.readouterr())
    assert "FLOP" in printed, printed


@pytest.mark.slow
def test_a_killed_run_resumes_exactly_in_a_new_process():
    script = """
        import os, sys, torch
        from devices.test_cuda import convolutional, images, seeded
        from hookfit import fit, hookimpl, plugin

        @hookimpl
        def on_step_end(state):
            if state.step == int(sys.argv[2]):
                os.kill(os.getpid(), 9)

        torch.backends.cudnn.deterministic = True
        plugins = [plugin("checkpoint", every_steps=2), plugin("amp", dtype="fp16"), "ema"]
        plugins += ["channels-last", "prefetch", "warmup-cosine", on_step_end]
        model = seeded(convolutional)
        fit(model, images(), val=images(1), epochs=2, run_dir=sys.argv[1], plugins=plugins)
        torch.save(model.state_dict(), sys.argv[1] + ".pt")
    """
    assert run_python(script, "broken", 9, check=False).returncode == -9
    run_python(script, "broken", 0)
    run_python(script, "unbroken", 0)
    torch.testing.assert_close(torch.load("broken.pt"), torch.load("unbroken.pt"), rtol=0, atol=0)


@MODELS
def test_autotune_equals_the_plugins_that_it_chose(build, capsys):
    def run(*plugins):
        options = {"optimizer": sgd, "val": images(1), "epochs": 2}
        return fit(seeded(build), images(rows=512), plugins=plugins, **options).model

    autotune = Autotune(seconds=20)
    tuned = run(autotune)
    printed = capsys.readouterr().out
    assert "The search took" in printed and "it fails" not in printed, printed
    assert_same_weights(tuned, run(*autotune.plugins()))


def in_a_group_of_one(kind):
    parallel.is_one_of_several = lambda: True
    batches = make_batches(4, 3, 4)
    state = quiet_fit(make_model(), batches, kind, optimizer=sgd, device="cuda", val=batches)
    by_hand = hand_loop(make_model().cuda(), moved(batches, "cuda"), sgd).state_dict()
    torch.testing.assert_close(get_weights(state.model), by_hand, check_device=False)


@pytest.mark.slow
@both
def test_nccl_on_one_device(kind):
    launch(1, in_a_group_of_one, kind=kind)
