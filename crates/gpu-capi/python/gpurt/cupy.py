"""CuPy on the gpurt heap."""

import gc

import cupy

from . import _heap, _library
from ._library import Error

__all__ = ["install"]


class _OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):
    """CuPy's error with our message, which its own constructor has no place for."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.args


class _Allocator:
    def __init__(self) -> None:
        library = _library.load()
        # Arrays are still freed at exit, when this module's names may be gone.
        self._alloc, self._free = library.gpurt_alloc, library.gpurt_free
        # A block is freed in the order of the stream it came from, as in CuPy's own pool.
        self._streams: dict[int, int] = {}

    def allocate(self, size: int, device: int) -> int:
        stream = cupy.cuda.get_current_stream(device)
        handle = stream.ptr
        # Handles 0 and 1 are the legacy stream, which cannot capture. Asking first leaves the
        # capture whole, which the library's own refusal would not.
        if handle > 1 and stream.is_capturing():
            raise Error(
                "gpurt cannot allocate during a CUDA graph capture: allocate before it begins"
            )
        address: int = self._alloc(size, device, handle) or self._retry(size, device, handle)
        self._streams[address] = handle
        return address

    def _retry(self, size: int, device: int, stream: int) -> int:
        status, message = _library.take_failure()
        if status == _library.OUT_OF_MEMORY:
            # Dead arrays in reference cycles may hold what is needed.
            gc.collect()
            if address := self._alloc(size, device, stream):
                return int(address)
            status, message = _library.take_failure()
        raise (_OutOfMemoryError if status == _library.OUT_OF_MEMORY else Error)(message)

    def free(self, address: int, device: int) -> None:
        self._free(address, 0, device, self._streams.pop(address))


def install() -> None:
    """Makes CuPy take device memory from gpurt. Arrays that exist already stay where they are."""
    allocator = _Allocator()
    functions = cupy.cuda.PythonFunctionAllocator(allocator.allocate, allocator.free)
    cupy.cuda.set_allocator(functions.malloc)
    if cupy.cuda.get_device_id not in _heap.current_device:
        _heap.current_device.append(cupy.cuda.get_device_id)
