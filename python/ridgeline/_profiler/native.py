"""The compiled half of the profiler, and the CUPTI libraries that it may load."""

import enum
import functools
import sys
from pathlib import Path

from ridgeline._library import load_module

native = load_module("profiler", f"{__package__}.tracing")


class Period(enum.IntEnum):
    """As in src/profiler/counts.h."""

    ALL = 0
    STEADY = 1


@functools.cache
def cupti_paths() -> list[str]:
    """Those from NVIDIA's wheels, the newest first."""
    found = (
        path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libcupti.so.*")
    )
    return [str(path) for path in sorted(found, key=lambda path: path.name, reverse=True)]
