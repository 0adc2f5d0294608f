"""The real PyTorch on a real GPU, within a limit of 2 GiB."""

import os
import pickle
import tempfile
import unittest

import torch
from torch.cuda import _memory_viz

import gpurt

MIB = 1 << 20
LONG_WAIT = 500_000_000  # In cycles.


def setUpModule() -> None:
    os.environ["GPURT_MEMORY_LIMIT"] = "2GiB"
    gpurt.torch.install()
    gpurt.torch.install()
    assert not torch.cuda.is_initialized()
    # Loading a kernel waits for the whole device, which would hide a missing order.
    filled(1, 1).clone().eq(1).all().item()
    torch.cuda._sleep(1)


def filled(mib: int, value: int) -> torch.Tensor:
    return torch.full((mib * MIB,), value, dtype=torch.uint8, device="cuda")


class Torch(unittest.TestCase):
    def setUp(self) -> None:
        torch.cuda.empty_cache()
        self.before = gpurt.statistics()

    def tearDown(self) -> None:
        # The random generator is what a half-begun capture would leave broken.
        self.assertLess(torch.rand(64, device="cuda").max().item(), 1)
        self.assertEqual(gpurt.statistics().bad_frees, 0)

    def test_empty_cache_returns_memory(self) -> None:
        block, nothing = filled(256, 3), filled(0, 0)
        self.assertEqual(gpurt.statistics().live, self.before.live + 256 * MIB)
        del block, nothing
        self.assertGreaterEqual(gpurt.statistics().held, 256 * MIB)
        torch.cuda.empty_cache()
        self.assertEqual(gpurt.statistics().held, self.before.held)

    def overwritten(self, record: bool) -> bool:
        """Whether a block freed while another stream has yet to read it is reused too early."""
        block, copy, reader = filled(64, 1), filled(64, 0), torch.cuda.Stream()
        reader.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(reader):
            torch.cuda._sleep(LONG_WAIT)
            copy.copy_(block)
        if record:
            block.record_stream(reader)
        del block
        filled(64, 2)
        torch.cuda.synchronize()
        return not copy.eq(1).all().item()

    def test_record_stream_prevents_a_race_that_happens_without_it(self) -> None:
        self.assertTrue(self.overwritten(record=False))
        self.assertFalse(self.overwritten(record=True))

    def test_an_attached_stream_gives_up_memory_while_busy(self) -> None:
        first, second, copy = torch.cuda.Stream(), torch.cuda.Stream(), filled(256, 0)
        gpurt.torch.attach(first)
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            block = filled(256, 1)
            torch.cuda._sleep(LONG_WAIT)
            copy.copy_(block)
            del block
        held = gpurt.statistics().held
        with torch.cuda.stream(second):
            filled(256, 2)
        self.assertEqual(gpurt.statistics().held, held)
        torch.cuda.synchronize()
        self.assertTrue(copy.eq(1).all().item())

    def test_only_pytorchs_own_streams_are_attached(self) -> None:
        gpurt.torch.attach(torch.cuda.default_stream())
        gpurt.torch.attach(torch.cuda.Stream(priority=-1))
        with self.assertRaisesRegex(gpurt.Error, "external stream"):
            gpurt.torch.attach(torch.cuda.ExternalStream(torch.cuda.Stream().cuda_stream))

    def test_out_of_memory_is_pytorchs_error_with_our_message(self) -> None:
        kept = filled(1024, 7)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "1.50 GiB requested.*GPURT_MEMORY"):
            filled(1536, 0)
        self.assertEqual(kept[-1].item(), 7)
        del kept
        self.assertEqual(filled(1536, 9)[-1].item(), 9)

    def test_out_of_memory_crosses_from_the_autograd_thread(self) -> None:
        weights = torch.ones(300 * MIB, device="cuda", requires_grad=True)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "out of device memory on device 0"):
            weights[0].backward()

    def test_graphs_are_refused(self) -> None:
        with self.assertRaisesRegex(gpurt.Error, "CUDA graphs do not work"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                filled(1, 0)
        self.assertEqual(torch.cuda.current_stream(), torch.cuda.default_stream())

    def test_private_pools_and_fractions_are_refused(self) -> None:
        with self.assertRaisesRegex(RuntimeError, "memory pools do not work"):
            torch._C._cuda_beginAllocateToPool(0, torch.cuda.graph_pool_handle())
        with self.assertRaisesRegex(RuntimeError, "GPURT_MEMORY_LIMIT"):
            torch.cuda.set_per_process_memory_fraction(0.5)

    def test_pytorchs_viewer_reads_a_snapshot(self) -> None:
        blocks = [filled(mib, mib) for mib in (1, 5, 9)]
        del blocks[1]
        with tempfile.NamedTemporaryFile() as file:
            gpurt.save_snapshot(file.name)
            snapshot = pickle.load(file)
        self.assertIn("total_allocated: 10.0MiB", _memory_viz.segsum(snapshot))
        self.assertIn("<html", _memory_viz.segment_plot(snapshot))


if __name__ == "__main__":
    unittest.main()
