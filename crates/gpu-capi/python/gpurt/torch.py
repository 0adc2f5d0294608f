"""PyTorch on the gpurt heap."""

import ctypes
import os
from typing import NoReturn

import torch

from . import _heap, _library
from ._library import Error

__all__ = ["attach", "install"]

# PyTorch silently skips a hook that is not set, so those that we cannot serve are set to refuse.
_HOOKS = {
    "set_record_stream_fn": "gpurt_torch_record_stream",
    "set_reset_fn": "gpurt_torch_empty_cache",
    "set_begin_allocate_to_pool": "gpurt_torch_begin_pool",
    "set_memory_fraction_fn": "gpurt_torch_set_fraction",
}

_installed = False


def install() -> None:
    """Makes PyTorch take all CUDA memory from gpurt, for the life of the process.

    Call it before PyTorch first uses CUDA. It does not start CUDA, and a second call does nothing.
    """
    global _installed
    if _installed:
        return
    if torch.version.cuda is None:
        raise Error(f"PyTorch {torch.__version__} is built without CUDA")
    if torch.cuda.is_initialized():
        raise Error("PyTorch has already used CUDA: call gpurt.torch.install() before that")

    library, memory = _library.load(), torch.cuda.memory
    _library.check(library.gpurt_torch_prepare(os.fsencode(torch._C.__file__)))
    allocator = memory.CUDAPluggableAllocator(_library.path(), "gpurt_torch_alloc", "gpurt_free")
    for setter, hook in _HOOKS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(library[hook], ctypes.c_void_p).value)
    memory.change_current_allocator(allocator)

    # The hook refuses a capture too, but only once PyTorch has switched streams and put its random
    # generator into a capturing state, neither of which it then undoes.
    setattr(torch.cuda.CUDAGraph, "__new__", staticmethod(_refuse_graph))
    _heap.current_device.append(torch.cuda.current_device)
    _installed = True


def attach(stream: torch.cuda.Stream) -> None:
    """Lets other streams have this stream's freed memory behind a fence, while the GPU is busy.

    Do not attach a stream that runs or waits for collectives: others could then wait on it too.
    """
    if not _installed:
        raise Error("call gpurt.torch.install() first")
    # The id of PyTorch's default stream is 0, those of its pool are odd, and others are addresses.
    if stream.stream_id != 0 and stream.stream_id % 2 == 0:
        raise Error("an external stream cannot be attached, since its owner may destroy it")
    _library.check(_library.load().gpurt_attach_stream(stream.device_index, stream.cuda_stream))


def _refuse_graph(*_arguments: object, **_options: object) -> NoReturn:
    raise Error(
        "CUDA graphs do not work under gpurt.torch: turn them off, or keep PyTorch's allocator"
    )
