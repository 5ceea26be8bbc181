"""Recognizing that memory has run out, which torch reports in many ways."""

import re
from collections.abc import Iterator

import torch

# What torch and the libraries under it say in a plain RuntimeError.
_MESSAGES = re.compile(
    r"out of memory"  # MPS, a driver's call, and any error that passed through TorchScript.
    r"|_ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN, cuFFT, cuSOLVER and cuSPARSE.
    r"|OUT_OF_(DEVICE_|HOST_)?MEMORY"  # CUDA's driver, and XPU.
    r"|Invalid buffer size"  # MPS, for one tensor that is too large.
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or the error that it was raised for, says that memory has run out.

    Only some allocators raise `torch.OutOfMemoryError`. MPS, the CPU and cuBLAS raise a plain
    `RuntimeError`, and the compiler wraps whatever it meets in an error of its own.

    Example:
        try:
            loss = state.forward(state.model, batch).loss
        except Exception as error:
            if is_out_of_memory(error):
                raise
    """
    return any(
        isinstance(cause, (torch.OutOfMemoryError, MemoryError))
        or (isinstance(cause, RuntimeError) and _MESSAGES.search(str(cause)))
        for cause in _with_causes(error)
    )


def release_frames(error: BaseException) -> None:
    """Free the tensors that the frames in an error's tracebacks hold.

    Those frames may hold the error too, and only the garbage collector would end that cycle.
    """
    for cause in list(_with_causes(error)):
        cause.__traceback__ = cause.__cause__ = cause.__context__ = None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = getattr(error, "inner_exception", error.__cause__)  # The first is the compiler's.
