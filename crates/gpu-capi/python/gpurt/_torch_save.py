"""Saving PyTorch's tensors as safetensors files."""

from __future__ import annotations

import itertools
import logging
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future

import torch

from . import _torch_tensors, _weights


def save_file(
    tensors: Mapping[str, torch.Tensor], filename: _weights.Path, metadata: Mapping[str, str] | None = None
) -> None:
    """Saves tensors as they are in the order of the current stream, as `safetensors.torch.save_file` does.

    The file appears whole or not at all, and is on the disk when the call returns.
    """
    save = _Save(tensors, filename, metadata)
    save.write(None if save.gpu is None else torch.cuda.current_stream(save.gpu))


def save_file_in_background(
    tensors: Mapping[str, torch.Tensor],
    filename: _weights.Path,
    metadata: Mapping[str, str] | None = None,
    *,
    pinned: bool = False,
) -> Future[None]:
    """As `save_file`, but it only queues a snapshot on the current stream, which a thread then saves.

    The tensors may be changed at once. The snapshot is on their GPU, or with `pinned` in host memory.
    The future's `result()` waits for the file, or raises the failure, which is also logged. The
    interpreter does not exit before the save has ended. Of two saves to one path the last to finish
    stays, so wait for one before starting the next.
    """
    save, future = _Save(tensors, filename, metadata), Future[None]()
    save.take_snapshot(pinned)
    taken = stream = None
    if save.gpu is not None:
        taken, stream = torch.cuda.Event(blocking=True), torch.cuda.Stream(save.gpu)
        taken.record(torch.cuda.current_stream(save.gpu))

    def finish(on_new_thread: bool) -> None:
        try:
            try:
                if on_new_thread and save.gpu is not None:
                    # A thread starts on GPU 0, where the wait would make a context.
                    torch.cuda.set_device(save.gpu)
                if taken is not None:
                    taken.synchronize()
                save.write(stream)
            finally:
                save.memory.clear()
        except Exception as error:
            logging.getLogger("gpurt").error("a background save has failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    future.set_running_or_notify_cancel()
    if threading.main_thread().is_alive():
        threading.Thread(target=finish, args=(True,), name="gpurt-save", daemon=False).start()
    else:
        # The interpreter is exiting, and may no longer wait for a thread.
        finish(on_new_thread=False)
    return future


class _Save:
    """Checked arguments, with each tensor's bytes on the host or on one GPU."""

    def __init__(
        self, tensors: Mapping[str, torch.Tensor], filename: _weights.Path, metadata: Mapping[str, str] | None
    ) -> None:
        _check(tensors)
        # The working directory may change during a background save.
        self.path = os.path.join(os.getcwd(), filename)
        self.metadata = dict(metadata or {})
        if not all(isinstance(text, str) for pair in self.metadata.items() for text in pair):
            raise TypeError("the metadata's keys and values must be strings")
        self.described = [_torch_tensors.describe(name, tensor) for name, tensor in tensors.items()]
        self.gpu = next((one.device for one in tensors.values() if _torch_tensors.is_gpu(one.device)), None)
        if self.gpu is not None:
            with torch.cuda.device(self.gpu):
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("tensors cannot be saved during a CUDA graph capture")
        if torch.cuda.is_initialized() and any(one.is_cpu and one.is_pinned() for one in tensors.values()):
            # The host reads these itself, and a copy into one may still be queued.
            torch.cuda.current_stream(self.gpu).synchronize()
        self.memory = [_bytes_of(one if one.device == self.gpu else one.cpu()) for one in tensors.values()]

    def take_snapshot(self, pinned: bool) -> None:
        def copy(memory: torch.Tensor) -> torch.Tensor:
            if not (pinned and memory.is_cuda):
                return memory.clone()
            return torch.empty_like(memory, device="cpu", pin_memory=True).copy_(memory, non_blocking=True)

        self.memory = [copy(memory) for memory in self.memory]

    def write(self, stream: torch.cuda.Stream | None) -> None:
        tensors = list(map(_torch_tensors.placed, self.described, self.memory))
        _weights.save(self.path, tensors, self.metadata, _torch_tensors.stream_of(stream))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # A lazy conjugate or negation has not reached the memory.
    values = tensor.detach().resolve_conj().resolve_neg()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def _check(tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuses what safetensors refuses, with the same types of exception."""
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of tensors by name, not {type(tensors)}")
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not a string")
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is not a tensor but {type(tensor)}")
        if tensor.layout != torch.strided:
            raise ValueError(f"tensor {name!r} is sparse: call .to_dense() first")
        if not tensor.is_contiguous():
            raise ValueError(f"tensor {name!r} is not contiguous: call .contiguous() first")
    places = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.numel() * tensor.element_size(), name)
        for name, tensor in tensors.items()
        if tensor.numel() and tensor.data_ptr()
    )
    for (device, start, size, first), (next_device, next_start, _, second) in itertools.pairwise(places):
        if device == next_device and next_start < start + size:
            raise RuntimeError(
                f"tensors {first!r} and {second!r} share memory, and would no longer once loaded: "
                "leave one out, or clone it"
            )
