"""The real RMM on a real GPU."""

import unittest

import rmm
from rmm.pylibrmm.stream import Stream

import gpurt


class Rmm(unittest.TestCase):
    def setUp(self) -> None:
        gpurt.rmm.install()

    def test_buffers_are_on_the_heap_on_any_stream(self) -> None:
        content, stream = bytes(range(256)) * 4096, Stream()
        buffers = [rmm.DeviceBuffer.to_device(content), rmm.DeviceBuffer.to_device(content, stream)]
        self.assertEqual(gpurt.statistics().live, 2 * len(content))
        self.assertEqual([buffers[0].tobytes(), buffers[1].tobytes(stream)], [content] * 2)
        del buffers
        gpurt.trim()
        self.assertEqual((gpurt.statistics().held, gpurt.statistics().bad_frees), (0, 0))

    def test_running_out_is_a_memory_error(self) -> None:
        with self.assertRaisesRegex(MemoryError, "16.00 TiB requested"):
            rmm.DeviceBuffer(size=1 << 44)


if __name__ == "__main__":
    unittest.main()
