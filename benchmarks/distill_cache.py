"""How much faster an epoch is once Distill has cached the teacher's answers.

The student is a small convolutional network, and the teacher the same one made deeper until its
forward pass takes ten times as long. Cached and uncached epochs alternate, on shuffled data, and
their medians are compared. The epoch that fills the cache is reported apart.

    python benchmarks/distill_cache.py [--quick]
"""

import argparse
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
from torch import nn

from hookfit import finish, init, train_epoch
from hookfit_distill import Distill

BATCH = 64


def network(depth: int) -> nn.Module:
    layers = [nn.Conv2d(3, 32, 3, stride=2, padding=1), nn.ReLU()]
    for _ in range(depth):
        layers += [nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 16 * 16, 10))


def seconds(function: Callable[..., object], *arguments: object) -> float:
    began = perf_counter()
    function(*arguments)
    return perf_counter() - began


@torch.no_grad()
def cost_ratio(teacher: nn.Module, student: nn.Module, x: torch.Tensor, rounds: int) -> float:
    return median(seconds(teacher, x) / seconds(student, x) for _ in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true")
    batches, rounds = (2, 1) if parser.parse_args().quick else (16, 7)
    torch.manual_seed(0)
    data = torch.randn(batches * BATCH, 3, 32, 32), torch.randint(10, (batches * BATCH,))

    student, x, depth = network(1), data[0][:BATCH], 16
    for _ in range(min(rounds, 3)):
        depth = min(round(depth * 10 / cost_ratio(network(depth), student, x, rounds)), 64) or 1
    teacher = network(depth)
    ratio = cost_ratio(teacher, student, x, 3 * rounds)
    print(f"The teacher's forward pass costs {ratio:.1f} times the student's")

    states = {
        cache: init(
            network(1),
            data,
            batch_size=BATCH,
            epochs=1 + rounds,
            plugins=[Distill(teacher, cache=cache)],
            progress=False,
        )
        for cache in (False, True)
    }
    times: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(1 + rounds):
        for cache, state in states.items():
            began = perf_counter()
            states[cache] = train_epoch(state)
            times[cache].append(perf_counter() - began)
    for state in states.values():
        finish(state)
    plain, cached = median(times[False][1:]), median(times[True][1:])
    print(f"The epoch that fills the cache takes {times[True][0] / plain:.2f} of an uncached one")
    print(f"A cached epoch is {plain / cached:.2f} times as fast as an uncached one")


if __name__ == "__main__":
    main()
