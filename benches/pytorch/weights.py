"""Times loads and saves of a 6.2 GiB safetensors file beside other libraries, and prints JSON.

Every run is a new process, in which CUDA has started and the library has been imported. The libraries
take turns, each tensor is checked, and the median counts. A library that is not installed is left out.

The disk is that of TMPDIR. A cold run gets a new copy of the file, written by direct I/O, because a
sandbox may ignore a request to drop its cache.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

LOADERS = ("gpurt", "safetensors", "instanttensor", "fastsafetensors", "runai_model_streamer")
CASES = ("load-tmpfs", "load-cached", "load-cold", "save-tmpfs", "background")
PATIENCE = 300
"""The seconds that a run may take."""

# Importing PyTorch takes longer than most runs, so their processes are forked from one that has done only that.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["safetensors.torch"])

Figures = dict[str, float]


def work(*arguments: str) -> Figures:
    """One run, in a process of its own."""
    # Some libraries print.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.argv[1:] = arguments
    signal.alarm(PATIENCE)
    return importlib.import_module("weights_worker").main()


class Bench:
    def __init__(self, options: argparse.Namespace, memory: Path, disk: Path) -> None:
        self.options, self.memory, self.disk = options, memory, disk
        self.model = memory / "model.safetensors"

    def run(self, action: str, library: str, path: Path) -> Figures:
        size = "small" if self.options.small else "full"
        with ProcessPoolExecutor(1, PROCESSES) as pool:
            try:
                return pool.submit(work, action, library, str(path), self.options.device, size).result()
            except BrokenProcessPool:
                sys.exit(f"{action} by {library} has crashed or hangs")

    def rounds(self, one_round: Callable[[], Figures]) -> Figures:
        rounds = [one_round() for _ in range(self.options.rounds)]
        return {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}

    def loads(self, file: Callable[[], Path]) -> Figures:
        if not self.model.exists():
            self.run("save", "safetensors", self.model)
        found = [name for name in self.options.loaders if importlib.util.find_spec(name)]
        for name in sorted(set(self.options.loaders) - set(found)):
            print(f"skipped {name}: it is not installed", file=sys.stderr)
        return self.rounds(lambda: {name: self.run("load", name, file())["GB/s"] for name in found})

    def cold(self) -> Path:
        kind = subprocess.check_output(["stat", "-f", "-c", "%T", self.disk], text=True).strip()
        if kind == "tmpfs":
            sys.exit(f"{self.disk} is on tmpfs: set TMPDIR to a folder on a disk")
        path = self.disk / "model.safetensors"
        path.unlink(missing_ok=True)
        copy = ["dd", f"if={self.model}", f"of={path}", "bs=64M", "oflag=direct", "conv=fsync", "status=none"]
        subprocess.run(copy, check=True)
        return path

    def cached(self) -> Path:
        path = self.disk / "model.safetensors"
        with open(path if path.exists() else self.cold(), "rb", buffering=0) as file:
            while file.read(64 << 20):
                pass
        return path

    def save(self, action: str, library: str) -> Figures:
        path = self.memory / "saved.safetensors"
        figures = self.run(action, library, path)
        path.unlink()
        return figures

    def measure(self, case: str) -> Figures:
        if case == "background":
            return self.rounds(lambda: self.save("train", "gpurt"))
        if case == "save-tmpfs":
            return self.rounds(lambda: {name: self.save("save", name)["GB/s"] for name in LOADERS[:2]})
        return self.loads({"load-tmpfs": lambda: self.model, "load-cached": self.cached}.get(case, self.cold))


@contextlib.contextmanager
def folder_in(parent: str | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gpurt-weights-", dir=parent) as folder:
        yield Path(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=LOADERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--small", action="store_true", help="a tiny model, to check that everything runs")
    options = parser.parse_args()
    with folder_in("/dev/shm") as memory, folder_in(None) as disk:
        bench = Bench(options, memory, disk)
        print(json.dumps({case: bench.measure(case) for case in options.cases}))


if __name__ == "__main__":
    main()
