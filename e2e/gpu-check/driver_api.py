"""Each family of allocation in the CUDA driver API. A function takes a size in bytes and returns what frees it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, partial

Release = Callable[[], None]

ROW_BYTES = 32768
ALLOCATION_PINNED = LOCATION_DEVICE = ATTACH_GLOBAL = FORMAT_UINT8 = STREAM_NON_BLOCKING = 1
ACCESS_READ_WRITE = 3


class ArrayDescriptor(ctypes.Structure):
    _fields_ = (("width", c_size_t), ("height", c_size_t), ("format", c_int), ("channels", c_int))


class AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("handle_types", c_int),
        ("location", c_int),
        ("device", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise ImportError(str(error)) from error


def call(name: str, *arguments: object) -> None:
    status = getattr(library(), name)(*arguments)
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name}: {(text.value or b'').decode()} ({status})")


@cache
def enter_context() -> None:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)


@cache
def stream() -> c_void_p:
    return make("cuStreamCreate", STREAM_NON_BLOCKING)


def make(name: str, *arguments: object) -> c_void_p:
    """Calls a function whose first argument receives a handle or an address."""
    enter_context()
    made = c_void_p()
    call(name, byref(made), *arguments)
    return made


def memory_info() -> tuple[int, int]:
    """Total and free bytes."""
    free, total, device_total = c_size_t(), c_size_t(), c_size_t()
    enter_context()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    call("cuDeviceTotalMem_v2", byref(device_total), 0)
    return max(total.value, device_total.value), free.value


def linear(size: int) -> Release:
    return partial(call, "cuMemFree_v2", make("cuMemAlloc_v2", c_size_t(size)))


def pitched(size: int) -> Release:
    address = make("cuMemAllocPitch_v2", byref(c_size_t()), c_size_t(ROW_BYTES), c_size_t(size // ROW_BYTES), 4)
    return partial(call, "cuMemFree_v2", address)


def array(size: int) -> Release:
    descriptor = ArrayDescriptor(ROW_BYTES, size // ROW_BYTES, FORMAT_UINT8, 1)
    return partial(call, "cuArrayDestroy", make("cuArrayCreate_v2", byref(descriptor)))


def managed(size: int) -> Release:
    address = make("cuMemAllocManaged", c_size_t(size), ATTACH_GLOBAL)
    call("cuMemsetD8_v2", address, 1, c_size_t(size))
    call("cuCtxSynchronize")
    return partial(call, "cuMemFree_v2", address)


def free_in_stream(address: c_void_p) -> None:
    call("cuMemFreeAsync", address, stream())
    call("cuStreamSynchronize", stream())


def pooled(size: int) -> Release:
    address = make("cuMemAllocAsync", c_size_t(size), stream())
    call("cuStreamSynchronize", stream())
    return partial(free_in_stream, address)


def graph_node(size: int) -> Release:
    graph = c_void_p()
    call("cuStreamBeginCapture_v2", stream(), 0)
    try:
        address = make("cuMemAllocAsync", c_size_t(size), stream())
    finally:
        call("cuStreamEndCapture", stream(), byref(graph))
    call("cuGraphLaunch", make("cuGraphInstantiateWithFlags", graph, c_uint64(0)), stream())
    call("cuStreamSynchronize", stream())

    def release() -> None:
        free_in_stream(address)
        call("cuDeviceGraphMemTrim", 0)

    return release


def physical(size: int) -> c_void_p:
    properties = AllocationProperties(ALLOCATION_PINNED, 0, LOCATION_DEVICE)
    return make("cuMemCreate", c_size_t(size), byref(properties), c_uint64(0))


def virtual(size: int, release_early: bool = False) -> Release:
    """A mapping keeps memory alive after its handle is released."""
    handle, length, zero = physical(size), c_size_t(size), c_uint64(0)
    address = make("cuMemAddressReserve", length, zero, zero, zero)
    call("cuMemMap", address, length, zero, handle, zero)
    call("cuMemSetAccess", address, length, (c_int * 3)(LOCATION_DEVICE, 0, ACCESS_READ_WRITE), c_size_t(1))
    if release_early:
        call("cuMemRelease", handle)

    def release() -> None:
        call("cuMemUnmap", address, length)
        if not release_early:
            call("cuMemRelease", handle)

    return release
