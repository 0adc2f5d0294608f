"""The package on simulated devices, with stand-ins for the frameworks. `tests/python.sh` runs it."""

import ctypes
import gc
import importlib
import os
import pathlib
import pickle
import sys
import tempfile
import unittest
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any
from unittest import mock

import gpurt
from gpurt import _weights

MIB = 1 << 20
LIBRARY = ctypes.CDLL(os.environ["GPURT_CAPI_LIBRARY"])
STAND_IN = os.environ["TORCH_STAND_IN"]

streams = (c_size_t * 3)()
assert LIBRARY.gpurt_simulate(streams) == 0
FIRST, SECOND, CAPTURING = streams

call = ctypes.CDLL(STAND_IN).call
call.restype, call.argtypes = c_char_p, [c_void_p, c_size_t, c_size_t, c_size_t]


def plug_in(name: str, framework: mock.MagicMock) -> Any:
    """A fresh `gpurt.NAME` over a stand-in for its framework."""
    with mock.patch.dict(sys.modules, {name: framework}), mock.patch.dict(vars(gpurt)):
        return importlib.import_module(f"gpurt.{name}")


class Case(unittest.TestCase):
    def tearDown(self) -> None:
        gpurt._heap.current_device.clear()
        gpurt.trim(1)
        after = gpurt.statistics(1)
        self.assertEqual((after.held, after.blocks, after.bad_frees), (0, 0, 0))


class Regions(Case):
    def allocate(self, size: int) -> int:
        address: int = gpurt._library.load().gpurt_alloc(size, 1, FIRST)
        return address

    def free(self, *addresses: int) -> None:
        for address in addresses:
            gpurt._library.load().gpurt_free(address, 0, 1, FIRST)

    def test_regions_nest_and_end_with_an_error_too(self) -> None:
        with self.assertRaisesRegex(gpurt.Error, "install"), gpurt.region("outer"):
            pass
        gpurt._heap.current_device.append(lambda: 1)
        with gpurt.region("outer"):
            with self.assertRaises(KeyError), gpurt.region("inner"):
                blocks = [self.allocate(1)]
                raise KeyError
            with gpurt.region(None):
                blocks.append(self.allocate(2))
            blocks.append(self.allocate(3))
        blocks.append(self.allocate(4))
        live = [gpurt.region_statistics(name).live for name in ("inner", "outer")]
        self.assertEqual((live, gpurt.statistics(1).live), ([1, 3], 6))
        self.free(*blocks)

    def test_wrong_arguments_are_named(self) -> None:
        wrong: Any = 3
        with self.assertRaisesRegex(gpurt.Error, 'no region "wieghts"'):
            gpurt.wake("wieghts")
        with self.assertRaisesRegex(ValueError, "one of"):
            gpurt.swap("a", "b", wrong)
        with self.assertRaisesRegex(ValueError, "null character"):
            gpurt.sleep("a\0")
        with self.assertRaisesRegex(TypeError, "is a string"):
            gpurt.region_statistics(wrong)


class Heap(Case):
    def test_a_wrong_device_is_named(self) -> None:
        for device in (-1, 2, 1 << 32):
            with self.assertRaisesRegex(gpurt.Error, f"no device {device}"):
                gpurt.statistics(device)
        text: Any = "cuda:0"
        with self.assertRaisesRegex(TypeError, "by its number"):
            gpurt.trim(text)

    def test_a_snapshot_is_saved_or_the_path_is_named(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "heap.pickle")
            gpurt.save_snapshot(path)
            self.assertEqual(pickle.loads(path.read_bytes())["segments"], [])
            with self.assertRaisesRegex(gpurt.Error, "missing/heap"):
                gpurt.save_snapshot(f"{folder}/missing/heap")
            with self.assertRaisesRegex(ValueError, "null character"):
                gpurt.save_snapshot(f"{folder}/cut\0short")


class Weights(Case):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = pathlib.Path(folder.name, "model.safetensors")
        self.data = ctypes.create_string_buffer(os.urandom(MIB), MIB)
        self.tensor = _weights.Tensor("a\0é", "BF16", (512, 1024), MIB, ctypes.addressof(self.data))
        _weights.save(self.path, [self.tensor], {"k\0": "v"}, _weights.NO_STREAM)

    def test_a_file_comes_back_from_device_memory_as_it_was(self) -> None:
        library, before = gpurt._library.load(), self.path.read_bytes()
        self.assertEqual(before[-MIB:], self.data.raw)
        for stream in (FIRST, 0):
            block = library.gpurt_alloc(MIB, 1, stream)
            checkpoint = _weights.Checkpoint(self.path.parent)
            self.assertEqual(checkpoint.tensors, [self.tensor._replace(address=0)])
            on_device = [self.tensor._replace(address=block, on_device=True)]
            checkpoint.load(on_device, _weights.Stream(1, stream))
            self.path.unlink()
            _weights.save(self.path, on_device, {"k\0": "v"}, _weights.Stream(1, stream))
            library.gpurt_free(block, MIB, 1, stream)
            self.assertEqual(self.path.read_bytes(), before)

    def test_a_failure_is_raised_with_its_cause(self) -> None:
        with self.assertRaisesRegex(FileNotFoundError, "absent"):
            _weights.Checkpoint(self.path.with_name("absent"))
        on_device = [self.tensor._replace(on_device=True)]
        with self.assertRaisesRegex(gpurt.Error, "captur"):
            _weights.save(self.path, on_device, {}, _weights.Stream(0, CAPTURING))
        os.truncate(self.path, MIB)
        with self.assertRaisesRegex(gpurt.Error, "cut short"):
            _weights.Checkpoint(self.path)


class Torch(Case):
    def setUp(self) -> None:
        self.torch = mock.MagicMock(__version__="1.13", __file__="/missing/torch/__init__.py")
        self.torch._C.__file__ = STAND_IN
        self.torch.cuda.is_initialized.return_value = False
        self.torch.cuda.current_device.return_value = 1
        self.torch.cuda.CUDAGraph = type("CUDAGraph", (), {})
        self.plug_in = plug_in("torch", self.torch)
        self.allocator = self.torch.cuda.memory.CUDAPluggableAllocator

    def install(self) -> None:
        with self.assertWarnsRegex(RuntimeWarning, "PyTorch 1.13 is not among.*CUDA graphs"):
            self.plug_in.install()

    def hook(self, setter: str, a: int = 0, b: int = 0) -> str:
        (address,) = getattr(self.allocator.return_value.allocator(), setter).call_args.args
        return str(call(address, a, b, 0).decode())

    def allocate(self, size: int, device: int = 1, stream: int = FIRST) -> str:
        return str(call(LIBRARY[self.allocator.call_args.args[1]], size, device, stream).decode())

    def free(self, block: str) -> None:
        free = LIBRARY[self.allocator.call_args.args[2]]
        free(c_void_p(int(block)), c_size_t(0), 1, c_void_p(FIRST))

    def test_memory_is_counted_and_empty_cache_returns_it(self) -> None:
        self.install()
        self.plug_in.install()
        self.torch.cuda.memory.change_current_allocator.assert_called_once()
        self.assertEqual(self.allocate(0), "0")
        block = self.allocate(3 * MIB)
        found = gpurt.statistics()
        self.assertEqual((found.held, found.live, found.blocks), (4 * MIB, 3 * MIB, 1))
        self.free(block)
        self.hook("set_reset_fn")
        self.assertEqual(gpurt.statistics().held, 0)

    def test_statistics_reach_both_of_pytorchs_interfaces(self) -> None:
        self.install()
        self.torch._C._cuda_resetPeakMemoryStats(1)
        kept = self.allocate(1000)
        self.free(self.allocate(3 * MIB))
        for ask in (self.torch._C._cuda_memoryStats, self.torch._C._accelerator_getDeviceStats):
            allocated = ask(1)["allocated_bytes"]
            self.assertEqual(
                (allocated["all"]["current"], allocated["all"]["peak"]), (1024, 3 * MIB + 1024)
            )
            self.assertEqual(allocated["large_pool"]["current"], 0)
            self.assertEqual(ask(1)["reserved_bytes"]["all"]["current"], gpurt.statistics().held)
        self.free(kept)

    def test_record_stream_finds_the_device_and_ignores_foreign_memory(self) -> None:
        self.install()
        gpurt.statistics(0)
        block = self.allocate(2 * MIB)
        self.assertNotIn("Error", self.hook("set_record_stream_fn", 0x1000, SECOND))
        self.hook("set_record_stream_fn", int(block), SECOND)
        self.free(block)
        self.assertEqual(gpurt.statistics().pending, 2 * MIB)

    def test_failures_are_thrown_as_pytorchs_types(self) -> None:
        self.install()
        self.assertRegex(
            self.allocate(2 << 30), "^OutOfMemoryError: CUDA out of memory. .*2.00 GiB requested"
        )
        self.assertRegex(self.allocate(1, 0, CAPTURING), "^Error: .*graph capture")
        self.assertRegex(self.hook("set_begin_allocate_to_pool"), "^Error: CUDA graphs")
        with self.assertRaisesRegex(gpurt.Error, "CUDA graphs"):
            self.torch.cuda.CUDAGraph(keep_graph=True)
        self.free(self.allocate(MIB))

    def test_a_refused_install_changes_nothing(self) -> None:
        for owner, name, value, message in [
            (self.torch.version, "cuda", None, "without CUDA"),
            (self.torch.cuda, "is_initialized", lambda: True, "already used CUDA"),
            (self.torch._C, "__file__", os.environ["GPURT_CAPI_LIBRARY"], "lacks the symbol"),
            (self.torch._C, "__file__", "/missing.so", "cannot open .* /missing.so"),
        ]:
            with (
                mock.patch.object(owner, name, value),
                self.assertRaisesRegex(gpurt.Error, message),
            ):
                self.plug_in.install()
        self.torch.cuda.memory.change_current_allocator.assert_not_called()
        self.torch.cuda.CUDAGraph()

    def test_only_pytorchs_own_streams_are_attached(self) -> None:
        own = mock.Mock(stream_id=3, device_index=1, cuda_stream=SECOND)
        with self.assertRaisesRegex(gpurt.Error, "install"):
            self.plug_in.attach(own)
        self.install()
        self.plug_in.attach(own)
        with self.assertRaisesRegex(gpurt.Error, "external"):
            self.plug_in.attach(mock.Mock(stream_id=0x7000))


class CuPy(Case):
    def setUp(self) -> None:
        cupy = mock.MagicMock()
        cupy.cuda.memory.OutOfMemoryError = self.full = type("Full", (MemoryError,), {})
        self.stream = cupy.cuda.get_current_stream.return_value
        self.stream.ptr, self.stream.is_capturing.return_value = FIRST, False
        plug_in("cupy", cupy).install()
        self.allocate, self.free = cupy.cuda.PythonFunctionAllocator.call_args.args

    def test_a_block_goes_back_to_the_stream_that_it_came_from(self) -> None:
        block = self.allocate(MIB, 1)
        self.stream.ptr = SECOND
        self.free(block, 1)
        self.assertEqual(gpurt.statistics(1).pending, 0)

    def test_failures_have_their_types(self) -> None:
        with self.assertRaisesRegex(self.full, "2.00 GiB requested"):
            self.allocate(2 << 30, 1)
        with self.assertRaisesRegex(gpurt.Error, "no device 5"):
            self.allocate(1, 5)
        self.stream.is_capturing.return_value = True
        with self.assertRaisesRegex(gpurt.Error, "graph capture"):
            self.allocate(1, 1)

    def test_garbage_is_collected_before_giving_up(self) -> None:
        block = self.allocate(600 * MIB, 1)
        with mock.patch.object(gc, "collect", lambda: self.free(block, 1)):
            self.free(self.allocate(600 * MIB, 1), 1)


class Rmm(Case):
    def test_blocks_and_failures_reach_rmm(self) -> None:
        rmm, stream = mock.MagicMock(), mock.Mock(__cuda_stream__=lambda: (0, FIRST))
        module = plug_in("rmm", rmm)
        with self.assertRaisesRegex(gpurt.Error, "no device -1"):
            module.install(-1)
        module.install(1)
        resource = rmm.mr.CallbackMemoryResource
        rmm.mr.set_per_device_resource.assert_called_once_with(1, resource.return_value)
        allocate, free = resource.call_args.args
        block = allocate(MIB, stream)
        self.assertEqual((allocate(0, stream), gpurt.statistics(1).live), (0, MIB))
        with self.assertRaisesRegex(MemoryError, "2.00 GiB requested"):
            allocate(2 << 30, stream)
        free(block, MIB, stream)


if __name__ == "__main__":
    unittest.main()
