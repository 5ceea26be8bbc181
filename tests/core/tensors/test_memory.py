"""Each way in which torch says that memory has run out leads to another try."""

import gc
import weakref

import pytest
import torch

from hookfit import fit, hookimpl
from reference import assert_same_weights, hand_loop, make_batches, make_model, sgd

MESSAGES = [
    "MPS backend out of memory (MPS allocated: 9.00 GiB, max allowed: 9.07 GiB).",
    "Invalid buffer size: 40.00 GiB",
    "CUDA error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
]


def raising(error):
    def fail():
        raise error

    return fail


def too_large():
    return torch.empty(2**60, dtype=torch.uint8)


def while_compiling():
    def backend(graph, inputs):
        raise torch.OutOfMemoryError("No room to time a kernel")

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def wrapped():
    try:
        too_large()
    except RuntimeError as error:
        raise ValueError("The encoder has failed") from error


@hookimpl
def run_gradients(compute):
    if compute(lambda batch: [batch]):
        assert compute(lambda batch: list(zip(*(x.split(4) for x in batch), strict=True))) is None


def failing_above_four_rows(fail, inputs):
    def check(module, arguments, output):
        if len(output) > 4:
            inputs.append(weakref.ref(output))
            fail()

    model = make_model()
    model[0].register_forward_hook(check)
    return model


@pytest.mark.parametrize(
    "fail",
    [*map(raising, map(RuntimeError, MESSAGES)), too_large, while_compiling, wrapped],
)
def test_the_batch_is_tried_again(fail):
    batches, model = make_batches(8), failing_above_four_rows(fail, failed := [])
    fit(model, batches, optimizer=sgd, plugins=[run_gradients, "no:no-trace"])
    assert len(failed) == 1
    assert_same_weights(model, hand_loop(make_model(), batches), atol=1e-6)


@pytest.mark.parametrize("fail", [too_large, wrapped])
def test_the_failed_trys_tensors_are_freed_without_the_garbage_collector(fail):
    @hookimpl
    def on_batch_end():
        assert [reference() for reference in failed] == [None]

    model = failing_above_four_rows(fail, failed := [])
    gc.disable()
    try:
        fit(model, make_batches(8), plugins=[run_gradients, on_batch_end, "no:no-trace"])
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "error", [RuntimeError("CUDA error: device-side assert triggered"), KeyError("out of memory")]
)
def test_other_errors_end_the_run(error):
    with pytest.raises(type(error), match=error.args[0]):
        fit(failing_above_four_rows(raising(error), []), make_batches(8), plugins=[run_gradients])
