"""The weights that `best.safetensors` holds beside the model's, such as those of a loss."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookfit import ResumeError, State, UsageError, get_weights, set_weights
from hookfit.toolkit import is_sharded, live_tensors, sample_weights, whole
from hookfit_checkpoint.ranks import run_and_share

PREFIX = "hookfit/"
_PARAMETERS = f"{PREFIX}parameters/"


class Trained:
    """Finds what a run trains beside its model. Build it before a resume has changed any weight."""

    def __init__(self, state: State) -> None:
        self._first_samples = {
            prefix: sample_weights(_own_weights(module, state.model))
            for prefix, module in _modules_of(state).items()
        }

    def weights(self, state: State, gather: bool) -> dict[str, Any]:
        """By their names in the file. All processes must call this together."""
        modules = _modules_of(state)
        found: dict[str, Any] = {}
        trained = run_and_share(state.world, lambda: self._trained_prefixes(state))
        for prefix in trained:
            own = _own_weights(modules[prefix], state.model)
            found |= {prefix + name: value for name, value in own.items()}
        owners = (state.model, *modules.values())
        owned = {id(parameter) for module in owners for parameter in module.parameters()}
        loose = [each for each in state.parameters() if id(each) not in owned and not is_lazy(each)]
        found |= {f"{_PARAMETERS}{index}": each.detach() for index, each in enumerate(loose)}
        return {name: whole(value) for name, value in found.items()} if gather else found

    def _trained_prefixes(self, state: State) -> list[str]:
        """A module that is constant, as class weights are, is left out: the script builds it."""
        optimized = set(map(id, state.parameters())) - set(map(id, state.model.parameters()))
        return [
            prefix
            for prefix, module in _modules_of(state).items()
            if any(id(parameter) in optimized for parameter in module.parameters())
            or sample_weights(_own_weights(module, state.model)) != self._first_samples[prefix]
        ]


class Targets:
    """What `load_weights` is to fill beside the model."""

    def __init__(
        self,
        model: nn.Module,
        loss: object,
        forward: object,
        modules: Mapping[str, nn.Module],
        parameters: Sequence[Tensor],
    ) -> None:
        self._model, self._parameters = model, list(parameters)
        self._modules: dict[str, nn.Module] = {}
        for prefix, given in _by_prefix(loss, forward, modules).items():
            if isinstance(given, nn.Module):
                self._modules[prefix] = given
            elif given is not None:
                raise UsageError(
                    f"load_weights() got a {type(given).__name__} for {_label(prefix)}. Pass an "
                    "nn.Module, or pass the tensors that it trains as parameters=."
                )

    def check(self, weights: Mapping[str, Any], file: Path) -> None:
        """Raise unless `weights` has every name, and every parameter in its shape."""
        for prefix, module in self._modules.items():
            saved, own = _under(prefix, weights), _own_weights(module, self._model)
            if own and not saved:
                raise ResumeError(
                    f"{file} holds no weights for {_label(prefix)}. Only a best.safetensors does, "
                    "and only if the run changed them. Leave that argument out, or resume the run."
                )
            live, known = live_tensors(module), module.state_dict()
            misfits = [name for name in own if name not in saved]
            misfits += [name for name in saved if name not in live and name not in known]
            misfits += [
                name
                for name, value in saved.items()
                if isinstance(live.get(name), nn.Parameter) and live[name].shape != value.shape
            ]
            if misfits:
                raise ResumeError(
                    f"The weights in {file} do not fit {_label(prefix)}, at {misfits[0]!r}. Build "
                    "it as it was when they were saved."
                )
        saved = _under(_PARAMETERS, weights)
        then = [tuple(saved[str(index)].shape) for index in range(len(saved))]
        now = [tuple(parameter.shape) for parameter in self._parameters]
        if now and now != then:
            raise ResumeError(
                f"{file} holds parameters shaped {then} that belong to no module, but parameters= "
                f"has {now}. Pass all of them, in the order of the optimizers."
            )

    def fill(self, weights: Mapping[str, Any]) -> None:
        for prefix, module in self._modules.items():
            set_weights(module, get_weights(module, gather=False) | _under(prefix, weights))
        for index, parameter in enumerate(self._parameters):
            _overwrite(parameter, weights[f"{_PARAMETERS}{index}"])


def _by_prefix(
    loss: object, forward: object, modules: Mapping[str, nn.Module]
) -> dict[str, object]:
    """A method, as in `forward=task.step`, stands for its object."""
    given = {"loss": loss, "forward": forward, **{f"modules/{k}": v for k, v in modules.items()}}
    return {f"{PREFIX}{name}/": getattr(each, "__self__", each) for name, each in given.items()}


def _modules_of(state: State) -> dict[str, nn.Module]:
    given = _by_prefix(state.arguments["loss"], state.arguments["forward"], state.modules)
    return {prefix: each for prefix, each in given.items() if isinstance(each, nn.Module)}


def _label(prefix: str) -> str:
    return repr(prefix.removeprefix(PREFIX).removesuffix("/"))


def _under(prefix: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): value for k, value in weights.items() if k.startswith(prefix)}


def _own_weights(module: nn.Module, model: nn.Module) -> dict[str, Any]:
    """The weights of `module` without those of `model`, which a `forward=` may hold too."""
    of_model = {id(each) for each in live_tensors(model).values() if isinstance(each, Tensor)}
    live, weights = live_tensors(module), get_weights(module, gather=False)
    return {name: value for name, value in weights.items() if id(live[name]) not in of_model}


@torch.no_grad()
def _overwrite(target: Any, value: Tensor) -> None:
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor  # Slow to import, and rarely needed.

        mesh, placements = target.device_mesh, target.placements
        value = distribute_tensor(value.to(target.device), mesh, placements, src_data_rank=None)
    target.copy_(value)
