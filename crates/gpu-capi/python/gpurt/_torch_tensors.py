"""PyTorch's tensors in the terms of safetensors files."""

from __future__ import annotations

import torch

from . import _weights
from ._library import Error

_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
# Older versions of PyTorch lack some.
_TO_TORCH = {ours: getattr(torch, theirs) for ours, theirs in _NAMES.items() if hasattr(torch, theirs)}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


def shape_and_type(tensor: _weights.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    """What a file's tensor is in PyTorch."""
    if tensor.dtype not in _TO_TORCH:
        raise Error(f"tensor {tensor.name!r} is of type {tensor.dtype}, which this PyTorch lacks")
    shape = tensor.shape
    if any(length >> 63 for length in shape):
        raise Error(f"tensor {tensor.name!r} has a dimension that is too long for PyTorch")
    # The format counts values of four bits, and PyTorch counts pairs of them.
    if tensor.dtype == "F4":
        if shape[-1] % 2:
            raise Error(f"tensor {tensor.name!r} is of type F4, and its last dimension is odd")
        shape = (*shape[:-1], shape[-1] // 2)
    return shape, _TO_TORCH[tensor.dtype]


def describe(name: str, tensor: torch.Tensor) -> _weights.Tensor:
    """What a tensor is in a file. Its memory is left out."""
    if tensor.dtype not in _FROM_TORCH:
        raise ValueError(f"tensor {name!r} is of type {tensor.dtype}, which safetensors files lack")
    dtype, shape = _FROM_TORCH[tensor.dtype], tuple(tensor.shape)
    if dtype == "F4":
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return _weights.Tensor(name, dtype, shape, tensor.numel() * tensor.element_size())


def placed(description: _weights.Tensor, memory: torch.Tensor) -> _weights.Tensor:
    """The description with the memory of a contiguous tensor, which the caller must keep alive."""
    return description._replace(address=memory.data_ptr(), on_device=memory.is_cuda)


def is_gpu(device: torch.device) -> bool:
    """Whether the library can reach it. ROCm calls its devices `cuda` too."""
    return device.type == "cuda" and torch.version.cuda is not None


def stream_of(stream: torch.cuda.Stream | None) -> _weights.Stream:
    return _weights.NO_STREAM if stream is None else _weights.Stream(stream.device_index, stream.cuda_stream)
