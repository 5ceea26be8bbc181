"""Padded batches, a small text model to spoil in many ways, and the hand loop for both."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from hookfit import Output, fit

WORDS, WIDTH = 32, 16  # The models are as wide as the batches, so that a mix-up shows.
LENGTHS = [[16, 3, 9, 4, 15, 5], [6, 16, 2, 11, 3, 3], [7, 7, 12, 2, 5, 9]]


def padded(lengths, side="right", width=WIDTH, seed=0):
    """Tokens, with 0 for padding, and their mask."""
    generator = torch.Generator().manual_seed(seed + sum(lengths))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    return torch.randint(3, WORDS, mask.shape, generator=generator) * mask, mask.long()


def tagged(lengths, side="right", **options):
    ids, mask = padded(lengths, side, **options)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def batches(make=tagged, **options):
    return [make(lengths, **options) for lengths in LENGTHS]


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.layer = nn.TransformerEncoderLayer(
            WIDTH, 2, 24, dropout, activation=F.silu, batch_first=True
        )

    def embed(self, ids):
        return self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))

    def forward(self, ids, mask):
        return self.layer(self.embed(ids), src_key_padding_mask=mask == 0)


class Tagger(nn.Module):
    def __init__(self, encoder=Encoder, **options):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = encoder(**options), nn.Linear(WIDTH, WORDS)

    def forward(self, ids, mask):
        return self.head(self.encoder(ids, mask))


def tag(model, batch):
    logits, labels = model(batch["input_ids"], batch["attention_mask"]), batch["labels"]
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return Output(loss, logits, labels, class_dim=-1)


def own_loss(model, batch):
    return model(**batch).loss


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


def by_hand(model, data, forward):
    """A trained copy."""
    model = copy.deepcopy(model).train()
    optimizer = sgd(model)
    for batch in data:
        optimizer.zero_grad()
        result = forward(model, batch)
        getattr(result, "loss", result).backward()
        optimizer.step()
    return model


def assert_close_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


class Tokens:
    """Counts the tokens that a model's embeddings look up in real passes."""

    def __init__(self, model):
        self._counts = counts = []
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.num_embeddings == WORDS:
                module.register_forward_hook(lambda _, args, out: counts.append(args[0].numel()))

    def __int__(self):
        return sum(self._counts)


def train_beside_hand(model, data, forward, plugins, **options):
    """Check the weights, and return the share of the hand loop's tokens that `fit` has computed."""
    tokens = Tokens(model)
    expected = by_hand(model, data, forward or own_loss)
    whole = int(tokens)
    given = {"optimizer": sgd(model), "forward": forward, "progress": False} | options
    fit(model, data, epochs=1, plugins=plugins, **given)
    assert_close_weights(model, expected)
    return (int(tokens) - whole) / whole
