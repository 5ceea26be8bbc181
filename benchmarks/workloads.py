"""The work that every trainer in the comparison is given."""

import copy
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

sys.path.append(str(Path(__file__).parents[1] / "docs" / "examples"))
from fashion_mnist import load

Split = tuple[Tensor, Tensor]
TINY_BERT = {"vocab_size": 256, "hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}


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


def passages(tokens: list[list[int]], length: int) -> Split:
    """Each text cut into rows of `length` tokens, and for each row the index of its text."""
    rows = [torch.tensor(each).unfold(0, length, length) for each in tokens]
    labels = [torch.full((len(each),), topic) for topic, each in enumerate(rows)]
    return torch.cat(rows), torch.cat(labels)


def help_texts() -> list[str]:
    return [topics[each] for each in ("compound", "debugger", "formatstrings", "string-methods")]


def bert(steps: int, tiny: bool = False) -> Workload:
    """The task of `pretrained`, on bytes and with random weights, so that nothing is downloaded."""
    import transformers

    config = transformers.BertConfig(**TINY_BERT if tiny else {})
    model = TextClassifier(transformers.BertModel(config, add_pooling_layer=False), 4)
    x, y = passages([list(each.encode()) for each in help_texts()], 128)
    rows = torch.randint(len(x), (steps, 64), generator=torch.Generator().manual_seed(0))
    return Workload(
        f"{'A tiny BERT' if tiny else 'BERT-base'}, ready batches of 64 x 128 tokens, AdamW",
        lambda: copy.deepcopy(model),
        [(x[each], y[each]) for each in rows],
        lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5),
        rounds=3,
    )


class ImageClassifier(nn.Module):
    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_sizes[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images).pooler_output.flatten(1))


def resnet(steps: int, tiny: bool = False) -> Workload:
    import transformers

    config = transformers.ResNetConfig(**{"hidden_sizes": [8], "depths": [1]} if tiny else {})
    model = ImageClassifier(transformers.ResNetModel(config), 1000)
    side = 16 if tiny else 224
    return Workload(
        f"{'A tiny ResNet' if tiny else 'ResNet-50'}, ready batches of 64 images of noise, SGD",
        lambda: copy.deepcopy(model),
        [(torch.randn(64, 3, side, side), torch.randint(1000, (64,))) for _ in range(steps)],
        lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        rounds=3,
    )


def pretrained(download: bool = True) -> Workload:
    """Which topic of Python's own help is a passage from? Without `download`, a tiny stand-in."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = help_texts()
    if download:
        encoder = transformers.AutoModel.from_pretrained(name)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    else:
        encoder = transformers.BertModel(transformers.BertConfig(**TINY_BERT))
        tokens = [list(each.encode()[:640]) for each in texts]
    x, y = passages(tokens, 32)
    held_out = torch.arange(len(x)) % 5 == 0
    return Workload(
        f"{'MiniLM-L6, pretrained' if download else 'A tiny BERT'}, 16 x 32 tokens, AdamW",
        lambda: TextClassifier(encoder, len(texts)),
        DataLoader(TensorDataset(x[~held_out], y[~held_out]), batch_size=16, shuffle=True),
        lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5),
        rounds=1,
        test=(x[held_out], y[held_out]),
    )
