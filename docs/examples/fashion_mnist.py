"""An MLP 256-128-100 on Fashion-MNIST, with a one-cycle schedule written as a small plugin.

    python docs/examples/fashion_mnist.py /usr/share/datasets/fashion-mnist

The folder holds the four .gz files of Zalando Research's dataset. Debian's package
dataset-fashion-mnist puts them in the one above.
"""

import argparse
import gzip
from pathlib import Path

import torch
from torch import Tensor, nn

from hookfit import State, accuracy, evaluate, fit, hookimpl


def load(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """The split "train" or "t10k": normalised images shaped (N, 784), and their labels."""

    def read(name: str, header_bytes: int) -> Tensor:
        path = Path(folder, f"{split}-{name}-ubyte.gz")
        if not path.is_file():
            raise SystemExit(f"{path} is missing. Name the folder with Fashion-MNIST's .gz files.")
        raw = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(raw, dtype=torch.uint8, offset=header_bytes)

    images = read("images-idx3", 16).view(-1, 784) / 255
    return (images - 0.286) / 0.353, read("labels-idx1", 8).long()


class OneCycle:
    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            state.optimizers[0], max_lr=3e-3, total_steps=state.total_steps
        )

    @hookimpl
    def on_step_end(self) -> None:
        self.schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(784, 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    )
    train, test = (load(arguments.folder, split) for split in ("train", "t10k"))
    metrics = {"acc": accuracy}
    fit(
        model,
        train,
        batch_size=128,
        epochs=arguments.epochs,
        metrics=metrics,
        plugins=[OneCycle()],
        device="auto",
    )
    scores = evaluate(model, test, batch_size=1000, metrics=metrics)
    print(f"Test accuracy {scores['acc']:.4f}")


if __name__ == "__main__":
    main()
