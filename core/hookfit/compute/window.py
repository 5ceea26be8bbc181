"""The batches of one optimizer step."""

from hookfit.compute.counting import BatchCounter, Size
from hookfit.values.types import Batch, Number


class Window:
    """The batches that are accumulated into one update, and how much each of them counts.

    `Peers.share` turns the totals into totals over all processes. It may also append padding:
    batches of weight 0 that let this process make as many backward passes as the others.

    Attributes:
        real: How many of the batches are not padding.
        samples: The total of samples.
        weight: The total of the items that the loss is a mean over.
        processes: How many processes average their gradients.
    """

    __slots__ = ("batches", "processes", "real", "samples", "sizes", "weight")

    def __init__(self, batches: list[Batch], counter: BatchCounter) -> None:
        self.batches, self.real, self.processes = batches, len(batches), 1
        self.sizes: list[Size] = []
        self.samples = 0
        self.weight: Number = 0
        for batch in batches:
            self.sizes.append(size := counter.size_of(batch))
            self.samples += size.samples
            self.weight = self.weight + size.weight
