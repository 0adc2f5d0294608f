"""The plug-in under the real PyTorch on a real GPU."""

import os
import tempfile
import unittest
import warnings

import torch
import torch_basics
import torch_sleep
from gpu_case import filled, load_kernels

import gpurt


def setUpModule() -> None:
    with tempfile.TemporaryDirectory() as empty, warnings.catch_warnings(record=True) as warned:
        os.environ.update(GPURT_MEMORY_LIMIT="2GiB", GPURT_CACHE_DIR=empty, CXX="no-such-compiler")
        gpurt.torch.install()
        gpurt.torch.install()
    assert len(warned) == 1 and "no-such-compiler" in str(warned[0].message), warned
    assert not torch.cuda.is_initialized()
    load_kernels()


class PlugIn(torch_basics.Basics):
    def test_graphs_are_refused(self) -> None:
        with self.assertRaisesRegex(gpurt.Error, "CUDA graphs do not work"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                filled(1, 0)
        self.assertEqual(torch.cuda.current_stream(), torch.cuda.default_stream())

    def test_private_pools_are_refused(self) -> None:
        with self.assertRaisesRegex(RuntimeError, "memory pools do not work"):
            torch._C._cuda_beginAllocateToPool(0, torch.cuda.graph_pool_handle())


class Regions(torch_sleep.Regions):
    pass


if __name__ == "__main__":
    unittest.main()
