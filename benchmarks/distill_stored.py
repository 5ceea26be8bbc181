"""What a teacher's top-32 logits take on disk, and the time that training from them saves.

The teacher has the shape of DistilGPT2 and the student is a GPT-2 of 2 layers and width 128, both
with random weights. Epochs with the live teacher and with the stored logits alternate, and their
medians are compared.

    python benchmarks/distill_stored.py [--quick]
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from hookfit import finish, init, train_epoch
from hookfit_distill import Distill, write_logits

K = 32
LENGTH = 128


def gpt2(vocabulary: int, layers: int, width: int) -> GPT2LMHeadModel:
    sizes = {"vocab_size": vocabulary, "n_positions": LENGTH, "n_layer": layers, "n_embd": width}
    return GPT2LMHeadModel(GPT2Config(n_head=4, bos_token_id=0, eos_token_id=0, **sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    vocabulary, rounds = (64, 1) if quick else (50_257, 3)
    torch.manual_seed(0)
    teacher = gpt2(vocabulary, 1, 16) if quick else gpt2(vocabulary, 6, 768)
    texts = torch.randint(vocabulary, (2, 2, LENGTH))
    data = [{"input_ids": batch, "labels": batch} for batch in texts]
    print(f"All logits in float32 would take {4 * vocabulary:,} bytes a token")

    with TemporaryDirectory() as folder:
        for dtype in (torch.float16, torch.float32):
            path, began = Path(folder, str(dtype)), perf_counter()
            stored = write_logits(teacher, data, path, K, dtype=dtype, progress=False)
            writing = perf_counter() - began
            size = sum(file.stat().st_size for file in path.iterdir())
            print(f"The top {K} in {dtype}: {size / texts.numel():.1f} bytes a token")

        states = [
            init(gpt2(vocabulary, 2, 128), data, plugins=[Distill(each)], progress=False)
            for each in (teacher, stored)
        ]
        times: list[list[float]] = [[], []]
        for _ in range(1 + rounds):
            for index, state in enumerate(states):
                began = perf_counter()
                states[index] = train_epoch(state)
                times[index].append(perf_counter() - began)
        for state in states:
            finish(state)
    live, from_files = (median(each[1:]) for each in times)
    print(f"An epoch takes {live:.2f} s with the teacher, and {from_files:.2f} s from the files")
    print(f"That saves {1 - from_files / live:.0%}. Writing took {writing / live:.2f} live epochs")


if __name__ == "__main__":
    main()
