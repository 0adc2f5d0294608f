"""Choosing between the full allocator and the plug-in."""

import warnings

import torch

from . import _heap, _library, _torch_full, _torch_plug_in
from ._library import Error

installed = False


def install() -> None:
    """Makes PyTorch take its CUDA memory from gpurt, for the life of the process.

    Call it before PyTorch first uses CUDA. It does not start CUDA, and a second call does nothing.
    The first call on a machine compiles a little C++. Where that cannot be done, it warns and
    installs a plug-in that lacks some of PyTorch's features.
    """
    global installed
    if installed:
        return
    if torch.version.cuda is None:
        raise Error(f"PyTorch {torch.__version__} is built without CUDA")
    if torch.cuda.is_initialized():
        raise Error("PyTorch has already used CUDA: call gpurt.torch.install() before that")

    _library.load()
    obstacle = None
    try:
        _torch_full.install()
    except Error as error:
        _torch_plug_in.install()
        obstacle = error
    _heap.current_device.append(torch.cuda.current_device)
    installed = True
    if obstacle:
        warnings.warn(
            f"gpurt is using its plug-in, since {obstacle}. These will not work: {_torch_plug_in.LACKS}.",
            RuntimeWarning,
            stacklevel=2,
        )
