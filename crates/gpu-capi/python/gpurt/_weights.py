"""The library's functions for safetensors files, with no framework."""

import ctypes
import json
import os
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from ._library import c_path, check, load

Path = str | os.PathLike[str]


class Tensor(NamedTuple):
    """A tensor in the format's terms, and its memory."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    address: int = 0
    on_device: bool = False


class Stream(NamedTuple):
    device: int
    handle: int


# For tensors that are all on the host.
NO_STREAM = Stream(-1, 0)


class _Weight(ctypes.Structure):
    _fields_ = (
        ("name", POINTER(c_char)),
        ("name_bytes", c_size_t),
        ("dtype", c_char_p),
        ("shape", POINTER(c_size_t)),
        ("dimensions", c_size_t),
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("on_device", c_int),
    )


def _array(tensors: Sequence[Tensor]) -> tuple["ctypes.Array[_Weight]", int, int]:
    """The three arguments that stand for `tensors`. The array keeps alive what it points to."""
    array = (_Weight * len(tensors))()
    for weight, tensor in zip(array, tensors, strict=True):
        name = tensor.name.encode()
        weight.name, weight.name_bytes = ctypes.create_string_buffer(name), len(name)
        weight.dtype = tensor.dtype.encode()
        weight.shape, weight.dimensions = (c_size_t * len(tensor.shape))(*tensor.shape), len(tensor.shape)
        weight.data, weight.bytes, weight.on_device = tensor.address, tensor.size, tensor.on_device
    return array, len(array), ctypes.sizeof(_Weight)


class Checkpoint:
    """An open file or sharded folder. It closes with its last reference, and so never during a load."""

    def __init__(self, path: Path) -> None:
        self._handle, count = c_void_p(), c_size_t()
        self._close = load().gpurt_weights_close
        check(load().gpurt_weights_open(c_path(path), byref(self._handle), byref(count)))
        self.tensors = [self._describe(index) for index in range(count.value)]

    def __del__(self) -> None:
        if self._handle:
            self._close(self._handle)

    def _describe(self, index: int) -> Tensor:
        found = _Weight()
        check(load().gpurt_weights_describe(self._handle, index, byref(found), ctypes.sizeof(found)))
        name, shape = found.name[: found.name_bytes], found.shape[: found.dimensions]
        return Tensor(name.decode(), found.dtype.decode(), tuple(shape), found.bytes)

    def load(self, tensors: Sequence[Tensor], stream: Stream) -> None:
        """Fills the memory of `tensors`, and blocks until the bytes have arrived."""
        check(load().gpurt_weights_load(self._handle, *_array(tensors), *stream))


def save(path: Path, tensors: Sequence[Tensor], metadata: Mapping[str, str], stream: Stream) -> None:
    """Blocks until the file is on the disk."""
    text = json.dumps(dict(metadata)).encode()
    check(load().gpurt_weights_save(c_path(path), text, *_array(tensors), *stream))
