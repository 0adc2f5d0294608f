"""One timed and checked load or save for `weights.py`: ACTION LIBRARY PATH DEVICE SIZE."""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]
ACTION, LIBRARY, PATH, DEVICE, SIZE = sys.argv[1:]


def shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    """Those of Llama 3.2 3B, with one more layer to pass 6 GiB."""
    scale = 16 if SIZE == "small" else 1
    width, keys, inner, words = (length // scale for length in (3072, 1024, 8192, 128256))
    yield from {"embedding": (words, width), "norm": (width,)}.items()
    layer = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width)}
    layer |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    for index in range(29):
        yield from ((f"layers.{index}.{name}", shape) for name, shape in layer.items())
        yield from ((f"layers.{index}.norm{number}", (width,)) for number in (1, 2))


def model() -> Iterator[tuple[str, torch.Tensor]]:
    """The same random bits in every process."""
    random = torch.Generator(DEVICE).manual_seed(1)
    for name, shape in shapes():
        bits = torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, device=DEVICE, generator=random)
        yield name, bits.view(torch.bfloat16)


def check(tensors: Tensors, steps: int = 0) -> None:
    """Each step of training has added 1 to the bits."""
    if tensors.keys() != dict(shapes()).keys():
        sys.exit("the tensors' names differ")
    for name, expected in model():
        found = tensors[name]
        if (found.dtype, found.device) != (expected.dtype, expected.device):
            sys.exit(f"{name} is of {found.dtype} on {found.device}")
        if not torch.equal(found.view(torch.int16), expected.view(torch.int16) + steps):
            sys.exit(f"{name}: the bytes differ")


def seconds_of(work: Callable[[], Any]) -> tuple[float, Any]:
    def synchronize() -> None:
        if DEVICE != "cpu":
            torch.cuda.current_stream().synchronize()

    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - start, result


def load(library: Any) -> Tensors:
    """As each library's own documentation does it. The tensors outlive the file's handle."""
    if LIBRARY == "instanttensor":
        with library.safe_open(PATH, framework="pt", device=DEVICE) as file:
            tensors = dict(file.tensors())
    elif LIBRARY == "fastsafetensors":
        with library.fastsafe_open([PATH], device=DEVICE, nogds=True) as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    elif LIBRARY == "runai_model_streamer":
        with library.SafetensorsStreamer() as streamer:
            # Its buffers may be reused, which spares it an allocation for each tensor.
            streamer.stream_file(PATH, owned=False)
            tensors = {name: tensor.to(DEVICE, copy=True) for name, tensor in streamer.get_tensors()}
    else:
        tensors = library.load_file(PATH, device=DEVICE)
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    return tensors


def train(library: Any) -> dict[str, float]:
    """The time that a loop loses to each of two background saves, from the call until the file is whole."""
    weights, steps = dict(model()), 0
    batch = torch.ones(len(weights["norm"]), 4096, dtype=torch.bfloat16, device=DEVICE)
    matrix = torch.ones_like(weights["layers.0.up"])

    def step() -> None:
        nonlocal steps
        for _ in range(2 if SIZE == "small" else 64):
            torch.mm(matrix, batch)
        for weight in weights.values():
            weight.view(torch.int16).add_(1)
        steps += 1

    figures = {"blocking": seconds_of(lambda: library.save_file(weights, PATH))[0]}
    for name in ("first", "later"):
        usual, saved_at = statistics.median(seconds_of(step)[0] for _ in range(21)), steps
        call, saving = seconds_of(lambda: library.save_file_in_background(weights, f"{PATH}.next"))
        lost = 0.0
        while not saving.done():
            lost += seconds_of(step)[0] - usual
        saving.result()
        figures[name] = call + max(lost, 0)
        check(safetensors.torch.load_file(f"{PATH}.next", DEVICE), saved_at)
        os.unlink(f"{PATH}.next")
    return figures


def main() -> dict[str, float]:
    library = importlib.import_module(f"{LIBRARY}.torch" if LIBRARY in ("gpurt", "safetensors") else LIBRARY)
    torch.zeros(1, device=DEVICE).item()
    if ACTION == "train":
        return train(library)
    if ACTION == "load":
        seconds, tensors = seconds_of(lambda: load(library))
    else:
        tensors = dict(model())
        seconds, _ = seconds_of(lambda: library.save_file(tensors, PATH))
        tensors = safetensors.torch.load_file(PATH, DEVICE)
    check(tensors)
    return {"GB/s": sum(tensor.nbytes for tensor in tensors.values()) / seconds / 1e9}
