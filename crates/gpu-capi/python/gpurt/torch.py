"""PyTorch on the gpurt heap, and its weights in safetensors files."""

# Under `python -m gpurt`, this import installs the allocator, and so must come before the others.
import torch

from . import _library, _torch_install
from ._library import Error
from ._torch_install import install
from ._torch_load import load_file
from ._torch_save import save_file, save_file_in_background
from ._torch_shared import attach_weights

__all__ = ["attach", "attach_weights", "install", "load_file", "save_file", "save_file_in_background"]


def attach(stream: torch.cuda.Stream) -> None:
    """Under the plug-in, lets other streams have this stream's freed memory once its work has run.

    The full allocator needs no such call. Do not attach a stream that runs or waits for
    collectives: others could then wait on it too.
    """
    if not _torch_install.installed:
        raise Error("call gpurt.torch.install() first")
    # The id of PyTorch's default stream is 0, those of its pool are odd, and others are addresses.
    if stream.stream_id != 0 and stream.stream_id % 2 == 0:
        raise Error("an external stream cannot be attached, since its owner may destroy it")
    _library.check(_library.load().gpurt_attach_stream(stream.device_index, stream.cuda_stream))
