"""attach_weights beside a real `gpurt hold`, on a GPU."""

import ctypes
import gc
import json
import pathlib
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable

import torch

import gpurt
from gpurt.torch import attach_weights, save_file

MIB = 1 << 20


def until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it did not come true"
        time.sleep(0.01)


class Held(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.name, model = pathlib.Path(folder.name, "name"), pathlib.Path(folder.name, "model.safetensors")
        self.tensors = {
            "weight": torch.randn(64, 32).to(torch.bfloat16),
            "large": torch.arange(32 * MIB),
            "mask\n": torch.tensor([True, False, True]),
            "scalar": torch.tensor(2.5),
            "empty": torch.empty(0, 3),
        }
        save_file(self.tensors, model)
        command = ["gpurt", "hold", str(model), "--name", str(self.name)]
        self.holder = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self.addCleanup(self.holder.wait)
        self.addCleanup(self.holder.kill)
        until(lambda: self.status().returncode == 0)

    def status(self) -> subprocess.CompletedProcess[bytes]:
        command = ["gpurt", "hold", "--status", str(self.name), "--json"]
        return subprocess.run(command, capture_output=True, check=False)

    def attached(self) -> int:
        return len(json.loads(self.status().stdout)["attached"])

    def test_the_tensors_are_right_and_outlive_a_killed_holder(self) -> None:
        found = attach_weights(self.name)
        self.assertEqual(self.attached(), 1)
        self.holder.kill()
        self.holder.wait()
        with self.assertRaisesRegex(FileNotFoundError, "stale"):
            attach_weights(self.name)
        self.assertEqual(found.keys(), self.tensors.keys())
        for name, tensor in self.tensors.items():
            self.assertTrue(found[name].is_cuda and found[name].dtype == tensor.dtype, name)
            self.assertTrue(torch.equal(found[name].cpu(), tensor), name)

        # A write would break the context, so the driver is asked instead: 1 is CU_MEM_ACCESS_FLAGS_PROT_READ.
        access, place = ctypes.c_uint64(), (ctypes.c_int * 2)(1, 0)
        address = ctypes.c_uint64(found["large"].data_ptr())
        self.assertEqual(ctypes.CDLL("libcuda.so.1").cuMemGetAccess(ctypes.byref(access), place, address), 0)
        self.assertEqual(access.value, 1)

        free = torch.cuda.mem_get_info()[0]
        del found
        until(lambda: torch.cuda.mem_get_info()[0] >= free + 256 * MIB)

    def test_a_view_keeps_the_attachment_and_a_capture_is_not_spoiled(self) -> None:
        with self.assertRaisesRegex(gpurt.Error, "not among"):
            attach_weights(self.name, owner=12345)
        row, other = attach_weights(self.name)["weight"][3], attach_weights(self.name)
        gc.collect()
        expected, graph = row * 2, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = row * 2
            del other
        graph.replay()
        self.assertTrue(torch.equal(doubled, expected))
        self.assertTrue(torch.equal(row.cpu(), self.tensors["weight"][3]))
        self.assertEqual(self.attached(), 2)
        del graph, row
        until(lambda: self.attached() == 0)

        self.holder.terminate()
        self.assertEqual((self.holder.wait(20), self.name.exists()), (0, False))


if __name__ == "__main__":
    unittest.main()
