"""A 784-64-10 student that sees 1,800 Fashion-MNIST images, with a teacher and without.

    python docs/examples/distill.py /usr/share/datasets/fashion-mnist

The teacher learns from all 60,000 training images. Both students of a seed start from the same
weights and see the same batches. Accuracy is on the 10,000 test images.
"""

import argparse
from pathlib import Path
from statistics import mean

import torch
from fashion_mnist import load
from torch import nn

from hookfit import accuracy, evaluate, fit
from hookfit_distill import Distill


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip((784, *widths), (*widths, 10), strict=True):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--teacher-epochs", type=int, default=5)
    parser.add_argument("--student-epochs", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    (images, labels), test = (load(arguments.folder, split) for split in ("train", "t10k"))

    def train(model: nn.Module, data: tuple, epochs: int, *plugins: object) -> float:
        fit(model, data, batch_size=128, epochs=epochs, plugins=plugins, progress=False)
        metrics = {"acc": accuracy}
        return evaluate(model, test, batch_size=1000, metrics=metrics, progress=False)["acc"]

    torch.manual_seed(0)
    teacher = mlp(512, 256)
    print(f"Teacher: {train(teacher, (images, labels), arguments.teacher_epochs):.2%}")

    distill = Distill(teacher, temperature=4.0, alpha=0.9, cache=True)
    alone, taught = [], []
    for seed in range(arguments.seeds):
        for scores, plugins in ((alone, []), (taught, [distill])):
            torch.manual_seed(seed)
            few = torch.randperm(len(images))[:1800]
            data = images[few], labels[few]
            scores.append(train(mlp(64), data, arguments.student_epochs, *plugins))
        print(f"Seed {seed}: alone {alone[-1]:.2%}, distilled {taught[-1]:.2%}")
    gain = 100 * (mean(taught) - mean(alone))
    print(f"Mean: alone {mean(alone):.2%}, distilled {mean(taught):.2%}, {gain:+.2f} points")


if __name__ == "__main__":
    main()
