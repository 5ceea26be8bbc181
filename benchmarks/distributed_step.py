"""The time of a step under hookfit's DDP, as a multiple of a hand-written DDP loop's.

    torchrun --standalone --nproc-per-node 2 benchmarks/distributed_step.py [--quick]

Both train the same model on the same batches with Adam, in alternating rounds. The figure is the
median of the rounds' ratios, with its quartiles. hookfit adds a few small exchanges to each step,
which cost the same for any model, so there are three sizes.
"""

import argparse
import statistics
from time import perf_counter

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from hookfit import finish, init, train_epoch


def mlp():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), (64, 784)


def cnn():
    def layer(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    layers = *layer(1, 32), *layer(32, 64), nn.Flatten(), nn.Linear(64 * 7 * 7, 10)
    return nn.Sequential(*layers), (64, 1, 28, 28)


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    layers = nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(32 * 128, 10)
    return nn.Sequential(*layers), (16, 32, 128)


def adam(model):
    return torch.optim.Adam(model.parameters())


def timed(work):
    dist.barrier()
    began = perf_counter()
    work()
    dist.barrier()
    return perf_counter() - began


def compare(build, steps, rounds):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, shape = build()
    batches = [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(steps * size)]
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = adam(wrapped)

    def by_hand():
        for x, y in batches[rank::size]:
            optimizer.zero_grad()
            F.cross_entropy(wrapped(x), y).backward()
            optimizer.step()

    torch.manual_seed(0)
    options = {"optimizer": adam, "epochs": rounds + 1, "plugins": ["ddp"], "progress": False}
    state = init(build()[0], batches, **options)

    def with_hookfit():
        nonlocal state
        state = train_epoch(state)

    pairs = [(timed(by_hand), timed(with_hookfit)) for _ in range(rounds + 1)][1:]
    finish(state)
    low, ratio, high = statistics.quantiles([ours / hand for hand, ours in pairs], n=4)
    hand_ms = statistics.median(hand for hand, _ in pairs) / steps * 1000
    extra_ms = statistics.median(ours - hand for hand, ours in pairs) / steps * 1000
    if rank == 0:
        print(
            f"{build.__name__:12} by hand {hand_ms:6.1f} ms a step   hookfit {extra_ms:+5.1f} ms, "
            f"{ratio:.2f} times ({low:.2f} to {high:.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    quick = parser.parse_args().quick
    dist.init_process_group("gloo")
    for build, steps in ((mlp, 100), (cnn, 12), (transformer, 12)):
        compare(build, *((1, 2) if quick else (steps, 11)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
