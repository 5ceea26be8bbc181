"""A LightningModule is refused with lines that make it train as it does in Lightning."""

import re

import pytest
import torch
import torch.nn.functional as F

from hookfit import UsageError, evaluate, fit
from reference import assert_same_weights, make_batches, make_model

pytestmark = pytest.mark.slow

DATA = make_batches(4, 4, 4)


def build(takes_index=True):
    import lightning

    class Margin(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_model()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return F.multi_margin_loss(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    class WithIndex(Margin):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch)

    return WithIndex() if takes_index else Margin()


def advised_arguments(call, model):
    with pytest.raises(UsageError, match="LightningModule") as caught:
        call(model, DATA)
    return eval(f"dict({''.join(re.findall('^    .*', str(caught.value), re.MULTILINE))})")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("takes_index", [True, False])
def test_the_advised_lines_give_lightnings_own_weights(takes_index):
    import lightning

    expected, model = build(takes_index), build(takes_index)
    quiet = {"barebones": True, "accelerator": "cpu"}
    lightning.Trainer(max_epochs=2, **quiet).fit(expected, as_loader(DATA))
    fit(model, DATA, epochs=2, **advised_arguments(fit, model))
    assert_same_weights(model, expected)


def as_loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def test_evaluate_and_a_compiled_module_are_refused_too():
    model = build()
    scores = evaluate(model, DATA[:1], **advised_arguments(evaluate, model))
    assert scores["loss"] == pytest.approx(model.training_step(DATA[0], 0).item())
    assert list(advised_arguments(fit, torch.compile(model))) == ["forward", "optimizer"]


def test_with_a_loss_it_trains_and_says_which_optimizer_it_got(capsys):
    assert fit(build(), DATA, loss=F.multi_margin_loss).step == 3
    assert "not configure_optimizers" in capsys.readouterr().err
