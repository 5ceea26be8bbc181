"""The engine's hooks as plain functions."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from hookfit.values.output import Output
from hookfit.values.record import Record
from hookfit.values.state import State
from hookfit.values.types import Batch, Batches, Compute, Tree
from hookfit.values.world import World


class Calls:
    """`call.on_step_end(state, skipped)` calls every implementation of that hook, in order.

    A `get_` hook returns the answers that are not None. `Dispatch` sets these attributes.
    """

    get_world: Callable[[], list[World]]
    transform_model: Callable[[State, nn.Module], nn.Module]
    get_modules: Callable[[State], list[Mapping[str, nn.Module]]]
    transform_data: Callable[[State, Batches], Batches]
    on_fit_setup: Callable[[State], object]
    get_snapshot: Callable[[State], list[Mapping[str, Tree]]]
    on_fit_start: Callable[[State], object]
    on_epoch_start: Callable[[State], object]
    run_gradients: Callable[[State, Compute], object]
    transform_batch: Callable[[State, Batch], Batch]
    run_forward: Callable[[State, nn.Module, Batch], Output]
    run_backward: Callable[[State, Tensor], object]
    on_out_of_memory: Callable[[State], object]
    on_batch_end: Callable[[State, Batch, Output], object]
    on_gradients: Callable[[State], object]
    run_optimizer: Callable[[State, Callable[[], Tensor] | None], object]
    on_step_end: Callable[[State, bool], object]
    run_validation: Callable[[State], object]
    run_inference: Callable[[State, Compute], object]
    transform_record: Callable[[State, Record], Mapping[str, object]]
    on_record: Callable[[State, Record], object]
    on_epoch_end: Callable[[State, bool], object]
    get_stop_reason: Callable[[State], list[object]]
    on_save_point: Callable[[State], object]
    on_fit_end: Callable[[State, BaseException | None], object]
