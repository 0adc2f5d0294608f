"""Compiling the C++ glue against the installed PyTorch, once for each version of either."""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ._library import Error

OLDEST, NEWEST = (2, 10), (2, 16)
SOURCES = Path(__file__).with_name("glue")
INTERFACE = "include/c10/cuda/CUDACachingAllocator.h"
PATIENCE = 300
"""The seconds that a build may take, and that a process waits for another's."""

# What `HAS_name` stands for in the interface, where that is not the name itself.
_SPELLINGS = {"shared_source": "std::shared_ptr<CUDAAllocator> allocator"}


@dataclasses.dataclass(frozen=True)
class PyTorch:
    """As much of an installed PyTorch as a build needs."""

    folder: Path
    version: str


def command(torch: PyTorch) -> list[str]:
    """The compiler's command line, but for the output."""
    _check_version(torch)
    interface = (torch.folder / INTERFACE).read_text()
    wanted = set(re.findall(r"#ifdef HAS_(\w+)", _source_text()))
    present = sorted(name for name in wanted if _SPELLINGS.get(name, name) in interface)
    headers = [torch.folder / "include", *_cuda_headers(torch.folder.parent)]
    return [
        *_compiler(),
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"),
        *(f"-DHAS_{name}" for name in present),
        *(word for folder in headers for word in ("-isystem", str(folder))),
        str(SOURCES / "entry.cpp"),
        *(f"-L{torch.folder / 'lib'}", "-lc10", "-lc10_cuda"),
    ]


@contextlib.contextmanager
def built(torch: PyTorch) -> Iterator[Path]:
    """The glue's library, from a cache if it is there. The file may go when the block ends."""
    _check_version(torch)
    name = f"glue-{_key(torch)}.so"
    folders = list(_cache_folders())
    for folder in folders:
        if _is_whole(folder / name):
            yield folder / name
            return
    words = command(torch)
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"{name}.lock").open("w") as lock:
                _take_turn(lock.fileno())
                if not _is_whole(folder / name):
                    _compile(words, folder / name)
        except OSError:
            continue
        yield folder / name
        return
    with tempfile.TemporaryDirectory(prefix="gpurt-") as scratch:
        _compile(words, Path(scratch, name))
        yield Path(scratch, name)


def _check_version(torch: PyTorch) -> None:
    release = tuple(map(int, re.findall(r"\d+", torch.version)[:2]))
    if not OLDEST <= release <= NEWEST:
        known = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise Error(f"PyTorch {torch.version} is not among the versions {known}")


def _source_text() -> str:
    return "".join(path.read_text() for path in sorted(SOURCES.iterdir()))


def _key(torch: PyTorch) -> str:
    """Stands for all that a build depends on. It holds no path, so a cache can move between machines."""
    sizes = [
        (torch.folder / "lib" / name).stat().st_size for name in ("libc10.so", "libc10_cuda.so")
    ]
    host = (os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"))
    parts = (torch.version, sizes, host, (torch.folder / INTERFACE).read_text(), _source_text())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for words in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(words[0]):
            return words
    raise Error(f"there is no C++ compiler {chosen[0] if chosen else 'on the PATH'}")


def _cuda_headers(packages: Path) -> list[Path]:
    """The runtime's headers that came with PyTorch, then others for the files which those lack."""
    nvcc = shutil.which("nvcc")
    toolkits = [
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parents[1],
        "/usr/local/cuda",
    ]
    folders = [
        *sorted(packages.glob("nvidia/cu*/include")),
        *(Path(toolkit, "include") for toolkit in toolkits if toolkit),
        *Path(sys.prefix).glob("targets/*/include"),
        packages / "triton/backends/nvidia/include",
        Path("/usr/include"),
    ]
    found = []
    for header in ("cuda_runtime_api.h", "crt/host_config.h"):
        folder = next((folder for folder in folders if (folder / header).is_file()), None)
        if folder is None:
            raise Error(f"CUDA's header {header} is missing: set CUDA_HOME, or install triton")
        found.append(folder)
    # Naming the compiler's own folder would change the order in which it is searched.
    return [folder for folder in dict.fromkeys(found) if folder != Path("/usr/include")]


def _cache_folders() -> Iterator[Path]:
    if chosen := os.environ.get("GPURT_CACHE_DIR"):
        yield Path(chosen).absolute()
    else:
        yield Path(
            os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpurt"
        ).absolute()
    # Anyone can make a folder of this name, and what is in it would be run.
    spare = Path(tempfile.gettempdir(), f"gpurt-{os.getuid()}")
    with contextlib.suppress(OSError):
        spare.mkdir(0o700, exist_ok=True)
        found = spare.lstat()
        if (
            stat.S_ISDIR(found.st_mode)
            and found.st_uid == os.getuid()
            and not found.st_mode & 0o022
        ):
            yield spare


def _take_turn(descriptor: int) -> None:
    """Waits for another process's build. The lock only saves work, and ends with its holder."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)
        except OSError:
            return  # This file system has no locks.


def _is_whole(library: Path) -> bool:
    """Whether the file ends in its own digest. Loading a library that was cut short kills the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _compile(words: list[str], library: Path) -> None:
    for left in library.parent.glob(".build-*"):
        with contextlib.suppress(OSError):
            if left.stat().st_mtime < time.time() - 2 * PATIENCE:
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=".build-", dir=library.parent) as scratch:
        output = Path(scratch, library.name)
        try:
            ended = subprocess.run([*words, "-o", output], capture_output=True, timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            raise Error(f"{words[0]} took more than {PATIENCE} seconds") from None
        if ended.returncode != 0:
            lines = ended.stderr.decode(errors="replace").splitlines()
            cause = next((line for line in lines if "error" in line), " ".join(lines[-1:]))
            raise Error(f"{words[0]} failed with status {ended.returncode}: {cause}")
        digest = hashlib.sha256(output.read_bytes()).digest()
        with output.open("ab") as file:
            file.write(digest)
        output.replace(library)
