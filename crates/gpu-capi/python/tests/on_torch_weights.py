"""load_file and save_file beside safetensors' own. The tests that need a GPU are skipped without one."""

import gc
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import unittest
import weakref
from typing import Any
from unittest import mock

import safetensors
import safetensors.torch
import torch

import gpurt
from gpurt import _torch_load, _torch_tensors
from gpurt.torch import load_file, save_file, save_file_in_background

LONG_WAIT = 500_000_000  # In cycles.
Tensors = dict[str, torch.Tensor]


def noise(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    count = torch.Size(shape).numel()
    data = torch.randint(2 if dtype == torch.bool else 256, (8 * count + 8,), dtype=torch.uint8)
    return data.view(dtype)[:count].reshape(shape)


def contents(tensors: Tensors) -> dict[str, tuple[torch.dtype, torch.Size, bytes]]:
    def raw(tensor: torch.Tensor) -> bytes:
        return (
            tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes() if tensor.numel() else b""
        )

    return {name: (tensor.dtype, tensor.shape, raw(tensor)) for name, tensor in tensors.items()}


def is_known_to_safetensors(dtype: torch.dtype) -> bool:
    try:
        safetensors.torch.save({"x": noise((2,), dtype)})
    except (KeyError, safetensors.SafetensorError):
        return False
    return True


class OnHost(unittest.TestCase):
    device = "cpu"

    def setUp(self) -> None:
        torch.manual_seed(1)
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = pathlib.Path(folder.name)
        self.ours, self.theirs = self.folder / "ours", self.folder / "theirs"
        shapes = {"large": (1500, 1024), "scalar": (), "empty": (0, 3), "é\0\n": (1,)}
        self.model = {name: noise(shape, torch.bfloat16).to(self.device) for name, shape in shapes.items()}

    def assert_same(self, found: Tensors, expected: Tensors) -> None:
        # `assertEqual` would print megabytes.
        self.assertTrue(contents(found) == contents(expected), f"{list(found)} differ from {list(expected)}")

    def test_every_dtype_is_saved_and_loaded_as_safetensors_does(self) -> None:
        known = [dtype for dtype in _torch_tensors._FROM_TORCH if is_known_to_safetensors(dtype)]
        self.assertGreaterEqual(len(known), 12)
        on_host = {str(dtype): noise((3, 5), dtype) for dtype in known}
        tensors = self.model | {name: tensor.to(self.device) for name, tensor in on_host.items()}
        safetensors.torch.save_file(tensors, self.theirs, {"format": "pt"})
        save_file(tensors, self.ours, {"format": "pt"})
        self.assertTrue(self.ours.read_bytes() == self.theirs.read_bytes())
        # Several groups, as a large model has.
        with mock.patch.object(_torch_load, "_FIRST_GROUP", 16):
            loaded = load_file(self.theirs, device=self.device)
        self.assert_same(loaded, tensors)
        self.assert_same(safetensors.torch.load_file(self.ours), tensors)
        self.assertEqual({tensor.device.type for tensor in loaded.values()}, {self.device})

    def test_parameters_views_and_conjugates_are_saved_by_value(self) -> None:
        whole = torch.arange(12.0, device=self.device)
        number = torch.tensor([1 + 2j], device=self.device)
        views = {
            "first": whole[:4],
            "rest": whole[4:].view(2, 4),
            "conjugate": number.conj(),
            "host": torch.ones(2),
        }
        tensors = views | {"parameter": torch.nn.Parameter(whole.clone())}
        save_file(tensors, str(self.ours))
        self.assert_same(load_file(self.ours), tensors | {"conjugate": torch.tensor([1 - 2j])})

    def test_what_safetensors_refuses_is_refused_likewise(self) -> None:
        x = torch.ones(4, 4, device=self.device)
        cases: list[tuple[Any, Any, type[Exception]]] = [
            ([x], None, ValueError),
            ({"a": 1}, None, ValueError),
            ({"a": x.t()}, None, ValueError),
            ({"a": x.to_sparse()}, None, ValueError),
            ({"a": x, "b": x[1]}, None, RuntimeError),
            ({1: x}, None, TypeError),
            ({"a": x}, {"step": 1}, TypeError),
        ]
        for tensors, metadata, kind in cases:
            for save in (safetensors.torch.save_file, save_file, save_file_in_background):
                with self.assertRaises(kind):
                    save(tensors, self.ours, metadata)
        with self.assertRaisesRegex(ValueError, "complex128"):
            save_file({"a": x.to(torch.complex128)}, self.ours)
        self.assertEqual(os.listdir(self.folder), [])

    def test_a_sharded_folder_loads_and_a_bad_one_says_why(self) -> None:
        shards = {name: f"{index}.safetensors" for index, name in enumerate(self.model)}
        for name, shard in shards.items():
            save_file({name: self.model[name]}, self.folder / shard)
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        self.assert_same(load_file(self.folder, self.device), self.model)
        descriptors = len(os.listdir("/proc/self/fd"))
        load_file(self.folder, self.device)
        self.assertEqual(len(os.listdir("/proc/self/fd")), descriptors)
        os.truncate(self.folder / "0.safetensors", 1000)
        with self.assertRaisesRegex(gpurt.Error, "0.safetensors.*cut short"):
            load_file(self.folder, self.device)
        with self.assertRaises(FileNotFoundError):
            load_file(self.ours, self.device)

    def test_a_tensor_that_pytorch_cannot_hold_is_named(self) -> None:
        for dtype, shape, size in (("F6_E2M3", [4], 3), ("F4", [2, 1], 1), ("U8", [0, 1 << 63], 0)):
            header = json.dumps({"odd": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}).encode()
            self.ours.write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
            with self.assertRaisesRegex(gpurt.Error, "tensor 'odd'"):
                load_file(self.ours, self.device)

    def test_a_background_save_holds_the_values_at_its_call(self) -> None:
        for pinned in (False, True):
            weight = torch.zeros(1 << 22, device=self.device)
            self.hold_the_stream()
            weight += 1
            save = save_file_in_background({"weight": weight}, self.ours, pinned=pinned)
            weight += 1
            save.result()
            self.assertEqual(load_file(self.ours)["weight"].unique().tolist(), [1])

    def test_a_failed_background_save_is_raised_and_logged(self) -> None:
        with self.assertLogs("gpurt"), self.assertRaises(FileNotFoundError):
            save_file_in_background(self.model, self.folder / "absent" / "file").result()

    def test_both_work_while_the_interpreter_exits(self) -> None:
        save_file(self.model, self.theirs)
        script = (
            "import atexit, sys; from gpurt.torch import load_file, save_file_in_background as save;"
            "atexit.register(lambda: save(load_file(sys.argv[1], sys.argv[3]), sys.argv[2]))"
        )
        subprocess.run([sys.executable, "-c", script, self.theirs, self.ours, self.device], check=True)
        self.assert_same(load_file(self.ours, None), self.model)

    def test_a_failed_load_lets_go_of_its_tensors_at_once(self) -> None:
        save_file(self.model, self.ours)
        made, empty = [], torch.empty

        def cut_the_file(*arguments: Any, **options: Any) -> torch.Tensor:
            os.truncate(self.ours, 1000)
            tensor = empty(*arguments, **options)
            made.append(weakref.ref(tensor))
            return tensor

        gc.disable()
        self.addCleanup(gc.enable)
        with mock.patch.object(torch, "empty", cut_the_file), self.assertRaises(gpurt.Error):
            load_file(self.ours, self.device)
        self.assertEqual([tensor() is None for tensor in made], [True] * len(self.model))

    def test_a_path_that_ends_in_a_slash_makes_no_file(self) -> None:
        with self.assertRaises((OSError, gpurt.Error)):
            save_file(self.model, f"{self.ours}/")
        self.assertEqual(os.listdir(self.folder), [])

    def hold_the_stream(self) -> None:
        """The host has no stream."""


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class OnGpu(OnHost):
    device = "cuda"

    def hold_the_stream(self) -> None:
        torch.cuda._sleep(LONG_WAIT)

    def test_both_follow_the_current_stream(self) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            weight = torch.zeros(1 << 22, device="cuda")
            self.hold_the_stream()
            weight += 1
            save_file({"weight": weight}, self.ours)
            # The load gets this memory, while a write to it is still queued.
            self.hold_the_stream()
            weight += 1
            del weight
            loaded = load_file(self.ours, 0)["weight"]
        self.assertEqual(loaded.unique().tolist(), [1])

    def test_a_download_that_is_still_queued_is_saved(self) -> None:
        weight, pinned = torch.zeros(1 << 22, device="cuda"), torch.zeros(1 << 22, pin_memory=True)
        self.hold_the_stream()
        save_file({"weight": pinned.copy_(weight + 1, non_blocking=True)}, self.ours)
        self.assertEqual(load_file(self.ours)["weight"].unique().tolist(), [1])

    def test_a_load_keeps_no_memory_once_its_tensors_are_dropped(self) -> None:
        save_file(self.model, self.ours)
        before = torch.cuda.memory_allocated()
        load_file(self.ours, torch.device("cuda", 0))
        self.assertEqual(torch.cuda.memory_allocated(), before)


if __name__ == "__main__":
    unittest.main()
