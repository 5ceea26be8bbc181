"""What to tell a caller who brings the arguments or the module of another trainer."""

import inspect
from typing import Any

from torch import nn

from hookfit.tensors.weights import uncompiled
from hookfit.values.attributes import has_method
from hookfit.values.errors import UsageError

_ADVICE = {
    (
        "lr",
        "learning_rate",
        "weight_decay",
    ): "Set it in the optimizer, and pass that as optimizer=.",
    ("callbacks", "logger"): "Pass plugins=, such as ['csv', 'checkpoint'] or @hookimpl functions.",
    ("max_epochs", "num_train_epochs"): "Pass epochs=.",
    ("max_steps",): "Pass steps=.",
    ("accumulate_grad_batches", "gradient_accumulation_steps"): "Pass accumulate=.",
    ("val_dataloaders", "eval_dataset"): "Pass val=.",
    ("eval_on_start", "num_sanity_val_steps"): "Pass val_first=True.",
    ("data_collator",): "Pass collate_fn=.",
    ("default_root_dir", "output_dir"): "Pass run_dir=.",
}


def advice_for_argument(name: str) -> str | None:
    return next((f" {advice}" for names, advice in _ADVICE.items() if name in names), None)


def is_lightning_module(model: nn.Module) -> bool:
    """By its methods, so that Lightning need not be imported, under either of its names."""
    module = uncompiled(model)
    return has_method(module, "training_step") and has_method(module, "configure_optimizers")


def refuse_ignored_step(model: nn.Module, *, is_training: bool) -> None:
    """Call this if neither `loss=` nor `forward=` was given, so the loss would be the default."""
    if not is_lightning_module(model):
        return
    module: Any = uncompiled(model)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    lines = f"    forward=lambda model, batch: model.training_step(batch{', 0' * takes_index}),"
    if is_training:
        lines += (
            "\n    optimizer=lambda model: model.configure_optimizers(),\n\n"
            "If configure_optimizers returns a scheduler too, pass only the optimizer here, and "
            "the scheduler to the plugin Schedule."
        )
    raise UsageError(
        f"model, a {type(module).__name__}, is a LightningModule. hookfit calls none of "
        f"Lightning's methods by itself, so its training_step would be ignored. Pass:\n\n{lines}"
    )
