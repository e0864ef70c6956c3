"""The compiled half of the profiler, and the CUPTI libraries that it may load."""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

from ridgeline._library import library_path


def _load() -> Any:
    name = f"{__package__}.tracing"
    loader = importlib.machinery.ExtensionFileLoader(name, str(library_path("profiler")))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


native = _load()


@functools.cache
def cupti_paths() -> list[str]:
    """Those from NVIDIA's wheels, the newest first."""
    found = (
        path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libcupti.so.*")
    )
    return [str(path) for path in sorted(found, key=lambda path: path.name, reverse=True)]
