"""Runs a program with PyTorch on the gpurt heap, in it and in every Python that it starts.

usage: python -m gpurt SCRIPT [ARGUMENT ...]
       python -m gpurt -m MODULE [ARGUMENT ...]
       python -m gpurt COMMAND [ARGUMENT ...]     such as torchrun
"""

import os
import shutil
import sys
from pathlib import Path


def _main(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, end="", file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("gpurt: Python's options -E, -I and -S would keep the allocator from the program")

    startup = str(Path(__file__).absolute().with_name("_startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [startup, os.environ.get("PYTHONPATH")])
    )
    first = arguments[0]
    if first.startswith("-") or os.path.exists(first):
        options = sys.orig_argv[1 : -len(arguments) - 1]
        # They end in the `-m` that named this package, which may have others before it, as in `-um`.
        if options and options[-1].endswith("m"):
            options[-1:] = [options[-1][:-1]] if options[-1] != "-m" else []
        os.execv(sys.executable, [sys.executable, *options, *arguments])
    beside_python = os.path.dirname(sys.executable)
    command = shutil.which(first, path=beside_python) or shutil.which(first)
    if command is None:
        sys.exit(f"gpurt: there is no script or command {first!r}")
    os.execv(command, arguments)


if __name__ == "__main__":
    _main(sys.argv[1:])
