"""Regions: named GPU memory that sleeps and wakes at the same addresses."""

import contextlib
import ctypes
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Literal

from . import _heap
from ._library import OUT_OF_MEMORY, Error, check, load, take_failure

Contents = Literal["keep", "discard", "unchanged"]

# In the order of the GPURT_CONTENTS_ values.
_CONTENTS = ("keep", "discard", "unchanged")
_thread = threading.local()


class OutOfMemoryError(Error):
    """The device has no room for a wake, or the host for a sleep. Nothing is lost."""

    __module__ = "gpurt"


@dataclasses.dataclass(frozen=True)
class RegionStatistics:
    """What a region holds on all devices, in bytes unless said otherwise."""

    held: int
    """Device memory taken from the driver."""
    live: int
    """Allocated and not yet freed, as requested, whether or not it is asleep."""
    blocks: int
    """The number of live blocks."""
    host: int
    """Host memory that holds its contents."""
    asleep: bool
    """Whether it is asleep on any device."""


@contextlib.contextmanager
def region(name: str | None) -> Iterator[None]:
    """Puts the GPU memory that this thread allocates meanwhile in the region `name`.

    The region is made if it is new. `None` stands for no region, to step out of an outer one.
    """
    if not _heap.current_device and "gpurt.rmm" not in sys.modules:
        raise Error("call gpurt.torch.install(), or CuPy's or RMM's, before using a region")
    outer = getattr(_thread, "name", None)
    _use(None if name is None else _c_name(name))
    try:
        yield
    finally:
        _use(outer)


def sleep(name: str, contents: Contents = "keep") -> None:
    """Waits for the GPU, and gives the region's memory to the driver. Its tensors keep their addresses.

    "keep" saves the bytes on the host, and "discard" makes them zeros. "unchanged" also keeps the host's
    copy after the wake, so that the next such sleep copies nothing, and loses any write since.

    Nothing may use the tensors until the wake: that is an illegal access, which breaks the CUDA context.
    """
    _check(load().gpurt_region_sleep(_c_name(name), _c_contents(contents)))


def wake(name: str) -> None:
    """Brings the region back. After an `OutOfMemoryError` it is still asleep, and can be woken later."""
    _making_room(lambda: load().gpurt_region_wake(_c_name(name)))


def swap(sleeping: str, waking: str, contents: Contents = "keep") -> None:
    """Puts one region to sleep while another wakes. After an error, either may have succeeded."""
    arguments = _c_name(sleeping), _c_contents(contents), _c_name(waking)
    _making_room(lambda: load().gpurt_region_swap(*arguments))


def region_statistics(name: str) -> RegionStatistics:
    """The figures of a region."""
    words = (ctypes.c_uint64 * len(dataclasses.fields(RegionStatistics)))()
    check(load().gpurt_region_statistics(_c_name(name), words, ctypes.sizeof(words)))
    held, live, blocks, host, asleep = words
    return RegionStatistics(held, live, blocks, host, bool(asleep))


def _use(name: bytes | None) -> None:
    check(load().gpurt_region_use(name))
    _thread.name = name


def _making_room(call: Callable[[], int]) -> None:
    """The library trims its own caches, but cannot reach that of PyTorch's allocator."""
    status, torch = call(), sys.modules.get("torch")
    if status == OUT_OF_MEMORY and torch and torch.cuda.is_initialized():
        take_failure()
        torch.cuda.empty_cache()
        status = call()
    _check(status)


def _check(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise OutOfMemoryError(take_failure()[1])
    check(status)


def _c_name(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a region's name is a string, not {name!r}")
    if "\0" in name:
        raise ValueError(f"the region's name {name!r} holds a null character")
    return name.encode()


def _c_contents(contents: Contents) -> int:
    if contents not in _CONTENTS:
        raise ValueError(f"the contents must be one of {_CONTENTS}, not {contents!r}")
    return _CONTENTS.index(contents)
