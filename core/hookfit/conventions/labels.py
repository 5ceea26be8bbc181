"""How a model that takes `labels`, as Hugging Face models do, scores its logits against them."""

from collections.abc import Callable, Sequence
from typing import Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hookfit.conventions.losses import IGNORED
from hookfit.inspection.graph import read_loss_graph
from hookfit.values.types import Tree

# "aligned"       each position's logits are scored against that position's label
# "shifted"       against the next position's label, as in a causal language model
# "after_prefix"  shifted, and the logits begin with positions that have no label (prompt tuning)
# "per_sample"    the loss is a mean over the samples, as CTC's is
Use = Literal["aligned", "shifted", "after_prefix", "per_sample"]
# Runs the model on the same batch with other labels, and returns its loss and its logits.
Rerun = Callable[[Tensor], tuple[Tree, Tree]]

_LOGITS_AT_A_TIME = 2**24


class Labels:
    """A guess from the kind of model, until the first forward pass has been observed.

    Attributes:
        use: The guess, and then the finding.
        observed: Whether this process has seen a forward pass with labels that count.
        to_settle: Whether the engine has yet to share a finding with the other processes.
    """

    def __init__(self, model: nn.Module, ignore_index: int) -> None:
        parts = list(model.modules())
        configs = [getattr(part, "config", None) for part in parts]
        self.encoder_decoder = any(
            getattr(config, "is_encoder_decoder", False) for config in configs
        )
        generators = [] if self.encoder_decoder else list(filter(_generates_text, parts))
        sizes = (
            getattr(getattr(generator, "config", None), "vocab_size", 0) for generator in generators
        )
        self._vocabulary: int = min(sizes, default=0) or 0
        self._ignore_index = ignore_index
        self._guess: Use = "shifted" if generators else "aligned"
        self.use: Use = self._guess
        self.observed = self.to_settle = False

    def counted(self, labels: Tensor) -> Tensor | None:
        """The labels that the loss is a mean over, or None if it is a mean over the samples."""
        if self.use == "per_sample":
            return None
        return labels[..., 1:] if self.use == "shifted" and labels.ndim > 1 else labels

    def paired(self, logits: Tree, labels: Tree) -> tuple[Tree, Tree]:
        """The logits and the labels, cut so that their positions match."""
        if getattr(labels, "ndim", 0) < 2:
            return logits, labels
        # A mean over the samples says nothing of a shift.
        use = self._by_shape(logits, labels) if self.use == "per_sample" else self.use
        if use == "shifted":
            return logits[..., :-1, :] if isinstance(logits, Tensor) else logits, labels[..., 1:]
        if use == "after_prefix" and isinstance(logits, Tensor):
            return logits[..., -labels.shape[-1] - 1 : -1, :], labels
        return logits, labels

    def can_observe(self, labels: object) -> bool:
        """Whether these are labels for each position, whose use is still a guess."""
        if self.observed or not isinstance(labels, Tensor):
            return False
        return labels.ndim > 1 and not labels.is_floating_point() and not labels.is_meta

    def observe(self, loss: object, logits: object, labels: Tensor, rerun: Rerun) -> None:
        """Learn from the model's own loss, which may be None. It waits for the device."""
        self.to_settle = True
        if not (labels != self._ignore_index).any():
            return
        found = None
        if isinstance(loss, Tensor) and loss.numel() == 1:
            found = self._by_value(loss, logits, labels)
            if loss.grad_fn is not None:
                found = found or self._by_count(loss, labels)
            else:
                found = found or self._by_experiment(logits, labels, rerun)
        self.use, self.observed = found or self._by_shape(logits, labels), True

    def adopt(self, findings: Sequence[str | None]) -> None:
        """Take the first finding of any process, or a snapshot's. None is no finding."""
        self.to_settle = False
        if found := next(filter(None, findings), None):
            self.use, self.observed = cast(Use, found), True

    @property
    def finding(self) -> Use | None:
        return self.use if self.observed else None

    def _by_value(self, loss: Tensor, logits: object, labels: Tensor) -> Use | None:
        """The one pairing under which the cross-entropy of the logits is the model's loss."""
        tolerance = max(5e-6, torch.finfo(loss.dtype).eps) * abs(loss.item())
        values = self._cross_entropies(logits, labels)
        matching = [use for use, value in values.items() if abs(value - loss.item()) <= tolerance]
        return matching[0] if len(matching) == 1 else None

    def _by_experiment(self, logits: object, labels: Tensor, rerun: Rerun) -> Use | None:
        """Run the model with each position's least likely label, which sets the pairings far apart.

        The model's loss is then near one of them, even if it is rounded or has other small terms.
        """
        if self.encoder_decoder or not isinstance(logits, Tensor):
            return None
        # Other processes would not join in, and a wrapped model's forward pass may wait for them.
        if logits.shape[:-1] != labels.shape or _has_other_processes():
            return None
        unlikely = labels.where(labels < 0, logits.argmin(-1).to(labels))
        loss, logits = rerun(unlikely)
        values = self._cross_entropies(logits, unlikely)
        if not isinstance(loss, Tensor) or len(values) < 2:
            return None
        margin = abs(values["aligned"] - values["shifted"]) / 3
        near = [use for use, value in values.items() if abs(value - loss.item()) < margin]
        return near[0] if near else None

    @torch.no_grad()
    def _cross_entropies(self, logits: object, labels: Tensor) -> dict[Use, float]:
        """The mean cross-entropy under each pairing that the shapes allow."""
        if not isinstance(logits, Tensor) or logits.shape[:-2] != labels.shape[:-1]:
            return {}
        length, positions = labels.shape[-1], logits.shape[-2]
        pairings: dict[Use, tuple[slice, Tensor]] = {}
        if positions == length:
            pairings = {"aligned": (slice(None), labels), "shifted": (slice(-1), labels[..., 1:])}
        elif positions > length:
            pairings = {"after_prefix": (slice(-length - 1, -1), labels)}
        # In pieces, so that no second copy of a large vocabulary's logits is made.
        pieces = logits.flatten(0, -2).split(max(1, _LOGITS_AT_A_TIME // logits.shape[-1]))
        totals = torch.cat([piece.float().logsumexp(-1) for piece in pieces]).view(
            logits.shape[:-1]
        )
        values = {}
        for use, (part, targets) in pairings.items():
            targets = targets.to(logits.device).long()
            indices = targets.clamp(0, logits.shape[-1] - 1).unsqueeze(-1)
            losses = totals[..., part] - logits[..., part, :].gather(-1, indices).squeeze(-1)
            values[use] = losses[targets != self._ignore_index].mean().item()
        return values

    def _by_count(self, loss: Tensor, labels: Tensor) -> Use | None:
        """The one use under which as many items count as the loss is a mean over."""
        counts = labels != self._ignore_index
        expected: dict[Use, int] = {
            "aligned": int(counts.sum()),
            "shifted": int(counts[..., 1:].sum()),
            "per_sample": len(labels),
        }
        graph = read_loss_graph(loss, len(labels))
        terms = [term for term in graph.terms if term.kind == "mean"] if graph else []
        means = {len(labels) if term.by_sample else float(term.items) for term in terms}
        matching = [use for use, count in expected.items() if count in means]
        return matching[0] if len(matching) == 1 else None

    def _by_shape(self, logits: object, labels: Tensor) -> Use:
        if isinstance(logits, Tensor) and logits.ndim == 3 and labels.ndim == 2:
            if logits.shape[1] != labels.shape[1] and self._guess == "aligned":
                return "per_sample"  # A transcript, which is shorter than its recording.
            if logits.shape[2] < self._vocabulary:
                return "aligned"  # Another head, on top of a language model.
        return self._guess


def in_two_classes(labels: Tensor) -> Tensor:
    """Labels that any model's own loss takes, in place of ones that were made for the caller's.

    Theirs may hold any value for "ignore", such as -1 or 255. The model would take it for a class.
    """
    return labels.where(labels.long() == IGNORED, labels % 2)


def _has_other_processes() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _generates_text(module: nn.Module) -> bool:
    if type(module).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return True
    return bool(getattr(type(module), "can_generate", lambda: False)())
