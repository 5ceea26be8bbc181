"""A second model to save from, since the libraries change a model as they save or merge it.

`copy.deepcopy` would double the model's memory, and FSDP refuses it.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hookfit import get_weights
from hookfit.toolkit import is_sharded, live_tensors, uncompiled, whole

# `save_pretrained` and merging write to these attributes.
_SETTINGS = ("config", "generation_config", "peft_config")


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile` and DDP."""
    model = uncompiled(model)
    is_wrapper = isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    return unwrapped(model.get_submodule("module")) if is_wrapper else model


def make_twin(model: nn.Module, weights: Mapping[str, Any], wanted: bool) -> nn.Module | None:
    """New modules like those of `model`, neither wrapped nor sharded, with `weights` in them.

    The twin shares memory with `weights`, and for other names with the model, so nothing may write
    to its tensors in place. Every process must call this. Only one that has `wanted` gets a twin.
    """
    values = get_weights(model, gather=False) | dict(weights)
    tensors: dict[int, Tensor] = {}  # By the id of the model's own, so that ties stay.
    for name, own in live_tensors(model).items():
        # Any other kind of tensor is a quantized weight, which training does not change.
        is_plain = type(own) in (Tensor, nn.Parameter) or is_sharded(own)
        if is_plain and id(own) not in tensors:
            value = whole(values[name])
            tensors[id(own)] = _like(own, value) if wanted else own
    return _copy_module(model, tensors, {}) if wanted else None


def _like(own: Tensor, value: Tensor) -> Tensor:
    value = value.detach().to(own.dtype)  # An average is in fp32.
    return nn.Parameter(value, own.requires_grad) if isinstance(own, nn.Parameter) else value


def _copy_module(module: nn.Module, tensors: Mapping[int, Tensor], memo: dict[int, Any]) -> Any:
    module = unwrapped(module)
    if id(module) in memo:
        return memo[id(module)]
    twin: Any = object.__new__(_unsharded_class(module))
    memo[id(module)] = twin
    for name, value in vars(module).items():
        if name in _SETTINGS:
            value = copy.deepcopy(value, memo)
        elif isinstance(value, (dict, list, set)):
            value = copy.copy(value)
        vars(twin)[name] = value
    # A prompt encoder is called as it is saved. FSDP's hooks would wait for the other processes.
    twin._forward_pre_hooks.clear()
    twin._forward_hooks.clear()
    for members in (twin._parameters, twin._buffers):
        members.update({name: tensors.get(id(own), own) for name, own in members.items()})
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copy_module(child, tensors, memo)
    return twin


def _unsharded_class(module: nn.Module) -> type:
    """`fully_shard` gives a module a subclass, whose name would be written into its config."""
    from torch.distributed.fsdp import FSDPModule  # Slow to import.

    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
