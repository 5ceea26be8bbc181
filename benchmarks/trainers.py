"""One epoch by hand, with hookfit and with its peers.

Each peer has logging, progress bars, checkpoints, clipping and schedules turned off, so that all
do the same arithmetic.
"""

import contextlib
import io
import logging
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

import hookfit

Trainer = Callable[[nn.Module, Iterable[Any], Optimizer, torch.device], None]


def by_hand(model, data, optimizer, device):
    moving = device.type != "cpu"
    for x, y in data:
        if moving:
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def by_hand_scheduled(model, data, optimizer, device):
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(data))
    moving = device.type != "cpu"
    for x, y in data:
        if moving:
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()


def with_hookfit(*plugins: str, own_optimizer: bool = True, **options: Any) -> Trainer:
    def train(model, data, optimizer, device):
        optimizer = optimizer if own_optimizer else None
        hookfit.fit(model, data, optimizer=optimizer, plugins=plugins, progress=False, **options)

    return train


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def with_everyday_plugins(model, data, optimizer, device):
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR
    plugins = [
        "csv",
        hookfit.plugin("schedule", factory=cosine, T_max=len(data)),
        hookfit.plugin("early-stop", monitor="train/loss", patience=3),
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(Terminal()):
        hookfit.fit(model, data, optimizer=optimizer, plugins=plugins, run_dir=folder)


def with_ignite(model, data, optimizer, device):
    from ignite.engine import create_supervised_trainer

    create_supervised_trainer(model, optimizer, F.cross_entropy, device, True).run(data)


def with_poutyne(model, data, optimizer, device):
    from poutyne import Model

    Model(model, optimizer, F.cross_entropy, device=device).fit_generator(
        data, epochs=1, verbose=False
    )


def with_accelerate(model, data, optimizer, device):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device.type == "cpu")
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    for x, y in data:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(x.to(device)), y.to(device)))
        optimizer.step()


def with_lightning(model, data, optimizer, device):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    class Batches:  # Lightning reads a list as a list of loaders.
        def __iter__(self):
            return iter(data)

        def __len__(self):
            return len(data)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    trainer = lightning.Trainer(accelerator=device.type, devices=1, max_epochs=1, barebones=True)
    trainer.fit(Module(), Batches())


def with_transformers(model, data, optimizer, device):
    import transformers

    class Given(transformers.Trainer):
        def get_train_dataloader(self):
            return data

        def compute_loss(self, model, inputs, **_):
            return F.cross_entropy(model(inputs[0]), inputs[1])

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            use_cpu=device.type == "cpu",
            max_grad_norm=0,
            lr_scheduler_type="constant",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Given(model, arguments, optimizers=(optimizer, None))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


# The distributions that each needs, and how to train with it.
PEERS: dict[str, tuple[list[str], Trainer]] = {
    "Ignite": (["pytorch-ignite"], with_ignite),
    "Poutyne": (["poutyne"], with_poutyne),
    "Accelerate": (["accelerate"], with_accelerate),
    "Lightning": (["lightning"], with_lightning),
    "Transformers": (["transformers", "accelerate"], with_transformers),
}
