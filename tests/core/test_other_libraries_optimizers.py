"""Other libraries' optimizers give their own loop's weights, and resume exactly from files."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hookfit import fit
from hookfit_checkpoint import Checkpoint
from reference import StopAt, assert_same_weights, make_batches

DATA = make_batches(8, 8, 8, 8)

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:(pytorch_optimizer|torchao|bitsandbytes)"
)


def of(path, *arguments, **options):
    module, _, name = path.rpartition(".")

    def build(model):
        kind = getattr(pytest.importorskip(module), name)
        return kind(list(model.parameters()), *arguments, **options)

    return build


def lookahead(model):
    library = pytest.importorskip("pytorch_optimizer")
    return library.Lookahead(torch.optim.Adam(model.parameters(), 0.01), k=3)


def muon(model):
    weights = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    return torch.optim.Muon(weights, lr=0.01)


OPTIMIZERS = {
    "SAM": of("pytorch_optimizer.SAM", torch.optim.SGD, lr=0.1, momentum=0.9),
    "Lookahead": lookahead,
    "Lion": of("pytorch_optimizer.Lion", lr=0.01),
    "Prodigy": of("pytorch_optimizer.Prodigy"),
    "SOAP": of("pytorch_optimizer.SOAP", lr=0.01),
    "Ranger": of("pytorch_optimizer.Ranger", lr=0.01),
    "AdaFactor": of("pytorch_optimizer.AdaFactor"),
    "schedule-free": of("schedulefree.AdamWScheduleFree", lr=0.01),
    "schedule-free with a closure": of("schedulefree.SGDScheduleFreeClosure", lr=0.1),
    "8-bit of bitsandbytes": of("bitsandbytes.optim.Adam8bit", lr=0.01),
    "8-bit of torchao": of("torchao.optim.Adam8bit", lr=0.01),
    "4-bit of torchao": of("torchao.optim.Adam4bit", lr=0.01),
    "Muon": muon,
}


def make_model():
    torch.manual_seed(0)  # A low-bit optimizer compresses only the state of large parameters.
    return nn.Sequential(
        nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)
    )


def by_hand(name):
    optimizer = OPTIMIZERS[name](model := make_model())
    getattr(optimizer, "train", dict)()
    for x, y in DATA * 2:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        closure()
        optimizer.step(closure) if name == "SAM" or "closure" in name else optimizer.step()
    getattr(optimizer, "eval", dict)()
    return model


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_are_those_of_its_own_loop_after_a_resume_too(name, background):
    def train(*stops):
        plugins = [Checkpoint(background=background), *stops]
        options = {"optimizer": OPTIMIZERS[name], "epochs": 2, "progress": False}
        return fit(make_model(), DATA, plugins=plugins, run_dir="run", **options)

    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step.
        train(StopAt(5))
        resumed = train()
        assert resumed.resumed and not resumed.inexact
        assert_same_weights(resumed.model, by_hand(name))
