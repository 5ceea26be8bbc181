"""The extra peak memory and the time of the soft loss, against plain `kl_div`.

Each runs forward and backward on fp32 logits of 2,048 tokens and 50,000 classes, in a process of
its own. Extra memory is the growth of the peak resident size beyond the two sets of logits, so it
includes the gradient. It needs Linux or macOS, and 4 GB.

    python benchmarks/distill_memory.py [--quick]
"""

import argparse
import multiprocessing
import resource
import sys
from time import perf_counter

import torch
import torch.nn.functional as F

from hookfit_distill import soft_loss

CLASSES, TEMPERATURE = 50_000, 2.0


def plain(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    log_q, p = F.log_softmax(student / TEMPERATURE, -1), F.softmax(teacher / TEMPERATURE, -1)
    return F.kl_div(log_q, p, reduction="batchmean") * TEMPERATURE**2


def chunked(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    return soft_loss(teacher, student, temperature=TEMPERATURE)


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(function, tokens: int) -> tuple[int, float, float]:
    torch.manual_seed(0)
    function(torch.randn(2, 8), torch.randn(2, 8, requires_grad=True)).backward()
    teacher, student = torch.randn(tokens, CLASSES), torch.randn(tokens, CLASSES).requires_grad_()
    before, began = peak_bytes(), perf_counter()
    loss = function(teacher, student)
    loss.backward()
    return peak_bytes() - before, perf_counter() - began, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true")
    tokens = 128 if parser.parse_args().quick else 2048
    results = []
    for function in (plain, chunked):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            extra, seconds, loss = pool.apply(measure, (function, tokens))
        print(f"{function.__name__:8}{extra / 2**20:6.0f} MiB {seconds:6.2f} s   loss {loss:.5f}")
        results.append((extra, seconds))
    memory, time = (ours / theirs for theirs, ours in zip(*results, strict=True))
    print(f"soft_loss takes {memory:.2f} of the extra memory and {time:.2f} of the time")


if __name__ == "__main__":
    main()
