"""A run's settings, as a Markdown table."""

import torch

import hookfit
from hookfit import State


def describe(state: State) -> str:
    loss, parameters = state.loss, list(state.model.parameters())
    # A lazy layer has no size before its first batch.
    sized = [each for each in parameters if not torch.nn.parameter.is_lazy(each)]
    trained = sum(each.numel() for each in sized if each.requires_grad)
    total = sum(each.numel() for each in sized)
    rows: dict[str, object] = {
        "model": type(state.model).__name__,
        "parameters": f"{total:,} ({trained:,} trained)" if len(sized) == len(parameters) else None,
        "loss": None if loss is None else getattr(loss, "__name__", type(loss).__name__),
        **state.settings,
        "steps_per_epoch": state.steps_per_epoch,
        "total_steps": state.total_steps,
    }
    groups = [(each, group) for each in state.optimizers for group in each.param_groups]
    for number, (optimizer, group) in enumerate(groups, 1):
        options = ", ".join(
            f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in group.items()
            if key not in ("params", "param_names") and value is not None and value is not False
        )
        name = "optimizer" if len(groups) == 1 else f"optimizer group {number}"
        rows[name] = f"{type(optimizer).__name__}({options})"
    rows |= {
        "plugins": ", ".join(sorted(state.hooks.plugins)),
        "device": state.device,
        "processes": state.world.size,
        "resumed at step": state.step if state.resumed else None,
        "versions": f"hookfit {hookfit.__version__}, torch {torch.__version__}",
    }
    lines = [f"| {key} | `{_cell(value)}` |" for key, value in rows.items() if value is not None]
    return "\n".join(["| Setting | Value |", "|---|---|", *lines])


def _cell(value: object) -> str:
    return " ".join(str(value).replace("`", "'").split())
