"""What each everyday feature costs, as hookfit's time over a hand-written loop that does the same.

    python benchmarks/overheads.py [--quick] [--only NAME ...]

The models are small, so that the overheads show. Both sides start from the same weights and seed,
run on one thread, and must end with the same weights. A figure is the median of the paired rounds,
with its quartiles. hookfit's time includes setting the run up.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import paired
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookfit import accuracy, evaluate, fit, predict
from hookfit_recipes import EMA, Clip


def mlp(depth: int = 1) -> nn.Module:
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 64), nn.Linear(64, 10)
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embed(tokens)).mean(1))


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, data, optimizer=sgd, before_update=None, after_update=None) -> None:
    """The usual loop. Like hookfit, it keeps the mean loss."""
    optimizer, total = optimizer(model), 0.0
    for x, y in data:
        optimizer.zero_grad()
        loss = F.cross_entropy(logits := model(x), y)
        loss.backward()
        if before_update:
            before_update(logits, y)
        optimizer.step()
        if after_update:
            after_update()
        total += loss.item() * len(y)


fit_with_sgd = partial(fit, optimizer=sgd)


@dataclass
class Case:
    model: nn.Module
    by_hand: Callable[[nn.Module], object]
    data: Any
    options: dict[str, Any] = field(default_factory=dict)
    call: Callable[..., object] = fit_with_sgd


def cases(steps: int) -> dict[str, Case]:
    x, y = torch.randn(steps * 32, 64), torch.randint(10, (steps * 32,))
    batches = list(zip(x.split(32), y.split(32), strict=True))
    tokens = [(torch.randint(1000, (16, 32)), y[:16]) for _ in range(steps // 50 + 1)]

    def with_loader(model):
        train(model, DataLoader(TensorDataset(x, y), 32, shuffle=True))

    def with_accuracy(model):
        right = []
        train(model, batches, sgd, lambda out, y: right.append((out.argmax(1) == y).sum().item()))

    def accumulating(model):
        optimizer, total = sgd(model), 0.0
        for start in range(0, len(batches), 4):
            optimizer.zero_grad()
            for x, y in (window := batches[start : start + 4]):
                loss = F.cross_entropy(model(x), y)
                (loss * (1 / len(window))).backward()
                total += loss.item() * len(y)
            optimizer.step()

    def forward(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    @torch.no_grad()
    def predicting(model):
        model.eval()
        return torch.cat([model(x) for x, _ in batches * 4])

    def with_validation(model):
        train(model, batches[:1])
        scoring(model)

    def scoring(model):
        model.eval()
        loss = right = 0
        with torch.no_grad():
            for x, y in batches * 4:
                logits = model(x)
                loss += F.cross_entropy(logits, y).item() * len(y)
                right += (logits.argmax(1) == y).sum().item()

    def with_ema(model):
        weights = [each.detach() for each in model.parameters()]
        averages = [each.clone() for each in weights]
        train(model, batches, after_update=lambda: torch._foreach_lerp_(averages, weights, 0.001))

    def clipping(limit: float) -> Case:
        def by_hand(model):
            weights = list(model.parameters())
            train(model, batches, sgd, lambda *_: nn.utils.clip_grad_norm_(weights, limit))

        return Case(mlp(6), by_hand, batches, {"plugins": [Clip(limit)]})

    def adam(model):
        return torch.optim.Adam(model.parameters())

    metrics = {"metrics": {"acc": accuracy}}
    return {
        "plain": Case(mlp(), lambda model: train(model, batches), batches),
        "batch_size": Case(mlp(), with_loader, (x, y), {"batch_size": 32}),
        "fast_batches": Case(
            mlp(), with_loader, (x, y), {"batch_size": 32, "plugins": ["fast-batches"]}
        ),
        "metrics": Case(mlp(), with_accuracy, batches, metrics),
        "validation": Case(mlp(), with_validation, batches[:1], {"val": batches * 4, **metrics}),
        "evaluate": Case(mlp(), scoring, batches * 4, metrics, evaluate),
        "predict": Case(mlp(), predicting, batches * 4, {}, predict),
        "accumulate": Case(mlp(), accumulating, batches, {"accumulate": 4}),
        "own_forward": Case(mlp(), accumulating, batches, {"accumulate": 4, "forward": forward}),
        "ema": Case(mlp(6), with_ema, batches, {"plugins": [EMA(0.999)]}),
        "clip_never": clipping(100.0),  # The gradients stay below the limit.
        "clip_always": clipping(0.01),
        "transformer": Case(
            Encoder(), lambda model: train(model, tokens, adam), tokens, {"optimizer": adam}
        ),
    }


def compare(case: Case, rounds: int) -> tuple[float, paired.Ratio]:
    trained = {}

    def timed(side: str, work: Callable[[nn.Module], object]) -> float:
        trained[side] = model = copy.deepcopy(case.model)
        torch.manual_seed(0)
        began = perf_counter()
        work(model)
        return perf_counter() - began

    def with_hookfit(model: nn.Module) -> None:
        case.call(model, case.data, progress=False, **case.options)

    others = {"hookfit": lambda: timed("hookfit", with_hookfit)}
    seconds, ratios = paired.compare(lambda: timed("hand", case.by_hand), others, rounds)
    ours, theirs = (trained[side].state_dict() for side in ("hookfit", "hand"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return seconds, ratios["hookfit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    parser.add_argument("--only", nargs="+", choices=list(cases(1)), help="these rows alone")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    steps, rounds = (3, 1) if arguments.quick else (1000, 9)
    for name, case in cases(steps).items():
        if name in (arguments.only or [name]):
            seconds, ratio = compare(case, rounds)
            print(f"{name:12} by hand {seconds * 1000:5.0f} ms   hookfit {ratio}, same weights")


if __name__ == "__main__":
    main()
