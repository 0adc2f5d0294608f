"""The plug-in: PyTorch's pluggable allocator, which needs no compiler and cannot answer everything."""

import ctypes
import os
from typing import Any, NoReturn

import torch

from . import _library
from ._library import Error, check

LACKS = (
    "CUDA graphs (and so torch.compile's graph modes), MemPool, cudnn.benchmark, memory snapshots "
    "and history, the profiler's memory view and sending CUDA tensors to other processes"
)

# PyTorch silently skips a hook that is not set, so the one that we cannot serve is set to refuse.
_HOOKS = {
    "set_record_stream_fn": "gpurt_torch_record_stream",
    "set_reset_fn": "gpurt_torch_empty_cache",
    "set_begin_allocate_to_pool": "gpurt_torch_begin_pool",
    "set_memory_fraction_fn": "gpurt_torch_set_fraction",
}

# The layout of `GpurtTensorStatistics`.
_KEPT = (
    "allocation",
    "active",
    "allocated_bytes",
    "active_bytes",
    "requested_bytes",
    "reserved_bytes",
)
_POOLS = ("all", "small_pool", "large_pool")
_FIELDS = ("current", "peak", "allocated", "freed")
_COUNTS = ("num_device_alloc", "num_device_free", "num_ooms")


def install() -> None:
    """Installs it. After an `Error`, nothing in PyTorch has changed."""
    library, memory = _library.load(), torch.cuda.memory
    check(library.gpurt_torch_prepare(os.fsencode(torch._C.__file__)))
    allocator = memory.CUDAPluggableAllocator(
        _library.path(), "gpurt_torch_alloc", "gpurt_torch_free"
    )
    for setter, hook in _HOOKS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(library[hook], ctypes.c_void_p).value)
    memory.change_current_allocator(allocator)

    # The hook refuses a capture too, but only once PyTorch has switched streams and put its random
    # generator into a capturing state, neither of which it then undoes.
    setattr(torch.cuda.CUDAGraph, "__new__", staticmethod(_refuse_graph))
    # There are no hooks for these. torch.cuda's would raise, and torch.accelerator's would ask
    # the allocator that has been replaced.
    for name, function in {
        "_cuda_memoryStats": _statistics,
        "_cuda_resetPeakMemoryStats": _reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": _reset_totals,
        "_accelerator_getDeviceStats": _statistics,
        "_accelerator_resetPeakStats": _reset_peaks,
        "_accelerator_resetAccumulatedStats": _reset_totals,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
    }.items():
        setattr(torch._C, name, function)


def _statistics(device: int) -> dict[str, Any]:
    words = (ctypes.c_int64 * (len(_KEPT) * len(_POOLS) * len(_FIELDS) + len(_COUNTS)))()
    check(_library.load().gpurt_tensor_statistics(device, words, ctypes.sizeof(words)))
    values = iter(words)
    figures: dict[str, Any] = {
        name: {pool: {field: next(values) for field in _FIELDS} for pool in _POOLS}
        for name in _KEPT
    }
    figures.update(zip(_COUNTS, values))
    # As with expandable segments, these have no meaning for the heap.
    for name in ("segment", "inactive_split", "inactive_split_bytes"):
        figures[name] = {pool: dict.fromkeys(_FIELDS, 0) for pool in _POOLS}
    for name in ("oversize_allocations", "oversize_segments"):
        figures[name] = dict.fromkeys(_FIELDS, 0)
    return figures | {"num_alloc_retries": 0, "num_sync_all_streams": 0, "max_split_size": -1}


def _reset_peaks(device: int) -> None:
    check(_library.load().gpurt_tensor_reset_peaks(device))


def _reset_totals(device: int) -> None:
    check(_library.load().gpurt_tensor_reset_totals(device))


def _refuse_graph(*_arguments: object, **_options: object) -> NoReturn:
    raise Error(
        "CUDA graphs do not work under gpurt's plug-in: see the warning of gpurt.torch.install() "
        "for why the full allocator is not in use"
    )
