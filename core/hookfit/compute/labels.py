"""How a model that takes `labels`, as Hugging Face models do, scores its logits against them."""

from typing import Literal, cast

import torch
from torch import Tensor, nn

from hookfit.compute.graph import read_parts
from hookfit.values.types import Tree

# "aligned"       each position's logits are scored against that position's label
# "shifted"       against the next position's label, as in a causal language model
# "after_prefix"  shifted, and the logits begin with positions that have no label (prompt tuning)
# "per_sample"    the loss is a mean over the samples, as CTC's is
Use = Literal["aligned", "shifted", "after_prefix", "per_sample"]

_ROWS_AT_A_TIME = 1024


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
        self.encoder_decoder = any(getattr(each, "is_encoder_decoder", False) for each in configs)
        generators = [] if self.encoder_decoder else list(filter(_generates_text, parts))
        sizes = (getattr(getattr(each, "config", None), "vocab_size", 0) for each in generators)
        self._vocabulary: int = min(sizes, default=0) or 0
        self._ignore_index = ignore_index
        self.use: Use = "shifted" if generators else "aligned"
        self.observed = self.to_settle = False

    def counted(self, labels: Tensor) -> Tensor | None:
        """The labels that the loss is a mean over, or None if it is a mean over the samples."""
        if self.use == "per_sample":
            return None
        return labels[..., 1:] if self.use == "shifted" and labels.ndim > 1 else labels

    def paired(self, logits: Tree, labels: Tree) -> tuple[Tree, Tree]:
        """The logits and the labels, cut so that their positions match."""
        if getattr(labels, "ndim", 0) < 2 or self.use in ("aligned", "per_sample"):
            return logits, labels
        if self.use == "shifted":
            return logits[..., :-1, :] if isinstance(logits, Tensor) else logits, labels[..., 1:]
        return logits[..., -labels.shape[-1] - 1 : -1, :], labels

    def can_observe(self, labels: object) -> bool:
        """Whether these are labels for each position, whose use is still a guess."""
        if self.observed or not isinstance(labels, Tensor):
            return False
        return labels.ndim > 1 and not labels.is_floating_point() and not labels.is_meta

    def observe(self, loss: object, logits: object, labels: Tensor) -> None:
        """Learn from the model's own loss, which may be None. It waits for the device."""
        self.to_settle = True
        if not (labels != self._ignore_index).any():
            return
        found = None
        if isinstance(loss, Tensor) and loss.numel() == 1:
            if isinstance(logits, Tensor) and logits.shape[:-2] == labels.shape[:-1]:
                found = self._by_value(loss, logits, labels)
            if found is None and loss.grad_fn is not None:
                found = self._by_count(loss, labels)
        self.use, self.observed = found or self._by_shape(logits, labels), True

    def adopt(self, findings: list[str | None]) -> None:
        """Take the first finding of any process, or a snapshot's. None is no finding."""
        self.to_settle = False
        if found := next(filter(None, findings), None):
            self.use, self.observed = cast(Use, found), True

    @property
    def finding(self) -> Use | None:
        return self.use if self.observed else None

    @torch.no_grad()
    def _by_value(self, loss: Tensor, logits: Tensor, labels: Tensor) -> Use | None:
        """The one pairing under which the cross-entropy of the logits is the model's loss."""
        length, positions = labels.shape[-1], logits.shape[-2]
        pairings: dict[Use, tuple[slice, Tensor]] = {}
        if positions == length:
            pairings = {"aligned": (slice(None), labels), "shifted": (slice(-1), labels[..., 1:])}
        elif positions > length:
            pairings = {"after_prefix": (slice(-length - 1, -1), labels)}
        # In pieces, so that no second copy of a large vocabulary's logits is made.
        pieces = logits.flatten(0, -2).split(_ROWS_AT_A_TIME)
        totals = torch.cat([each.float().logsumexp(-1) for each in pieces]).view(logits.shape[:-1])
        tolerance = max(5e-6, torch.finfo(loss.dtype).eps) * abs(loss.item())
        matching = []
        for use, (part, targets) in pairings.items():
            targets = targets.to(logits.device).long()
            indices = targets.clamp(0, logits.shape[-1] - 1).unsqueeze(-1)
            losses = totals[..., part] - logits[..., part, :].gather(-1, indices).squeeze(-1)
            if abs(losses[targets != self._ignore_index].mean().item() - loss.item()) <= tolerance:
                matching.append(use)
        return matching[0] if len(matching) == 1 else None

    def _by_count(self, loss: Tensor, labels: Tensor) -> Use | None:
        """The one use under which as many items count as the loss is a mean over."""
        counts = labels != self._ignore_index
        expected: dict[Use, int] = {
            "aligned": int(counts.sum()),
            "shifted": int(counts[..., 1:].sum()),
            "per_sample": len(labels),
        }
        parts = [part for part in read_parts(loss, len(labels)) if part.kind == "mean"]
        means = {len(labels) if part.by_sample else float(part.items) for part in parts}
        matching = [use for use, count in expected.items() if count in means]
        return matching[0] if len(matching) == 1 else None

    def _by_shape(self, logits: object, labels: Tensor) -> Use:
        if isinstance(logits, Tensor) and logits.ndim == 3 and labels.ndim == 2:
            if logits.shape[1] != labels.shape[1] and self.use == "aligned":
                return "per_sample"  # A transcript, which is shorter than its recording.
            if logits.shape[2] < self._vocabulary:
                return "aligned"  # Another head, on top of a language model.
        return self.use


def _generates_text(module: nn.Module) -> bool:
    if type(module).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return True
    return bool(getattr(type(module), "can_generate", lambda: False)())
