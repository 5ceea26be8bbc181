"""Running a forward pass under `Reductions`, to learn whether its loss is a sum or a mean."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hookfit.conventions.counting import count_samples
from hookfit.conventions.reductions import Reductions
from hookfit.tensors.trees import leaves
from hookfit.values.output import Output
from hookfit.values.types import Batch, Number


class LossWatch:
    """Declares a sum as one, and gives a mean its count as `Output.weight`.

    Args:
        count_labels: The count of a loss that a model computes from a batch's labels, or None.
    """

    def __init__(self, count_labels: Callable[[Batch], Number | None]) -> None:
        self._count_labels = count_labels
        self._is_sum: dict[bool, bool] = {}  # In training and outside it. A first pass shows it.
        self._model_may_give_loss = True  # Until it has been seen to return no scalar.

    def run(
        self,
        read: Callable[[nn.Module, Batch], Output],
        model: nn.Module,
        batch: Batch,
        count: bool,
    ) -> Output:
        is_training = torch.is_grad_enabled()
        is_sum = self._is_sum.get(is_training)
        if is_sum or (is_sum is not None and not count):
            output = read(model, batch)
            return output.replace(reduction="sum") if is_sum else output
        reductions = Reductions(count_samples(batch))
        handles = self._pause_in_blocks(reductions, model, batch)
        try:
            with reductions:
                output = read(model, batch)
        finally:
            for handle in handles:
                handle.remove()
        found = reductions.of(output.loss)
        if self._is_sum.setdefault(is_training, found is not None and found.kind == "sum"):
            return output.replace(reduction="sum")
        if not count or output.reduction == "sum":
            return output
        if found is None:  # The model has computed it.
            labels = self._count_labels(batch)
            if isinstance(labels, Tensor) and output.loss is not None:
                labels = labels.to(output.loss.device)  # The model may span several devices.
            return output.replace(weight=labels)
        return output.replace(
            weight=found.items() if found.kind == "mean" and found.items else None
        )

    def _pause_in_blocks(
        self, reductions: Reductions, model: nn.Module, batch: Batch
    ) -> list[RemovableHandle]:
        """Under the watch, the model's blocks would be slower, and lose their fast paths."""

        def after_model(module: nn.Module, inputs: object, result: object) -> None:
            if not any(isinstance(leaf, Tensor) and not leaf.ndim for leaf in leaves(result)):
                self._model_may_give_loss = reductions.is_weighted = False

        blocks, handles = [model], []
        if self._model_may_give_loss and _has_own_forward(model) and not _has_labels(batch):
            blocks = list(_blocks(model))
            handles = [model.register_forward_hook(after_model)] if _takes_hooks(model) else []
        for block in filter(_takes_hooks, blocks):
            handles.append(block.register_forward_pre_hook(reductions.pause, prepend=True))
            handles.append(block.register_forward_hook(reductions.go_on, always_call=True))
        return handles


def _has_own_forward(model: nn.Module) -> bool:
    if isinstance(model, torch.jit.ScriptModule):
        return False
    return not str(type(model).forward.__module__).startswith("torch.")


def _has_labels(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and "labels" in batch


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules that can be called and are made of layers."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _blocks(child)
        elif any(next(layer.parameters(), None) is not None for layer in child.children()):
            yield child


def _takes_hooks(module: nn.Module) -> bool:
    """After `module.compile()`, its hooks would be compiled too."""
    is_compiled_in_place = getattr(module, "_compiled_call_impl", None) is not None
    return not (is_compiled_in_place or isinstance(module, torch.jit.ScriptModule))
