"""The full allocator: a subclass of PyTorch's own allocator class, in the C++ glue."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from . import _glue, _library
from ._library import Error


def install() -> None:
    """Builds and installs it. After an `Error`, nothing in PyTorch has changed."""
    try:
        # The glue leaves the library's functions for the loader to find.
        ctypes.CDLL(_library.path(), ctypes.RTLD_GLOBAL)
        with _glue.built(
            _glue.PyTorch(Path(torch.__file__).parent, str(torch.__version__))
        ) as path:
            glue = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(str(error)) from error
    glue.gpurt_glue_install.restype = ctypes.c_char_p
    if failure := glue.gpurt_glue_install():
        raise Error(failure.decode(errors="replace"))

    move, share = glue.gpurt_glue_move_for_sharing, torch.UntypedStorage._share_cuda_
    move.restype, move.argtypes = ctypes.c_char_p, [ctypes.c_void_p]

    @functools.wraps(share)
    def move_and_share(storage: torch.UntypedStorage, *arguments: Any, **options: Any) -> Any:
        if failure := move(storage._cdata):
            full = failure.startswith(b"CUDA out of memory")
            raise (torch.OutOfMemoryError if full else Error)(failure.decode(errors="replace"))
        return share(storage, *arguments, **options)

    setattr(torch.UntypedStorage, "_share_cuda_", move_and_share)
