"""A small language model, and the hand-written loop that `LazyLogits` is held to."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hookfit import Output, fit
from hookfit_speed.lazy_logits import LazyLogits
from reference import sgd

ROWS, LENGTH, WORDS, WIDTH = 4, 9, 50, 8


class Words(nn.Module):
    def __init__(self, tied=False, bias=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def hidden(self, ids):
        return self.body(self.embedding(ids))

    def forward(self, ids):
        return self.head(self.hidden(ids))


def make_text(batches=3, scored=0.5, seed=1):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(WORDS, (2, batches, ROWS, LENGTH), generator=generator)
    labels[torch.rand(labels.shape, generator=generator) >= scored] = -100
    return list(zip(ids, labels, strict=True))


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def forward(model, batch):
    logits = model(batch[0])
    return Output(token_loss(logits, batch[1]), logits, batch[1], class_dim=-1)


def lazy(**options):
    """The plugin, set so that tiny logits are lazy and come in several chunks."""
    return LazyLogits(**{"min_size": 0, "chunk_rows": 5} | options)


def by_hand(model, data, forward=forward, optimizer=sgd):
    optimizer = optimizer(model)
    for batch in data:
        optimizer.zero_grad()
        result = forward(model, batch)
        getattr(result, "loss", result).backward()
        optimizer.step()
    return model


def train(model, data, *plugins, **options):
    options = {"optimizer": sgd, "progress": False} | options
    if "loss" not in options:
        options.setdefault("forward", forward)
    return fit(model, data, plugins=plugins, **options)


class MostRows(TorchDispatchMode):
    """Notes the most rows of logits that any real tensor has had."""

    def __init__(self, classes=WORDS):
        super().__init__()
        self.classes, self.rows = classes, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_real = type(tensor) is torch.Tensor and not tensor.is_meta
            if is_real and tensor.shape[-1:] == (self.classes,):
                self.rows = max(self.rows, tensor.numel() // self.classes)
        return result
