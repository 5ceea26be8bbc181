"""The batches of one optimizer step."""

from collections.abc import Callable

from hookfit.engine.contracts import Size
from hookfit.engine.tally import Tally
from hookfit.values.types import Batch, Number


class Window:
    """The batches that are accumulated into one update, and how much each of them counts.

    `Peers.total_and_pad` turns the totals into totals over all processes. It may also append
    padding: batches of weight 0 that let this process make as many backward passes as the others.

    Attributes:
        fetched: How many batches were taken from the data, in the process that took the most.
        real: How many of the batches are not padding.
        samples: The total of samples.
        weight: The total of the items that the loss is a mean over.
        is_guess: Whether any batch's weight is a guess.
        processes: How many processes average their gradients.
        tally: Corrects those guesses while the batches are run, if the step has several.
    """

    def __init__(self, batches: list[Batch], sizes: list[Size], fetched: int) -> None:
        self.batches, self.sizes, self.fetched = batches, sizes, fetched
        self.real, self.processes = len(batches), 1
        self.samples, self.is_guess = 0, False
        self.weight: Number = 0
        self.tally: Tally | None = None
        for size in sizes:
            self.samples += size.samples
            self.weight = self.weight + size.weight
            self.is_guess |= size.is_guess


def make_window(fetched: list[Batch], size_of: Callable[[Batch], Size]) -> Window:
    """The window of batches as they came from the data."""
    batches = fetched
    # A collate function returns None for a batch that it cannot use. The others still make a step.
    # If there are no others, the None stays, and the forward pass says what is wrong.
    if len(fetched) > 1:
        batches = [batch for batch in fetched if batch is not None] or fetched
    return Window(batches, list(map(size_of, batches)), len(fetched))
