"""Regions under the real PyTorch, within a limit of 2 GiB. `Graphs` needs the full allocator."""

import gpu_case
import torch
from gpu_case import LONG_WAIT, MIB, filled

import gpurt


def figures() -> tuple[int, int]:
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def holds(tensor: torch.Tensor, value: int) -> bool:
    return [bound.item() for bound in tensor.aminmax()] == [value, value]


class Regions(gpu_case.Case):
    def test_a_sleeping_tensor_leaves_the_statistics_and_comes_back(self) -> None:
        before = figures()
        with gpurt.region("statistics"):
            kept, freed, small = filled(64, 1), filled(32, 2), torch.ones(3, device="cuda")
        awake = figures()
        self.assertEqual(awake[0], before[0] + 96 * MIB + 512)
        self.assertEqual(awake[1], before[1] + gpurt.region_statistics("statistics").held)

        gpurt.sleep("statistics")
        self.assertEqual(figures(), before)
        with gpurt.region("statistics"), self.assertRaisesRegex(RuntimeError, "is asleep"):
            filled(1, 1)
        del freed
        self.assertEqual(figures(), before)
        gpurt.wake("statistics")
        self.assertEqual(figures()[0], awake[0] - 32 * MIB)
        self.assertTrue(holds(kept, 1) and small.tolist() == [1, 1, 1])
        self.assertEqual(gpurt.region_statistics("statistics").host, 0)

    def test_a_sleep_waits_for_every_stream(self) -> None:
        with gpurt.region("in flight"):
            cache = filled(16, 1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(LONG_WAIT // 4)
            cache.fill_(2)
        gpurt.sleep("in flight")
        gpurt.wake("in flight")
        self.assertTrue(holds(cache, 2))

    def test_the_limit_covers_the_heap_and_the_regions_that_are_awake(self) -> None:
        with gpurt.region("large"):
            large = filled(1200, 1)
        with self.assertRaises(torch.OutOfMemoryError):
            filled(1000, 2)
        gpurt.sleep("large", "discard")
        rival = filled(1000, 2)
        with self.assertRaisesRegex(gpurt.OutOfMemoryError, "GPURT_MEMORY_LIMIT"):
            gpurt.wake("large")
        self.assertTrue(gpurt.region_statistics("large").asleep)
        del rival
        gpurt.wake("large")
        self.assertTrue(holds(large, 0))


class Graphs(gpu_case.Case):
    def test_two_models_take_turns_with_no_second_capture(self) -> None:
        tokens, graphs, outputs = torch.arange(256, device="cuda"), {}, {}
        tables: dict[str, torch.Tensor] = {}
        for scale, name in enumerate(("first", "second"), 2):
            with gpurt.region(name):
                tables[name] = torch.arange(40 * MIB, device="cuda").mul_(scale)
            graphs[name] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[name]):
                outputs[name] = tables[name].index_select(0, tokens) + 1
                with self.assertRaisesRegex(gpurt.Error, "capture"):
                    gpurt.sleep(name)
        gpurt.sleep("second", "unchanged")
        for turn in range(4):
            (sleeping, waking), scale = [(("first", "second"), 3), (("second", "first"), 2)][turn % 2]
            gpurt.swap(sleeping, waking, "unchanged")
            tokens.add_(9 * MIB)
            graphs[waking].replay()
            self.assertTrue(torch.equal(outputs[waking], tokens * scale + 1))

        segments = torch.cuda.memory_snapshot()
        self.assertEqual(sum(each["total_size"] for each in segments), torch.cuda.memory_reserved())
        self.assertEqual(sum(each["allocated_size"] for each in segments), torch.cuda.memory_allocated())
        tables.clear()
        self.assertEqual([gpurt.region_statistics(name).host for name in graphs], [0, 0])
