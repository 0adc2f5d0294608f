"""Prints the seconds that each of several loads of a safetensors file onto GPU 0 takes."""

import sys
import time

import torch
from safetensors.torch import load_file


def main(path: str, loads: int) -> None:
    for _ in range(loads):
        start = time.perf_counter()
        tensors = load_file(path, device="cuda:0")
        torch.cuda.synchronize()
        print(time.perf_counter() - start)
        del tensors


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
