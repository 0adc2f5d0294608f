"""Loading safetensors files into PyTorch's tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from . import _torch_tensors, _weights

# The first group is small, so that reading starts soon. None is so large that Ctrl-C waits long.
_FIRST_GROUP = 128 << 20
_LARGEST_GROUP = 4 << 30


def load_file(
    filename: _weights.Path, device: str | int | torch.device | None = "cpu"
) -> dict[str, torch.Tensor]:
    """Loads a safetensors file, as `safetensors.torch.load_file` does, or an index or a sharded folder.

    The tensors come from PyTorch's allocator, so `install()` is not needed. Their bytes have arrived
    when the call returns.
    """
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
    checkpoint = _weights.Checkpoint(filename)
    if _torch_tensors.is_gpu(device):
        return _load(checkpoint, device, torch.cuda.current_stream(device))
    return {name: tensor.to(device) for name, tensor in _load(checkpoint, torch.device("cpu"), None).items()}


def _load(
    checkpoint: _weights.Checkpoint, device: torch.device, stream: torch.cuda.Stream | None
) -> dict[str, torch.Tensor]:
    """Allocates group by group, while another thread fills the groups before."""
    forms = {tensor.name: _torch_tensors.shape_and_type(tensor) for tensor in checkpoint.tensors}
    raw_stream, reads = _torch_tensors.stream_of(stream), []
    loaded: dict[str, torch.Tensor] = {}

    def read(group: list[_weights.Tensor]) -> None:
        # These keep the memory alive even if an interrupt ends the wait for this thread.
        memory = [loaded[tensor.name] for tensor in group]
        try:
            checkpoint.load(list(map(_torch_tensors.placed, group, memory)), raw_stream)
        finally:
            memory.clear()

    try:
        with _reader() as reader:
            for group in _groups(checkpoint.tensors):
                for tensor in group:
                    shape, dtype = forms[tensor.name]
                    loaded[tensor.name] = torch.empty(shape, dtype=dtype, device=device)
                # An interpreter that is exiting starts no thread.
                if threading.main_thread().is_alive():
                    reads.append(reader.submit(read, group))
                else:
                    read(group)
            for pending in reads:
                pending.result()
    except BaseException:
        # The traceback keeps this frame, and a caller may try again with less.
        loaded.clear()
        raise
    return loaded


@contextlib.contextmanager
def _reader() -> Iterator[ThreadPoolExecutor]:
    """One thread, whose read has ended when the block is left, and whose other reads are cancelled."""
    reader = ThreadPoolExecutor(1, "gpurt-load")
    try:
        yield reader
    finally:
        reader.shutdown(cancel_futures=True)


def _groups(tensors: list[_weights.Tensor]) -> Iterator[list[_weights.Tensor]]:
    group, size, enough = [], 0, _FIRST_GROUP
    for tensor in tensors:
        group.append(tensor)
        size += tensor.size
        if size >= enough:
            yield group
            group, size, enough = [], 0, min(4 * enough, _LARGEST_GROUP)
    if group:
        yield group
