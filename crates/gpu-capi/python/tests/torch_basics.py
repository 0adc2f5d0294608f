"""What holds under both the full allocator and the plug-in, within a limit of 2 GiB."""

import pickle
import tempfile

import gpu_case
import torch
from gpu_case import LONG_WAIT, MIB, filled
from torch.cuda import _memory_viz

import gpurt


class Basics(gpu_case.Case):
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

    def test_only_pytorchs_own_streams_are_attached(self) -> None:
        gpurt.torch.attach(torch.cuda.default_stream())
        gpurt.torch.attach(torch.cuda.Stream(priority=-1))
        with self.assertRaisesRegex(gpurt.Error, "external stream"):
            gpurt.torch.attach(torch.cuda.ExternalStream(torch.cuda.Stream().cuda_stream))

    def test_out_of_memory_is_pytorchs_error_with_our_message(self) -> None:
        kept = filled(1024, 7)
        with self.assertRaisesRegex(
            torch.OutOfMemoryError, "^CUDA out of memory. .*1.50 GiB requested.*GPURT_MEMORY"
        ):
            filled(1536, 0)
        self.assertEqual(kept[-1].item(), 7)
        del kept
        self.assertEqual(filled(1536, 9)[-1].item(), 9)

    def test_out_of_memory_crosses_from_the_autograd_thread(self) -> None:
        weights = torch.ones(300 * MIB, device="cuda", requires_grad=True)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "out of device memory on device 0"):
            weights[0].backward()

    def test_pytorchs_viewer_reads_a_snapshot(self) -> None:
        blocks = [filled(mib, mib) for mib in (1, 5, 9)]
        del blocks[1]
        with tempfile.NamedTemporaryFile() as file:
            gpurt.save_snapshot(file.name)
            snapshot = pickle.load(file)
        self.assertIn("total_allocated: 10.0MiB", _memory_viz.segsum(snapshot))
        self.assertIn("<html", _memory_viz.segment_plot(snapshot))

    def test_statistics_are_exact_through_both_interfaces(self) -> None:
        for module in (torch.cuda, torch.accelerator):
            module.reset_peak_memory_stats()
            start = module.memory_allocated()
            kept = torch.empty(1000, dtype=torch.uint8, device="cuda")
            filled(512, 0)
            self.assertEqual(module.memory_allocated(), start + 1024)
            self.assertEqual(module.max_memory_allocated(), start + 1024 + 512 * MIB)
            self.assertEqual(kept.data_ptr() % 512, 0)
            del kept
            reserved = module.memory_reserved()
            module.empty_cache()
            self.assertLessEqual(module.memory_reserved(), reserved - 480 * MIB)
            self.assertEqual(module.max_memory_reserved(), reserved)
        self.assertIn("Allocated memory", torch.cuda.memory_summary())
        torch.cuda.reset_accumulated_memory_stats()
        self.assertEqual(torch.cuda.memory_stats()["allocation.all.allocated"], 0)

    def test_the_memory_fraction_holds_until_it_is_lifted(self) -> None:
        total = torch.cuda.get_device_properties().total_memory
        self.addCleanup(torch.cuda.set_per_process_memory_fraction, 1.0)
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + 300 * MIB) / total
        )
        kept = filled(200, 1)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "memory fraction is the cause"):
            filled(200, 2)
        torch.cuda.set_per_process_memory_fraction(1.0)
        self.assertEqual((filled(200, 2) + kept)[-1].item(), 3)
