"""Loading the C library, and turning its failures into exceptions."""

import ctypes
import functools
import os
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

OUT_OF_MEMORY = 1
NO_SUCH_FILE = 6

_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "gpurt_alloc": (c_void_p, [c_size_t, c_int, c_void_p]),
    "gpurt_free": (None, [c_void_p, c_size_t, c_int, c_void_p]),
    "gpurt_attach_stream": (c_int, [c_int, c_void_p]),
    "gpurt_trim": (c_int, [c_int]),
    "gpurt_statistics": (c_int, [c_int, c_void_p, c_size_t]),
    "gpurt_save_snapshot": (c_int, [c_int, c_char_p]),
    "gpurt_last_error": (c_char_p, []),
    "gpurt_take_last_status": (c_int, []),
    "gpurt_region_use": (c_int, [c_char_p]),
    "gpurt_region_sleep": (c_int, [c_char_p, c_int]),
    "gpurt_region_wake": (c_int, [c_char_p]),
    "gpurt_region_swap": (c_int, [c_char_p, c_int, c_char_p]),
    "gpurt_region_statistics": (c_int, [c_char_p, c_void_p, c_size_t]),
    "gpurt_tensor_statistics": (c_int, [c_int, c_void_p, c_size_t]),
    "gpurt_tensor_reset_peaks": (c_int, [c_int]),
    "gpurt_tensor_reset_totals": (c_int, [c_int]),
    "gpurt_torch_prepare": (c_int, [c_char_p]),
    "gpurt_weights_open": (c_int, [c_char_p, c_void_p, c_void_p]),
    "gpurt_weights_describe": (c_int, [c_void_p, c_size_t, c_void_p, c_size_t]),
    "gpurt_weights_load": (c_int, [c_void_p, c_void_p, c_size_t, c_size_t, c_int, c_void_p]),
    "gpurt_weights_save": (c_int, [c_char_p, c_char_p, c_void_p, c_size_t, c_size_t, c_int, c_void_p]),
    "gpurt_weights_close": (None, [c_void_p]),
}


class Error(RuntimeError):
    """A call failed or was refused. The message says why."""

    __module__ = "gpurt"


@functools.cache
def path() -> str:
    """The library's file."""
    if chosen := os.environ.get("GPURT_CAPI_LIBRARY"):
        return os.path.abspath(chosen)
    built = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_native.so")
    if not os.path.exists(built):
        raise Error("gpurt's library is not built: install with pip, or set GPURT_CAPI_LIBRARY")
    return built


@functools.cache
def load() -> ctypes.CDLL:
    """The library. Loading it does not start CUDA."""
    try:
        library = ctypes.CDLL(path())
        for name, (result, arguments) in _FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise Error(f"cannot use {path()} as gpurt's library: {error}") from error
    return library


def take_failure() -> tuple[int, str]:
    """The status and message of this thread's last failure."""
    message = load().gpurt_last_error() or b""
    return load().gpurt_take_last_status(), message.decode()


def check(status: int) -> None:
    """Raises the failure that a call's status stands for."""
    if status != 0:
        raise (FileNotFoundError if status == NO_SUCH_FILE else Error)(take_failure()[1])


def c_path(path: str | os.PathLike[str]) -> bytes:
    """A path as the library takes it."""
    name = os.fsencode(path)
    if b"\0" in name:
        raise ValueError(f"the path {path!r} holds a null character")
    return name
