"""RMM, and so cuDF and the rest of RAPIDS, on the gpurt heap."""

import ctypes
from typing import Any

import rmm

from . import _library
from ._library import Error

__all__ = ["install"]


class _Callbacks:
    def __init__(self, device: int) -> None:
        library = _library.load()
        # Buffers are still freed at exit, when this module's names may be gone.
        self._alloc, self._free, self._device = library.gpurt_alloc, library.gpurt_free, device

    def allocate(self, size: int, stream: Any) -> int:
        address = self._alloc(size, self._device, stream.__cuda_stream__()[1])
        if address is None and size > 0:
            status, message = _library.take_failure()
            raise (MemoryError if status == _library.OUT_OF_MEMORY else Error)(message)
        return int(address or 0)

    def free(self, address: int, size: int, stream: Any) -> None:
        self._free(address, size, self._device, stream.__cuda_stream__()[1])


# RMM's buffers may outlive a resource that has been replaced, and still call it.
_resources: dict[int, Any] = {}


def install(device: int | None = None) -> None:
    """Makes RMM take a device's memory from gpurt, by default the current device's.

    Buffers that exist already stay where they are. `rmm.reinitialize` undoes it.
    """
    if device is None:
        device = rmm._cuda.gpu.getDevice()
    if not isinstance(device, int):
        raise TypeError(f"a device is given by its number, not as {device!r}")
    if device < 0 or ctypes.c_int(device).value != device:
        raise Error(f"there is no device {device}")
    if device not in _resources:
        callbacks = _Callbacks(device)
        _resources[device] = rmm.mr.CallbackMemoryResource(callbacks.allocate, callbacks.free)
    rmm.mr.set_per_device_resource(device, _resources[device])
