"""Times the sleep and wake of a 15 GiB model beside torch_memory_saver, and prints JSON.

Each library has a new process, in which CUDA has started. After each wake a graph from before is replayed
and every byte is checked. The memory that comes back is measured by the driver.

"unchanged" is a second sleep of the same weights, and "retained" is that with torch_memory_saver told to
keep its host memory in between.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

LIBRARIES = ("gpurt", "torch_memory_saver")
PATIENCE = 300
"""The seconds that a library may take."""


def shapes(layers: int, scale: int) -> Iterator[tuple[int, ...]]:
    """Those of Llama 3.1 8B, which has 32 layers."""
    width, keys, inner, words = (length // scale for length in (4096, 1024, 14336, 128256))
    yield from ((words, width), (words, width), (width,))
    for _ in range(layers):
        yield from ((width, width), (keys, width), (keys, width), (width, width))
        yield from ((inner, width), (inner, width), (width, inner), (width,), (width,))


class Ours:
    def __init__(self) -> None:
        import gpurt

        gpurt.torch.install()
        self.library: Any = gpurt
        self.contents = "keep"

    def region(self) -> Any:
        return self.library.region("weights")

    def retain(self) -> None:
        self.contents = "unchanged"

    def sleep(self) -> None:
        self.library.sleep("weights", self.contents)

    def wake(self) -> None:
        self.library.wake("weights")


class Theirs:
    def __init__(self) -> None:
        from torch_memory_saver import torch_memory_saver

        torch_memory_saver.hook_mode = "torch"
        self.library = torch_memory_saver

    def region(self) -> Any:
        return self.library.region("weights", enable_cpu_backup=True)

    def retain(self) -> None:
        self.library.retain_cpu_backup = True

    def sleep(self) -> None:
        self.library.pause("weights")

    def wake(self) -> None:
        self.library.resume("weights")


def measure(options: argparse.Namespace) -> dict[str, float]:
    import torch

    library = Ours() if options.library == "gpurt" else Theirs()
    torch.cuda.synchronize()
    with library.region():
        weights = [
            torch.empty(shape, dtype=torch.int16, device="cuda")
            for shape in shapes(options.layers, options.scale)
        ]

    def randomize(tensors: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        random = torch.Generator("cuda").manual_seed(1)
        return (tensor.random_(-(1 << 15), 1 << 15, generator=random) for tensor in tensors)

    def step() -> torch.Tensor:
        return torch.stack([tensor.view(-1)[-1] for tensor in weights])

    list(randomize(iter(weights)))
    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def seconds_of(work: Callable[[], None]) -> tuple[float, int]:
        """With the bytes of the device that it has freed."""
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start, torch.cuda.mem_get_info()[0] - free

    def cycle() -> dict[str, float]:
        (sleep, returned), (wake, _) = seconds_of(library.sleep), seconds_of(library.wake)
        output.zero_()
        graph.replay()
        originals = randomize(torch.empty_like(tensor) for tensor in weights)
        if not (torch.equal(output, expected) and all(map(torch.equal, weights, originals))):
            sys.exit("the bytes differ after the wake")
        return {"sleep": sleep, "wake": wake, "returned": returned / sum(each.nbytes for each in weights)}

    first = cycle()
    library.retain()
    second, third = cycle(), cycle()
    # Only the third finds a host copy. Until then, telling a library to keep it changes nothing in a sleep.
    unchanged = third if options.library == "gpurt" else second
    returned = min(figures["returned"] for figures in (first, second, third))
    return first | {"unchanged": unchanged["sleep"], "retained": third["sleep"], "returned": returned}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=LIBRARIES, help="measure only this one, in this process")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--scale", type=int, default=1, help="divides each side of each tensor")
    options = parser.parse_args()
    if options.library:
        print(json.dumps(measure(options)), flush=True)
        # torch_memory_saver ends the process with an error when the interpreter frees its pool.
        os._exit(0)
    found = {}
    for library in LIBRARIES:
        command = [sys.executable, __file__, *sys.argv[1:], "--library", library]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=PATIENCE, check=False)
        if done.returncode:
            sys.exit(f"{library} has failed")
        found[library] = json.loads(done.stdout.splitlines()[-1])
    print(json.dumps(found))


if __name__ == "__main__":
    main()
