"""Installs gpurt when PyTorch is imported, in each Python that has this folder on its path.

`python -m gpurt` puts the folder in PYTHONPATH, which workers inherit however they are started.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import warnings
from types import ModuleType


class _AfterTorch:
    """A finder that leaves finding PyTorch to the others, and adds a step to loading it."""

    asking = False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self.asking:
            return None
        self.asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.asking = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                load(module)
                if module.__name__ == "torch":
                    _install()

            setattr(spec.loader, "exec_module", load_and_install)
        return spec


def _install() -> None:
    # A job may start a Python that lacks gpurt, or whose PyTorch lacks CUDA. That must still run.
    try:
        importlib.import_module("gpurt._torch_install").install()
    except (ImportError, RuntimeError) as error:
        warnings.warn(f"gpurt is not in use in this process: {error}", RuntimeWarning, stacklevel=2)


def _run_the_hidden_one() -> None:
    """Runs the `sitecustomize` that Python would have found without this folder."""
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = folders[folders.index(here) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec(__name__, [it for it in later if it != here])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.meta_path.insert(0, _AfterTorch())
_run_the_hidden_one()
