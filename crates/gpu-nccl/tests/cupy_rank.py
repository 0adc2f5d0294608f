"""Rank 1 of 2, through CuPy's NCCL. It leaves the id, and its library's path, in the folder."""

import sys
from pathlib import Path

import cupy
import numpy
from cupy.cuda import nccl


def main(folder: Path) -> None:
    unique = nccl.get_unique_id()
    mapped = Path("/proc/self/maps").read_text().splitlines()
    library = next(line.split(maxsplit=5)[5] for line in mapped if "/libnccl.so" in line)
    (folder / "library").write_text(library)
    # Bytes in recent versions, and a tuple of signed numbers before.
    (folder / "draft").write_bytes(bytes(byte & 0xFF for byte in unique))
    (folder / "draft").rename(folder / "id")
    comm = nccl.NcclCommunicator(2, unique, 1)
    stream = cupy.cuda.Stream.null
    data = cupy.asarray(numpy.array([10, 20, 30], dtype=numpy.float32))
    address = data.data.ptr
    comm.allReduce(address, address, 3, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
    assert data.get().tolist() == [11, 22, 33]
    comm.recv(address, 3, nccl.NCCL_FLOAT32, 0, stream.ptr)
    assert data.get().tolist() == [7, 8, 9]
    comm.destroy()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
