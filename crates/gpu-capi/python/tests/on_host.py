"""The glue's cache and the launcher, with stand-ins for PyTorch and the compiler."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from gpurt import _glue

# It counts its runs, and writes half of its output before it looks whether it is to stall.
COMPILER = """#!/bin/sh
for output; do :; done
echo run >> "$HOME/runs"
printf half > "$output"
while [ -e "$HOME/stall" ]; do sleep 0.05; done
[ -z "$BROKEN" ] || { echo 'entry.cpp:1: error: planted' >&2; exit 1; }
sleep 0.2
printf ' and half' >> "$output"
"""
BUILD = """
import pathlib, sys
from gpurt import _glue
with _glue.built(_glue.PyTorch(pathlib.Path.home() / "torch", sys.argv[1])) as path:
    assert path.read_bytes().startswith(b"half and half")
    print(path.parent)
"""


class Case(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.home = Path(folder.name)
        self.environment = {"HOME": folder.name, "TMPDIR": folder.name, "PATH": os.environ["PATH"]}

    def write(self, name: str, text: str = "") -> Path:
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def start(self, *arguments: str, **variables: str) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [sys.executable, *arguments],
            env=self.environment | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def output(self, *arguments: str, **variables: str) -> str:
        return self.start(*arguments, **variables).communicate(timeout=60)[0].strip()


class Cache(Case):
    def setUp(self) -> None:
        super().setUp()
        for name in (_glue.INTERFACE, "lib/libc10.so", "lib/libc10_cuda.so"):
            self.write(f"torch/{name}")
        for name in ("cuda_runtime_api.h", "crt/host_config.h"):
            self.write(f"nvidia/cu13/include/{name}")
        self.environment["CXX"] = str(self.write("compiler", COMPILER))
        self.cache = self.home / ".cache/gpurt"

    def build(self, version: str = "2.11.0", **variables: str) -> str:
        return self.output("-c", BUILD, version, **variables)

    def runs(self) -> int:
        return (self.home / "runs").read_text().count("run")

    def test_many_ranks_build_once_for_each_version(self) -> None:
        ranks = [self.start("-c", BUILD, "2.11.0") for _ in range(8)]
        self.assertEqual(
            {rank.communicate(timeout=60)[0].strip() for rank in ranks}, {str(self.cache)}
        )
        self.assertEqual((self.build(CXX="missing"), self.runs()), (str(self.cache), 1))
        self.assertEqual((self.build("2.12.0+cu130"), self.runs()), (str(self.cache), 2))

    def test_a_killed_build_and_a_cut_file_are_built_again(self) -> None:
        stall, killed = self.write("stall"), self.start("-c", BUILD, "2.11.0")
        while not any(self.cache.glob(".build-*/*.so")) and killed.poll() is None:
            time.sleep(0.02)
        os.killpg(killed.pid, signal.SIGKILL)
        killed.communicate()
        stall.unlink()
        self.assertEqual((self.build(), self.runs()), (str(self.cache), 2))
        (library,) = self.cache.glob("*.so")
        library.write_bytes(library.read_bytes()[:-1])
        self.assertEqual((self.build(), self.runs()), (str(self.cache), 3))

    def test_a_cache_that_cannot_be_written_is_passed_over(self) -> None:
        # Permissions would not stop root.
        unusable, spare = str(self.write("file") / "cache"), self.home / f"gpurt-{os.getuid()}"
        self.assertEqual(self.build(GPURT_CACHE_DIR=unusable), str(spare))
        spare.chmod(0o777)
        passing = Path(self.build(GPURT_CACHE_DIR=unusable))
        self.assertEqual((passing.parent, passing.exists(), self.runs()), (self.home, False, 2))

    def test_each_obstacle_is_named(self) -> None:
        self.assertIn("Error: PyTorch 3.0.0 is not among", self.build("3.0.0"))
        self.assertIn("Error: there is no C++ compiler missing", self.build(CXX="missing"))
        self.assertIn("status 1: entry.cpp:1: error: planted", self.build(BROKEN="1"))
        self.assertEqual(list(self.cache.glob("*.so")), [])


class Launcher(Case):
    def setUp(self) -> None:
        super().setUp()
        # A PyTorch without CUDA, so the warning shows that the allocator was to be installed.
        self.write(
            "site/torch/__init__.py",
            "from unittest.mock import Mock\n"
            "__version__, version, UntypedStorage = 'stand-in', Mock(cuda=None), None",
        )
        self.write("site/sitecustomize.py", "print('customized', flush=True)")
        self.environment["PYTHONPATH"] = str(self.home / "site")

    def test_it_reaches_a_script_and_its_workers_and_keeps_their_arguments_and_site(self) -> None:
        self.write(
            "job.py",
            "import subprocess, sys\n"
            "print(sys.argv[1:], sys.flags.optimize, 'torch' in sys.modules, flush=True)\n"
            "import torch\n"
            "subprocess.run([sys.executable, '-c', 'import torch'])",
        )
        for words in (["-O", "-m", "gpurt", "job.py"], ["-Om", "gpurt", "-m", "job"]):
            printed = self.output(*words, "-m", "a b")
            self.assertIn("['-m', 'a b'] 1 False", printed)
            self.assertEqual(printed.count("stand-in is built without CUDA"), 2)
            self.assertEqual(printed.count("customized"), 3)

    def test_it_runs_a_command_and_passes_on_its_status(self) -> None:
        command = self.start("-m", "gpurt", "sh", "-c", "exit 7")
        command.communicate(timeout=60)
        self.assertEqual(command.returncode, 7)
        self.assertIn("no script or command 'missing.py'", self.output("-m", "gpurt", "missing.py"))
        self.assertIn("usage:", self.output("-m", "gpurt"))


if __name__ == "__main__":
    unittest.main()
