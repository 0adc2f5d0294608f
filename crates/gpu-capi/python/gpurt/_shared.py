"""The library's functions for another process's tensors, with no framework."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

from . import _weights
from ._library import Error, c_path, check, load, path


@functools.cache
def _functions() -> ctypes.CDLL:
    library = load()
    try:
        library.gpurt_shared_attach.argtypes = [c_char_p, c_int64, c_uint64, c_void_p, c_void_p, c_void_p]
        library.gpurt_shared_describe.argtypes = [c_void_p, c_size_t, c_void_p, c_size_t]
        library.gpurt_shared_detach.argtypes = [c_void_p]
    except AttributeError as error:
        raise Error(f"{path()} cannot share memory: {error}") from error
    return library


def attach(name: _weights.Path, timeout: float, owner: int | None) -> tuple[int, int, list[_weights.Tensor]]:
    """A handle for `detach`, the number of the device, and the tensors."""
    if not timeout >= 0:
        raise ValueError(f"the timeout is {timeout}, and must be 0 or more seconds")
    if owner is not None and not 0 <= owner < 1 << 32:
        raise ValueError(f"{owner} is no user's id")
    handle, count, device = c_void_p(), c_size_t(), c_int()
    milliseconds, user = int(min(timeout, 1e9) * 1000), -1 if owner is None else owner
    results = byref(handle), byref(count), byref(device)
    check(_functions().gpurt_shared_attach(c_path(name), user, milliseconds, *results))
    try:
        return handle.value or 0, device.value, [_describe(handle, index) for index in range(count.value)]
    except BaseException:
        detach(handle.value or 0)
        raise


def detach(handle: int) -> bool:
    """Blocks until the device is idle. Says whether the memory was let go."""
    refused = _functions().gpurt_shared_detach(handle)
    if refused:
        load().gpurt_take_last_status()
    return not refused


def _describe(handle: c_void_p, index: int) -> _weights.Tensor:
    found = _weights._Weight()
    check(_functions().gpurt_shared_describe(handle, index, byref(found), ctypes.sizeof(found)))
    name, shape = found.name[: found.name_bytes].decode(), tuple(found.shape[: found.dimensions])
    return _weights.Tensor(name, found.dtype.decode(), shape, found.bytes, found.data or 0, on_device=True)
