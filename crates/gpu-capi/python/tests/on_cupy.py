"""The real CuPy on a real GPU, within a limit of 2 GiB."""

import importlib.util
import os
import pickle
import unittest

import cupy

import gpurt

MIB = 1 << 20


def setUpModule() -> None:
    os.environ["GPURT_MEMORY_LIMIT"] = "2GiB"
    gpurt.cupy.install()


def filled(mib: int, value: int) -> cupy.ndarray:
    array = cupy.empty(mib * MIB, cupy.uint8)
    array.data.memset_async(value, array.nbytes)
    return array


class CuPy(unittest.TestCase):
    def tearDown(self) -> None:
        gpurt.trim()
        after = gpurt.statistics()
        self.assertEqual((after.held, after.blocks, after.bad_frees), (0, 0, 0))

    def test_arrays_come_from_the_heap(self) -> None:
        numbers, nothing = cupy.arange(MIB, dtype=cupy.int64), cupy.empty(0)
        self.assertEqual(gpurt.statistics().live, numbers.nbytes + nothing.nbytes)
        self.assertEqual(int((numbers * 2)[-1]), 2 * (MIB - 1))
        self.assertEqual(cupy.get_default_memory_pool().total_bytes(), 0)

    def test_streams_may_go_with_work_queued(self) -> None:
        ballast, copies = filled(512, 0), filled(100, 255).reshape(100, MIB)
        cupy.cuda.Device().synchronize()
        for value in range(100):
            with cupy.cuda.Stream(non_blocking=True):
                block = filled(1, value)
                ballast.data.memset_async(0, ballast.nbytes)
                copies[value].data.copy_from_device_async(block.data, MIB)
            del block
        cupy.cuda.Device().synchronize()
        found = copies.get()
        self.assertEqual([found.min(1).tolist(), found.max(1).tolist()], [list(range(100))] * 2)

    def test_out_of_memory_is_cupys_error_with_our_message(self) -> None:
        kept = filled(1024, 7)
        with self.assertRaisesRegex(cupy.cuda.memory.OutOfMemoryError, "1.50 GiB req") as caught:
            filled(1536, 0)
        self.assertEqual(str(pickle.loads(pickle.dumps(caught.exception))), str(caught.exception))
        self.assertEqual(int(kept[-1]), 7)
        del kept
        self.assertEqual(int(filled(1536, 9)[-1]), 9)

    def test_a_graph_may_use_arrays_but_not_make_them(self) -> None:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            count = filled(1, 0)
            count += 1
            stream.begin_capture()
            count += 1
            with self.assertRaisesRegex(gpurt.Error, "graph capture"):
                filled(1, 0)
            graph = stream.end_capture()
            graph.launch()
            graph.launch()
            self.assertEqual(int(count[-1]), 3)

    @unittest.skipUnless(importlib.util.find_spec("torch"), "needs PyTorch")
    def test_pytorch_shares_the_heap(self) -> None:
        import torch

        gpurt.torch.install()
        array = filled(1200, 5)
        self.assertEqual(torch.from_dlpack(array)[-1].item(), 5)
        del array
        # Both would not fit within the limit.
        self.assertEqual(torch.ones(1200 * MIB, dtype=torch.uint8, device="cuda")[-1].item(), 1)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                # PyTorch's own allocator serves a stream that another library is capturing.
                stream.begin_capture()
                try:
                    captured = torch.empty(1, device="cuda")
                finally:
                    stream.end_capture()
        self.assertEqual((gpurt.statistics().blocks, torch.cuda.memory_allocated()), (0, 512))
        del captured


if __name__ == "__main__":
    unittest.main()
