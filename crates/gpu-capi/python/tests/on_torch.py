"""The full allocator under the real PyTorch on a real GPU, within a limit of 2 GiB."""

import collections
import ctypes
import os
import random
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gpu_case
import torch
import torch_basics
import torch_sleep
from gpu_case import LONG_WAIT, MIB, filled, load_kernels
from torch.cuda import _memory_viz

import gpurt


def setUpModule() -> None:
    os.environ["GPURT_MEMORY_LIMIT"] = "2GiB"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gpurt.torch.install()
    assert not torch.cuda.is_initialized()
    load_kernels()


class Basics(torch_basics.Basics):
    pass


class Regions(torch_sleep.Regions, torch_sleep.Graphs):
    pass


class Streams(gpu_case.Case):
    def test_memory_leaves_a_finished_stream_while_another_is_busy(self) -> None:
        finished, busy = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(finished):
            filled(256, 1)
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(LONG_WAIT)
        held = gpurt.statistics().held
        filled(256, 2)
        self.assertEqual(gpurt.statistics().held, held)

    def test_a_third_stream_does_not_get_what_the_freeing_stream_still_reads(self) -> None:
        owner, third, copy = torch.cuda.Stream(), torch.cuda.Stream(), filled(256, 0)
        with torch.cuda.stream(owner):
            block = filled(256, 1)
        torch.cuda.synchronize()
        torch.cuda._sleep(LONG_WAIT)
        copy.copy_(block)
        del block
        with torch.cuda.stream(third):
            filled(256, 2)
        torch.cuda.synchronize()
        self.assertTrue(copy.eq(1).all().item())

    def test_blocks_keep_their_contents_among_threads_and_busy_streams(self) -> None:
        def wrong_blocks(seed: int) -> int:
            choose, streams = random.Random(seed), [torch.cuda.Stream() for _ in range(3)]
            live, verdicts = [], []
            for step in range(600):
                with torch.cuda.stream(stream := choose.choice(streams)):
                    torch.cuda._sleep(choose.randrange(500_000))
                    size = choose.randrange(1, 1 << choose.randrange(8, 23))
                    live.append((torch.full((size,), step, device="cuda"), step, stream))
                    if len(live) > 8:
                        block, value, home = live.pop(choose.randrange(len(live)))
                        stream.wait_stream(home)
                        block.record_stream(stream)
                        torch.cuda._sleep(choose.randrange(500_000))
                        verdicts.append(block.ne(value).any())
                        del block
                if step % 200 == 199:
                    torch.cuda.empty_cache()
            torch.cuda.synchronize()
            return int(torch.stack(verdicts).sum())

        with ThreadPoolExecutor() as threads:
            self.assertEqual(list(threads.map(wrong_blocks, range(3))), [0, 0, 0])

    def test_an_external_stream_may_be_destroyed(self) -> None:
        driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self.assertEqual(driver.cuStreamCreate(ctypes.byref(handle), 1), 0)
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            self.assertEqual(filled(256, 5)[-1].item(), 5)
        self.assertEqual(driver.cuStreamDestroy_v2(handle), 0)
        torch.cuda.empty_cache()
        self.assertEqual(gpurt.statistics().held, self.before.held)


class Reports(gpu_case.Case):
    def test_the_snapshot_adds_up_to_the_statistics(self) -> None:
        blocks = [filled(64, 0) for _ in range(8)]
        del blocks[::2]
        blocks += [filled(192, 1), torch.empty(3, device="cuda")]  # The first is stitched.
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            blocks.append(filled(30, 2))
        sums: dict[str, int] = collections.Counter()
        live = set()
        for segment in torch.cuda.memory_snapshot():
            sums["reserved"] += segment["total_size"]
            for kind in ("allocated", "active", "requested"):
                sums[kind] += segment[f"{kind}_size"]
            live |= {it["address"] for it in segment["blocks"] if it["state"] == "active_allocated"}
        figures = torch.cuda.memory_stats()
        self.assertEqual(dict(sums), {kind: figures[f"{kind}_bytes.all.current"] for kind in sums})
        self.assertLessEqual({block.data_ptr() for block in blocks}, live)
        del blocks

    def test_history_has_both_allocators_blocks_in_order_with_stacks(self) -> None:
        pool = torch.cuda.MemPool()
        self.addCleanup(torch.cuda.memory._record_memory_history, None)
        torch.cuda.memory._record_memory_history(stacks="python")
        filled(3, 0)
        with torch.cuda.use_mem_pool(pool):
            filled(5, 0)
        kept = filled(7, 0)
        snapshot = torch.cuda.memory._snapshot()
        made = [entry for entry in snapshot["device_traces"][0] if entry["action"] == "alloc"]
        self.assertEqual([entry["size"] // MIB for entry in made], [3, 5, 7])
        blocks = {it["address"]: it for segment in snapshot["segments"] for it in segment["blocks"]}
        for recorded in (*made, blocks[kept.data_ptr()]):
            self.assertEqual(recorded["frames"][0]["name"], "filled")
        self.assertIn("<html", _memory_viz.trace_plot(snapshot))

    def test_undoing_the_history_keeps_each_block_in_a_segment(self) -> None:
        reserved = torch.cuda.memory_reserved()
        self.addCleanup(torch.cuda.memory._record_memory_history, None)
        torch.cuda.memory._record_memory_history(stacks="python")
        with torch.cuda.stream(torch.cuda.Stream()):
            blocks = [filled(64, 0) for _ in range(8)]
        del blocks[::2]
        torch.cuda.synchronize()
        blocks.append(filled(192, 1))  # It is stitched, from another stream's memory.
        del blocks
        torch.cuda.empty_cache()
        snapshot = torch.cuda.memory._snapshot()
        history = snapshot["device_traces"][0]
        self.assertEqual(history[-1]["action"], "segment_unmap")
        self.assertIn("empty_cache", [frame["name"] for frame in history[-1]["frames"]])
        held = [(it["address"], it["address"] + it["total_size"], 1) for it in snapshot["segments"]]
        for entry in reversed(history):
            start, end = entry["addr"], entry["addr"] + entry["size"]
            if entry["action"] == "segment_unmap":
                held.append((start, end, 1))
            inside = sum(sign * max(0, min(end, to) - max(start, at)) for at, to, sign in held)
            self.assertEqual(inside, entry["size"])
            if entry["action"] == "segment_map":
                held.append((start, end, -1))
        self.assertEqual(sum(sign * (to - at) for at, to, sign in held), reserved)

    def test_the_profiler_sees_memory(self) -> None:
        with torch.profiler.profile(profile_memory=True) as profile:
            kept = filled(9, 0)
        self.assertEqual(
            max(it.self_device_memory_usage for it in profile.key_averages()), kept.nbytes
        )

    def test_observers_hear_of_a_failure_once(self) -> None:
        heard: list[int] = []
        torch._C._cuda_attach_out_of_memory_observer(lambda _, size, *__: heard.append(size))
        failures = torch.cuda.memory_stats()["num_ooms"]
        for size in (3 << 30, 1 << 62):
            with self.assertRaisesRegex(torch.OutOfMemoryError, "^CUDA out of memory. Tried to"):
                torch.empty(size, dtype=torch.uint8, device="cuda")
        self.assertEqual(heard, [3 << 30, 1 << 62])
        self.assertEqual(torch.cuda.memory_stats()["num_ooms"], failures + 2)


def double_in_place(inbox: Any) -> None:
    inbox.get().mul_(2)
    torch.cuda.synchronize()


class BesidePyTorchsAllocator(gpu_case.Case):
    def test_a_graph_replays_and_its_capture_survives_frees(self) -> None:
        source, recorded, graph = filled(8, 1), filled(64, 0), torch.cuda.CUDAGraph()
        recorded.record_stream(torch.cuda.Stream())
        with torch.cuda.graph(graph):
            result = (source + 1) * 2
            del recorded
            torch.cuda.memory_stats()
        source.fill_(3)
        graph.replay()
        self.assertEqual(result[-1].item(), 8)
        self.assertEqual((gpurt.statistics().live - self.before.live) // MIB, 8)

    def test_a_pools_checkpoint_brings_back_its_blocks(self) -> None:
        pool, start = torch.cuda.MemPool(), torch.cuda.memory_allocated()
        with torch.cuda.use_mem_pool(pool):
            block = filled(20, 1)
        address, state = block.data_ptr(), torch._C._cuda_getCheckpointState(0, pool.id)
        del block
        storage = torch._C._construct_storage_from_data_pointer(
            address, torch.device("cuda:0"), 20 * MIB
        )
        torch._C._cuda_setCheckpointPoolState(0, state, [], [storage._cdata])
        self.assertTrue(torch._C._has_Standard_Deleter(storage._cdata))
        self.assertEqual(torch.cuda.memory_allocated(), start + 20 * MIB)
        del storage
        self.assertEqual(torch.cuda.memory_allocated(), start)

    def test_each_cache_is_emptied_when_the_other_runs_out(self) -> None:
        total, pool = torch.cuda.get_device_properties().total_memory, torch.cuda.MemPool()
        self.addCleanup(torch.cuda.set_per_process_memory_fraction, 1.0)
        allowed = torch.cuda.memory_reserved() + 600 * MIB
        torch.cuda.set_per_process_memory_fraction(allowed / total)
        torch.cuda.reset_peak_memory_stats()
        filled(400, 1)
        with torch.cuda.use_mem_pool(pool):
            filled(400, 2)
        pool = torch.cuda.MemPool()
        # While a pool is open, other threads' requests go to PyTorch's ordinary cache.
        with torch.cuda.use_mem_pool(pool), ThreadPoolExecutor() as other:
            torch.cuda.empty_cache()
            other.submit(lambda: filled(400, 3).shape).result()
        self.assertEqual(filled(400, 4)[-1].item(), 4)
        self.assertLessEqual(torch.cuda.max_memory_reserved(), allowed + 2 * MIB)

    def test_another_process_writes_to_a_shared_tensor(self) -> None:
        tensor, context = filled(4, 21), torch.multiprocessing.get_context("spawn")
        view, inbox = tensor[MIB:], context.SimpleQueue()
        child = context.Process(target=double_in_place, args=(inbox,), daemon=True)
        child.start()
        inbox.put(tensor)
        child.join(120)
        self.assertEqual((child.exitcode, view[-1].item()), (0, 42))

    def test_cudnn_may_try_its_algorithms(self) -> None:
        images, weights = (
            torch.ones(8, 16, 32, 32, device="cuda"),
            torch.ones(16, 16, 3, 3, device="cuda"),
        )
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            self.assertAlmostEqual(torch.conv2d(images, weights).mean().item(), 144, places=1)


if __name__ == "__main__":
    unittest.main()
