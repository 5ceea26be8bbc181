"""The work that every trainer in the comparison is given."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

sys.path.append(str(Path(__file__).parents[1] / "docs" / "examples"))
from fashion_mnist import load

Split = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable[[], nn.Module]
    data: Iterable[Any]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    rounds: int
    test: Split | None = None


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-3)


def small_step(steps: int) -> Workload:
    return Workload(
        "MLP 32-64-10, ready batches of 32, SGD",
        lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)),
        [(torch.randn(32, 32), torch.randint(10, (32,))) for _ in range(steps)],
        lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        rounds=30,
    )


def fashion(folder: Path | None, images: int, shape: tuple[int, ...]) -> tuple[Any, Split]:
    """A training loader and the test set. Without a folder, noise of the same shape."""
    if folder is None:
        train, test = ((torch.randn(n, 784), torch.randint(10, (n,))) for n in (images, 100))
    else:
        train, test = load(folder, "train"), load(folder, "t10k")
    dataset = TensorDataset(train[0][:images].view(-1, *shape), train[1][:images])
    return DataLoader(dataset, batch_size=64, shuffle=True), (test[0].view(-1, *shape), test[1])


def fashion_mlp(folder: Path | None, images: int) -> Workload:
    loader, test = fashion(folder, images, (784,))
    return Workload(
        f"{'Fashion-MNIST' if folder else 'Noise'}, {images:,} images, MLP 784-128-10",
        lambda: nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)),
        loader,
        adam,
        rounds=5,
        test=test,
    )


def fashion_cnn(folder: Path | None, images: int) -> Workload:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    loader, test = fashion(folder, images, (1, 28, 28))
    return Workload(
        f"{'Fashion-MNIST' if folder else 'Noise'}, {images:,} images, CNN 16-32 with BatchNorm",
        lambda: nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(1568, 10)),
        loader,
        adam,
        rounds=5,
        test=test,
    )


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 64), nn.Linear(64, 10)
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(tokens)).mean(1))


def transformer(steps: int) -> Workload:
    return Workload(
        "Transformer, 2 layers of 64, ready batches of 16 x 32 tokens, Adam",
        Encoder,
        [(torch.randint(1000, (16, 32)), torch.randint(10, (16,))) for _ in range(steps)],
        adam,
        rounds=7,
    )


class TextClassifier(nn.Module):
    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder.train(), nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens).last_hidden_state.mean(1))


def pretrained(download: bool = True) -> Workload:
    """Which topic of Python's own help is a passage from? Without `download`, a tiny stand-in."""
    from pydoc_data.topics import topics

    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [topics[each] for each in ("compound", "debugger", "formatstrings", "string-methods")]
    if download:
        encoder = transformers.AutoModel.from_pretrained(name)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    else:
        sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
        encoder = transformers.BertModel(transformers.BertConfig(vocab_size=256, **sizes))
        tokens = [list(each.encode()[:640]) for each in texts]
    passages = [torch.tensor(each).unfold(0, 32, 32) for each in tokens]
    x = torch.cat(passages)
    y = torch.cat([torch.full((len(each),), topic) for topic, each in enumerate(passages)])
    held_out = torch.arange(len(x)) % 5 == 0
    return Workload(
        f"{'MiniLM-L6, pretrained' if download else 'A tiny BERT'}, 16 x 32 tokens, AdamW",
        lambda: TextClassifier(encoder, len(texts)),
        DataLoader(TensorDataset(x[~held_out], y[~held_out]), batch_size=16, shuffle=True),
        lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5),
        rounds=1,
        test=(x[held_out], y[held_out]),
    )
