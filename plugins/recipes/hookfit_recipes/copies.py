"""Copies of what training changes, and putting them back in place."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_map, tree_map_only

from hookfit import State
from hookfit.toolkit import Journal, Walk, as_tensor, is_sharded, plain_name, traits_of
from hookfit_recipes.live import Place, overwrite

_LARGEST_CARRIED = 2**20  # In bytes.


class Trained:
    """The live objects of a run that training changes.

    Attributes:
        followers: The plugins whose state is made from the weights, by name.
        counters: The keys of parameter groups that optimizers have been seen to change in a step.
            Schedules and hooks own the other keys.
    """

    def __init__(self, state: State) -> None:
        self.optimizers = state.optimizers
        self.followers = {
            name: plugin
            for name, plugin in state.hooks.plugins.items()
            if traits_of(plugin).follows_weights
        }
        self.counters: set[str] = set()
        self._roots = {"model": state.model} | {f"modules.{k}": v for k, v in state.modules.items()}
        self._groups_before: list[dict[str, Any]] = []
        self._functions = {name: state.arguments[name] for name in ("loss", "forward")}
        self._not_trained = [*state.hooks.plugins.values(), *state.optimizers]
        self._journal: Journal | None = None
        self.find_buffers()

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.groups() for parameter in group["params"]]

    def find_buffers(self) -> None:
        self._places = {
            plain_name(f"{path}.{attribute}"): Place(module, attribute)
            for prefix, root in self._roots.items()
            for path, module in root.named_modules(prefix=prefix)
            for attribute, _ in module.named_buffers(recurse=False)
            if attribute not in module._non_persistent_buffers_set
        }

    def buffers(self) -> dict[str, Place]:
        """The saved buffers that a forward pass may change, such as BatchNorm's statistics."""
        return {name: place for name, place in self._places.items() if _may_change(place)}

    def start_step(self) -> None:
        """Note the buffers and other values, on their device, before a step's forward passes."""
        if self._journal is None:
            self._journal = Journal(self._roots | self._functions, skip=self._not_trained)
        else:
            self._journal.renew(self._journal.changes(thorough=False))

    def undo_passes(self) -> None:
        """Random numbers and logs go on, and so does a count of calls outside the modules."""
        if journal := self._journal:
            journal.undo(
                change
                for change in journal.changes(everywhere=False)
                if change.how != "drawn" and not journal.is_log(change)
                if change.place.in_module or not isinstance(change.new, int)
            )

    def carried(self) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
        """The path, value and setter of each small tensor that modules keep outside `state_dict`.

        A recurrent state is one, and is None at first.
        """
        modules = [module for root in self._roots.values() for module in root.modules()]
        for place in Walk(self._roots, saved=modules, skip=self._not_trained, code=False).places:
            if place.holder is None:
                continue
            for key, value in place.items.items():
                is_small = (
                    as_tensor(value) is not None
                    and type(value) is Tensor
                    and value.nbytes <= _LARGEST_CARRIED
                )
                if type(key) is str and (value is None or is_small):
                    yield f"{place.path}.{key}", value, partial(place.holder.set, key)

    def note_groups(self) -> None:
        self._groups_before = [dict(group) for group in self.groups()]

    def find_counters(self) -> None:
        """Call this right after an update, which `note_groups` preceded."""
        for before, now in zip(self._groups_before, self.groups(), strict=False):
            self.counters.update(key for key in now if now[key] is not before.get(key))


class Copy:
    """The trainable parameters, buffers, optimizers and followers after one step, on the CPU.

    Of a sharded tensor it holds this process's shard.

    Args:
        saved: What `state_dict` returned.
    """

    def __init__(self, trained: Trained, saved: Mapping[str, Any]) -> None:
        self._trained = trained
        self.step: int = saved["step"]
        self.losses: dict[str, Any] = saved["losses"]
        self._rest = {key: saved[key] for key in ("buffers", "groups", "plugins")}
        self._rest["carried"] = saved.get("carried", {})  # Snapshots before version 5 lack it.
        # By the parameter itself, because a model may rename or gain parameters in mid-run.
        self._values = _by_parameter(trained.parameters(), saved["parameters"])
        self._states = [
            _by_parameter(_parameters_of(optimizer), states)
            for optimizer, states in zip(trained.optimizers, saved["optimizers"], strict=True)
        ]

    @classmethod
    def take(cls, trained: Trained, step: int, losses: dict[str, Any]) -> "Copy":
        trained.find_buffers()
        live = {
            "step": step,
            "losses": losses,
            "buffers": {name: place.read() for name, place in trained.buffers().items()},
            "carried": {path: value for path, value, _ in trained.carried()},
            "groups": [
                {key: value for key, value in group.items() if _is_number(value)}
                for group in trained.groups()
            ],
            "plugins": {name: plugin.state_dict() for name, plugin in trained.followers.items()},
            "parameters": [],
            "optimizers": [
                [optimizer.state.get(each) for each in _parameters_of(optimizer)]
                for optimizer in trained.optimizers
            ],
        }
        taken = cls(trained, _copied(live))
        taken.add_new([each for each in trained.parameters() if each.requires_grad])
        return taken

    def add_new(self, parameters: list[Tensor]) -> None:
        """Copy those that are about to get their first update since this copy was taken."""
        for parameter in parameters:
            if parameter not in self._values and not is_lazy(parameter):
                self._values[parameter] = _copied(parameter)

    def restore(self) -> None:
        trained = self._trained
        for parameter, value in self._values.items():
            _put(parameter, value)
        for name, place in trained.buffers().items():
            if name in self._rest["buffers"]:
                _put(place.read(), self._rest["buffers"][name])
        for path, value, assign in trained.carried():
            then = self._rest["carried"].get(path, value)
            if value is None or (then is not None and torch.equal(then, value.to(then.device))):
                continue
            # A table that has grown or was built since is left, with whatever notes its length.
            if then is not None and then.shape == value.shape:
                assign(then.to(value.device, copy=True))
            elif then is None and not value.isfinite().all():
                assign(None)
        for optimizer, states in zip(trained.optimizers, self._states, strict=True):
            for parameter in _parameters_of(optimizer):
                _restore_state(optimizer, parameter, states.get(parameter))
        for group, values in zip(trained.groups(), self._rest["groups"], strict=False):
            group.update({key: values[key] for key in trained.counters & values.keys()})
        for name, plugin in trained.followers.items():
            if name in self._rest["plugins"]:
                plugin.load_state_dict(_copied(self._rest["plugins"][name]))

    def state_dict(self) -> dict[str, Any]:
        pairs = zip(self._trained.optimizers, self._states, strict=True)
        saved = {
            "step": self.step,
            "losses": self.losses,
            **self._rest,
            "parameters": [self._values.get(each) for each in self._trained.parameters()],
            "optimizers": [list(map(states.get, _parameters_of(each))) for each, states in pairs],
        }
        return tree_map_only(Tensor, _ready_to_gather, saved)  # type: ignore[no-any-return]


def _may_change(place: Place) -> bool:
    assert isinstance(place.owner, nn.Module)
    buffer = place.owner._buffers.get(place.attribute)
    if buffer is None or is_lazy(buffer) or buffer.layout != torch.strided:
        return False
    # Large integer buffers are quantized weights or masks, and too costly to copy in each step.
    return buffer.is_floating_point() or buffer.numel() <= 2**16


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _by_parameter(parameters: list[Tensor], values: list[Any]) -> dict[Tensor, Any]:
    pairs = zip(parameters, values, strict=False)
    return {parameter: value for parameter, value in pairs if value is not None}


def _copied(tree: Any) -> Any:
    def one(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True)
        return copy.deepcopy(leaf)

    return tree_map(one, tree)


def _ready_to_gather(tensor: Any) -> Any:
    """A shard goes back to its device, since that is where a snapshot gathers it."""
    return tensor.to(tensor.device_mesh.device_type) if is_sharded(tensor) else tensor


def _put(live: object, value: object) -> bool:
    """Copy a tensor into another of its shape. Returns False for anything else."""
    if not (isinstance(live, Tensor) and isinstance(value, Tensor) and live.shape == value.shape):
        return False
    overwrite(live, value)
    return True


def _restore_state(optimizer: Optimizer, parameter: Tensor, saved: dict[str, Any] | None) -> None:
    """In place where possible, which keeps each tensor's device, dtype and sharding."""
    if not saved:
        optimizer.state.pop(parameter, None)
        return
    live = optimizer.state[parameter]
    for key in live.keys() - saved.keys():
        del live[key]
    for key, value in saved.items():
        if not _put(live.get(key), value):
            live[key] = tree_map_only(Tensor, lambda t: t.to(parameter.device), _copied(value))
