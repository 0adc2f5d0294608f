"""A script that names no allocator, for `python -m gpurt`. It fails unless its workers are on the heap."""

import sys

import torch


def work(_rank: int = 0) -> None:
    block = torch.ones(1 << 20, device="cuda")
    assert sys.modules["gpurt"].statistics().live == torch.cuda.memory_allocated() == block.nbytes


if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
    work()
