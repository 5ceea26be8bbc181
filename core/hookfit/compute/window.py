"""The batches of one optimizer step."""

from hookfit.compute.counting import BatchCounter, Size
from hookfit.values.types import Batch, Number


class Window:
    """The batches that are accumulated into one update, and how much each of them counts.

    `Peers.share` turns the totals into totals over all processes. It may also append padding:
    batches of weight 0 that let this process make as many backward passes as the others.

    Attributes:
        fetched: How many batches were taken from the data, in the process that took the most.
        real: How many of the batches are not padding.
        samples: The total of samples.
        weight: The total of the items that the loss is a mean over.
        processes: How many processes average their gradients.
    """

    __slots__ = ("batches", "fetched", "processes", "real", "samples", "sizes", "weight")

    def __init__(self, batches: list[Batch], counter: BatchCounter) -> None:
        if len(batches) > 1:  # A collate function returns None for a batch that it cannot use.
            usable = [batch for batch in batches if batch is not None]
            self.fetched, batches = len(batches), usable or batches
        else:
            self.fetched = len(batches)
        self.batches, self.real, self.processes = batches, len(batches), 1
        self.sizes: list[Size] = []
        self.samples = 0
        self.weight: Number = 0
        for batch in batches:
            self.sizes.append(size := counter.size_of(batch))
            self.samples += size.samples
            self.weight = self.weight + size.weight

    @classmethod
    def of(cls, batches: list[Batch], sizes: list[Size]) -> "Window":
        """A window of batches that have been counted already."""
        window = cls.__new__(cls)
        window.batches, window.sizes, window.processes = batches, sizes, 1
        window.fetched = window.real = len(batches)
        window.samples = sum(size.samples for size in sizes)
        window.weight = sum(size.weight for size in sizes)
        return window
