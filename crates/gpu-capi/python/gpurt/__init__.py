"""A lean GPU memory allocator for PyTorch, CuPy and RMM.

Call `gpurt.torch.install()`, `gpurt.cupy.install()` or `gpurt.rmm.install()` at the start of the
program. They share one heap on each device.
"""

import importlib
from typing import TYPE_CHECKING

from ._heap import Statistics, save_snapshot, statistics, trim
from ._library import Error
from ._regions import OutOfMemoryError, RegionStatistics, region, region_statistics, sleep, swap, wake

__version__ = "0.1.0"

__all__ = [
    "Error",
    "OutOfMemoryError",
    "RegionStatistics",
    "Statistics",
    "region",
    "region_statistics",
    "save_snapshot",
    "sleep",
    "statistics",
    "swap",
    "trim",
    "wake",
]

if TYPE_CHECKING:
    from . import cupy as cupy
    from . import rmm as rmm
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        # Each imports its framework, which may be absent.
        if name in ("cupy", "rmm", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
