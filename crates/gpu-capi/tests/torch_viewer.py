"""PyTorch allocates through the library, and its viewer reads the heap's snapshot."""

import ctypes
import pickle
import sys
import tempfile

import torch
from torch.cuda import _memory_viz, memory

path = sys.argv[1]
memory.change_current_allocator(memory.CUDAPluggableAllocator(path, "gpurt_alloc", "gpurt_free"))
blocks = [torch.full((mib << 20,), mib, dtype=torch.uint8, device="cuda") for mib in (1, 5, 9)]
del blocks[1]
assert [block.max().item() for block in blocks] == [1, 9]

with tempfile.NamedTemporaryFile() as file:
    assert ctypes.CDLL(path).gpurt_save_snapshot(0, file.name.encode()) == 0
    snapshot = pickle.load(file)
summary = _memory_viz.segsum(snapshot)
assert "total_allocated: 10.0MiB" in summary, summary
assert "<html" in _memory_viz.segment_plot(snapshot)
