"""Making one loader of several that differ in length."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import torch

from hookfit import Batch, UsageError, preserve_rng
from hookfit.toolkit import check_number, iterate, length

Loaders = Sequence[Iterable[Batch]] | Mapping[str, Iterable[Batch]]


class _Several:
    def __init__(self, loaders: Loaders) -> None:
        if not isinstance(loaders, (list, tuple, Mapping)) or not loaders:
            raise UsageError(f"{type(self).__name__} needs a list or a dict of loaders.")
        self.names = list(loaders) if isinstance(loaders, Mapping) else None
        # Under this name, hookfit finds their samplers, for `set_epoch`, and their workers.
        self.datasets = list(loaders.values() if isinstance(loaders, Mapping) else loaders)
        self._lengths()

    def _lengths(self) -> list[int]:
        lengths = [length(loader) or 0 for loader in self.datasets]
        if 0 in lengths:
            index = lengths.index(0)
            raise UsageError(
                f"{type(self).__name__}'s loader {self.names[index] if self.names else index!r} is "
                "empty or has no length. Check drop_last=, or give its dataset a __len__."
            )
        return lengths

    def _start(self) -> tuple[random.Random, list[Iterator[Batch]]]:
        """An epoch's generator, and an endless iterator for each loader."""
        rng = random.Random(int(torch.randint(2**62, (), device="cpu")))
        return rng, [_endless(loader, rng) for loader in self.datasets]


class Cycled(_Several):
    """A batch of every loader at once. An epoch is one pass of the longest, and the others repeat.

    Args:
        loaders: A list or a dict of loaders that have a length. A batch is then a list or a dict
            of their batches, which needs a `forward=`.

    Example:
        fit(model, Cycled({"labelled": few, "unlabelled": many}), forward=forward)
    """

    def __len__(self) -> int:
        return max(self._lengths())

    def __iter__(self) -> Iterator[Batch]:
        _, sources = self._start()
        for _ in range(len(self)):
            batches = [next(source) for source in sources]
            yield dict(zip(self.names, batches, strict=True)) if self.names else batches


class Sampled(_Several):
    """One batch at a time, from a loader that is drawn at random. An epoch has every batch.

    Args:
        loaders: A list or a dict of loaders that have a length. The batches of a list come as they
            are, and those of a dict as `{name: batch}`.
        weights: Each loader's share of the batches, in the order of `loaders` or by their names.
            A loader that is too short for its share repeats. By default, none does.

    Example:
        fit(model, Sampled([web, books], weights=[3, 1]))
    """

    def __init__(
        self, loaders: Loaders, weights: Sequence[float] | Mapping[str, float] | None = None
    ) -> None:
        super().__init__(loaders)
        if isinstance(weights, Mapping) and set(weights) == set(self.names or ()):
            weights = [weights[name] for name in self.names or ()]
        self.weights = None if weights is None else self._checked(weights)

    def _checked(self, weights: object) -> list[float]:
        if not isinstance(weights, (list, tuple)) or len(weights) != len(self.datasets):
            raise UsageError(f"Sampled has weights={weights!r}. Pass one number for each loader.")
        return [check_number("weights", weight, above=0, owner="Sampled") for weight in weights]

    def _counts(self) -> list[int]:
        """How many batches each loader gives in an epoch."""
        lengths = self._lengths()
        if self.weights is None:
            return lengths
        scale = max(size / weight for size, weight in zip(lengths, self.weights, strict=True))
        return [round(scale * weight) for weight in self.weights]

    def __len__(self) -> int:
        return sum(self._counts())

    def __iter__(self) -> Iterator[Batch]:
        rng, sources = self._start()
        left = self._counts()
        while any(left):
            (index,) = rng.choices(range(len(left)), weights=left)
            left[index] -= 1
            batch = next(sources[index])
            yield {self.names[index]: batch} if self.names else batch


def _endless(loader: Iterable[Batch], rng: random.Random) -> Iterator[Batch]:
    """Pass after pass, each shuffled by a seed from `rng`.

    A pass may start between two steps, when the global generators depend on what the model has
    drawn. A resume reads the epoch again without the model, and would get another shuffle.
    """
    while True:
        with preserve_rng():
            _seed_global_generators(rng.getrandbits(32))
            batches = iterate(loader)
            first = list(islice(batches, 1))  # A sampler may shuffle only now.
        if not first:
            raise UsageError(
                f"A {type(loader).__name__} gave no batch, so it cannot be repeated. "
                "Pass loaders that start again each time that they are iterated."
            )
        yield first.pop()
        yield from batches


def _seed_global_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
