"""PyTorch's tensors over the memory of another process."""

from __future__ import annotations

import math
import sys

import torch

from . import _shared, _torch_tensors, _weights
from ._library import Error

# Attachments whose last tensor went during a graph capture, which a wait for the device would spoil.
_unused: list[int] = []


class _Attachment:
    """Detaches with its last reference. At exit the system does that sooner."""

    def __init__(self, handle: int) -> None:
        self._handle, self._is_exiting = handle, sys.is_finalizing

    def __del__(self) -> None:
        if not self._is_exiting():
            _detach(self._handle)


class _Bytes:
    """One tensor's memory. PyTorch keeps this alive for as long as any view of it."""

    def __init__(self, attachment: _Attachment, tensor: _weights.Tensor) -> None:
        self._attachment = attachment
        # PyTorch refuses memory that is marked read-only.
        data, shape = (tensor.address, False), (tensor.size,)
        self.__cuda_array_interface__ = {"shape": shape, "typestr": "|u1", "data": data, "version": 2}


def attach_weights(
    name: _weights.Path, *, timeout: float = 30.0, owner: int | None = None
) -> dict[str, torch.Tensor]:
    """Gives the tensors that `gpurt hold` has published under `name`, on its GPU and with no copy.

    They are mapped read-only, so a kernel that writes one breaks this process's CUDA context. They stay valid
    if the holder ends, and the memory is let go with the last of them. The holder must run as this user, or
    as the one whose id is `owner`, and answer within `timeout` seconds. A name that nobody has raises
    `FileNotFoundError`.
    """
    handle, number, tensors = _shared.attach(name, timeout, owner)
    attachment, device = _Attachment(handle), torch.device("cuda", number)
    return {tensor.name: _wrap(attachment, tensor, device) for tensor in tensors}


def _wrap(attachment: _Attachment, tensor: _weights.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.dtype == "F4" and not tensor.shape:
        raise Error(f"tensor {tensor.name!r} is of type F4, and has no dimension")
    shape, dtype = _torch_tensors.shape_and_type(tensor)
    if math.prod(shape) * dtype.itemsize != tensor.size:
        raise Error(f"tensor {tensor.name!r} has {tensor.size} bytes, which do not make the shape {shape}")
    if tensor.size == 0:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.as_tensor(_Bytes(attachment, tensor), device=device).view(dtype).view(shape)


def _detach(handle: int) -> None:
    _unused.append(handle)
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    # Another thread, or a collection of garbage on this one, may be here too.
    for _ in range(len(_unused)):
        try:
            handle = _unused.pop(0)
        except IndexError:
            return
        if not _shared.detach(handle):
            _unused.append(handle)
