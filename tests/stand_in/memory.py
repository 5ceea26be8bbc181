"""The device's memory. It is CPU memory, which DLPack hands to torch under another device type."""

import ctypes

import torch

from stand_in import NAME

CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Added to every address, so that code that reads device memory from the host crashes, as on CUDA.
_ADDRESS_SHIFT = 2**62
_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which torch reads as its PrivateUse1 backend.


class _DLTensor(ctypes.Structure):
    """The first two fields of DLPack's description of a tensor."""

    _fields_ = (("address", ctypes.c_uint64), ("device_type", ctypes.c_int32))


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_storage(cpu_storage):
    """A storage on the device that keeps `cpu_storage` alive and uses its memory."""
    all_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(cpu_storage)
    capsule = torch.utils.dlpack.to_dlpack(all_bytes)
    description = _open_capsule(capsule, b"dltensor").contents
    description.device_type = _EXTENSION_DEVICE
    if cpu_storage.nbytes():
        description.address += _ADDRESS_SHIFT
    return torch._C._from_dlpack(capsule).untyped_storage()


def _empty_on_device(dtype):
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=dtype, device="cpu"))
    _open_capsule(capsule, b"dltensor").contents.device_type = _EXTENSION_DEVICE
    return torch._C._from_dlpack(capsule)


def _point_at(tensor, storage, offset, shape, strides):
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(CPU_KERNELS, tensor, storage, offset, shape, strides)


def take_memory(tensor, cpu_tensor):
    """Give a device tensor the memory, shape and strides of `cpu_tensor`."""
    storage = _device_storage(cpu_tensor.untyped_storage())
    _point_at(tensor, storage, cpu_tensor.storage_offset(), cpu_tensor.shape, cpu_tensor.stride())
    return tensor


def as_device_tensor(cpu_tensor):
    return take_memory(_empty_on_device(cpu_tensor.dtype), cpu_tensor)


def as_cpu_tensor(tensor):
    """A CPU tensor on the same memory. It does not keep that memory alive."""
    if tensor.is_cpu:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    cpu_storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() - _ADDRESS_SHIFT, torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(cpu_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def clone_storage(storage):
    """Copy a device storage by way of a tensor, since torch has no allocator for the device."""
    all_bytes = torch.empty(0, dtype=torch.uint8, device=NAME)
    _point_at(all_bytes, storage, 0, (storage.nbytes(),), (1,))
    return all_bytes.clone().untyped_storage()
