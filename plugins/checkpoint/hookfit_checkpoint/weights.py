"""Loading weights, and finding those that are frozen or not finite."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import ResumeError, ResumeWarning, UsageError, get_weights, set_weights
from hookfit.toolkit import is_sharded, local, plain_name, whole
from hookfit_checkpoint import best, folders, indexed, manifest
from hookfit_checkpoint.beside_model import PREFIX, Targets, live_tensors
from hookfit_checkpoint.contents import read_weights
from hookfit_checkpoint.manifest import MODEL, NAME
from hookfit_checkpoint.resharding import Layout
from hookfit_checkpoint.tensorfile import identity, is_storable, tensor_checksum

_SAMPLED = 4096


def load_weights(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    loss: object = None,
    forward: object = None,
    modules: Mapping[str, nn.Module] | None = None,
    parameters: Sequence[Tensor] = (),
) -> Path:
    """Copy saved weights into `model`, which may be compiled, wrapped or sharded.

    Args:
        model: Changed in place, and only if every name and shape fits.
        path: A safetensors file; a checkpoint, sharded or not; a run folder, for its best weights
            if it has them and else its last; or a folder from Hugging Face's `save_pretrained`.
        loss, forward: The modules that `fit` was given, to be filled from the best weights too.
        modules: Likewise, plugins' modules by their names in `state.modules`.
        parameters: Likewise, all trained parameters that no module holds, in the optimizers' order.

    Returns:
        The file that was read. For weights in several files, their manifest or index.

    Example:
        load_weights(model, "runs/first")
    """
    if not isinstance(model, nn.Module) or not isinstance(path, (str, os.PathLike)):
        raise UsageError(
            f"load_weights() got a {type(model).__name__} and a {type(path).__name__}. Pass a "
            "model and a path. Checkpoint.best is None until a monitor= has had a value."
        )
    targets = Targets(model, loss, forward, modules or {}, parameters)
    file = _find(Path(path).expanduser())
    frozen: dict[str, int] = {}
    if file.name.endswith(indexed.SUFFIX):
        weights = indexed.read(file)
    elif file.name == NAME:
        weights, frozen = read_weights(file.parent, Layout(model).read)
    else:
        best.verify(file)
        weights, frozen = read_weights(file)
    targets.check(weights, file)
    of_model = {name: value for name, value in weights.items() if not name.startswith(PREFIX)}
    set_weights(model, _with_ties(model, with_frozen(model, of_model, frozen, file)))
    targets.fill(weights)
    return file


def _find(path: Path) -> Path:
    if _is_way_to_weights(path.name) and (path.parent / NAME).exists():
        path = path.parent
    for file in map(best.newest, (path, path / best.BEST)):
        if file.is_file():
            return file
    if not folders.is_checkpoint(path):
        if (path / MODEL).is_file():
            return path / MODEL
        if index := indexed.find(path):
            return index
    checkpoints = folders.inside(path)
    folder, found = folders.first_undamaged(
        checkpoints, lambda each: manifest.verify(each, (MODEL,))
    )
    return folder / (NAME if found["processes"] else MODEL)


def _is_way_to_weights(name: str) -> bool:
    """Whether a checkpoint's file of this name stands for all of the checkpoint's weights."""
    return manifest.is_own_file(name) and not name.startswith("state")


def _with_ties(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Add the missing names of tied tensors: other programs store only one name for each."""
    keys = {
        name: id(each) if is_sharded(each) else identity(each)
        for name, each in live_tensors(model).items()
        if is_storable(local(each))
    }
    given = {key: weights[name] for name, key in keys.items() if name in weights}
    return {name: given[key] for name, key in keys.items() if key in given} | weights


def _warn(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=4)


def with_frozen(
    model: nn.Module,
    weights: dict[str, Any],
    frozen: Mapping[str, int],
    source: Path,
    warn: Callable[[str], None] = _warn,
) -> dict[str, Any]:
    """Add the frozen weights that `trainable_only` left out, taking them from `model`."""
    if not frozen:
        return weights
    live = get_weights(model, gather=False)
    if missing := [name for name in frozen if not is_storable(local(live.get(name)))]:
        raise ResumeError(
            f"{source} leaves out the frozen weight {missing[0]!r}, which this model lacks. "
            "Build the model as it was, with its pretrained weights."
        )
    if changed := [name for name, crc in frozen.items() if _checksum(live[name]) != crc]:
        warn(
            f"{source} holds only trainable weights, and {len(changed)} of this model's frozen "
            f"ones, such as {changed[0]!r}, differ from those it was trained with. Load the same "
            "pretrained weights first."
        )
    return {name: live[name] for name in frozen} | weights


class Frozen:
    """The parameters that no step has trained, with their checksums.

    Args:
        gather: Whether `unchanged` will be given whole tensors, and not sharded ones.
    """

    def __init__(self, model: nn.Module, gather: bool) -> None:
        weights = get_weights(model, gather=gather)
        self._parameters = {
            name: each
            for name, each in live_tensors(model).items()
            if isinstance(each, nn.Parameter) and is_storable(local(weights[name]))
            if not each.requires_grad
        }
        self._checksums = {name: _checksum(weights[name]) for name in self._parameters}
        self._samples = {name: _sample(weights[name]) for name in self._parameters}

    def keep_only(self, names: Collection[str]) -> None:
        self._parameters = {name: each for name, each in self._parameters.items() if name in names}

    def drop_unfrozen(self) -> None:
        for name in [name for name, each in self._parameters.items() if each.requires_grad]:
            del self._parameters[name]

    def unchanged(self, weights: Mapping[str, Any]) -> dict[str, int]:
        """The checksums of the frozen parameters that still have their first values.

        Code can change a frozen parameter, as in a momentum encoder. That one must be saved.
        """
        self.drop_unfrozen()
        # Pruning or an adapter may have renamed a parameter. It is then saved under its new name.
        present = (name for name in self._parameters if is_storable(local(weights.get(name))))
        same = (name for name in present if _sample(weights[name]) == self._samples[name])
        return {name: self._checksums[name] for name in same}


def _checksum(weight: Tensor) -> int:
    # Of the whole tensor, gathered for the moment, so that it holds for any number of processes.
    return tensor_checksum(whole(weight))


def _sample(tensor: Tensor) -> tuple[torch.Size, torch.dtype, int]:
    # A checksum of every value of a large base model would take as long as saving it.
    values = local(tensor).flatten()[:: local(tensor).numel() // _SAMPLED + 1]
    return tensor.shape, tensor.dtype, tensor_checksum(values)


def not_finite(weights: Mapping[str, Any], exempt: Collection[str] = ()) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity."""
    return [name for name, each in weights.items() if name not in exempt and not _is_finite(each)]


def is_mask(model: nn.Module, name: str, value: Tensor) -> bool:
    """Whether the weight `name` is a buffer with no NaN, so that its infinities may be meant."""
    buffers = (plain_name(each) for each, _ in model.named_buffers(remove_duplicate=False))
    return any(f".{each}".endswith(f".{name}") for each in buffers) and not value.isnan().any()


def _is_finite(value: Any) -> bool:
    value = local(value)
    if isinstance(value, Tensor) and value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    if not (is_storable(value) and value.is_floating_point() and value.element_size() > 1):
        return True
    # Try the sum first, as it allocates nothing. It may overflow, so if it fails check each value.
    return bool(value.sum().isfinite() or value.isfinite().all())
