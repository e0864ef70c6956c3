"""Compiles the C++ ops against the installed TensorFlow, whose ABI differs from build to build."""

import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from ridgeline._library import library_path

OLDEST_TENSORFLOW = (2, 19)
_GET_A_COMPILER = (
    "Install g++ 12 or later (`apt install g++`, `dnf install gcc-c++` or "
    "`conda install -c conda-forge cxx-compiler`), or set CXX to a C++20 compiler."
)


def load() -> Any:
    """Registers the ops, and returns the module of their Python wrappers."""
    library = build()
    try:
        return tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise ImportError(
            f"TensorFlow {tf.__version__} cannot load Ridgeline's ops: {error.message}\n"
            f"Delete {library} to have them compiled again. {_GET_A_COMPILER}"
        ) from error


def build() -> Path:
    """Returns the compiled ops, from the cache if they are there."""
    if tuple(map(int, tf.__version__.split(".")[:2])) < OLDEST_TENSORFLOW:
        oldest = ".".join(map(str, OLDEST_TENSORFLOW))
        raise ImportError(
            f"ridgeline.tensorflow needs TensorFlow {oldest} or later, got {tf.__version__}. "
            f"Install it with `pip install 'tensorflow>={oldest}'`."
        )
    installed = library_path("python").parent
    arguments = _arguments(installed)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ridgeline").absolute()
    library = cache / f"tensorflow-{tf.__version__}-{_key(arguments, installed / 'source')}.so"
    try:
        if not library.exists():
            cache.mkdir(parents=True, exist_ok=True)
            # Renamed into place, so that a process that races this one never loads half a file.
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _compile([*arguments, "-o", f"{scratch}/ops.so"])
                os.replace(f"{scratch}/ops.so", library)
    except OSError as error:
        raise ImportError(
            f"Ridgeline cannot keep its TensorFlow ops in {cache}: {error}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return library


def _arguments(installed: Path) -> list[str]:
    flags = tf.sysconfig.get_compile_flags()
    if any(re.search(r"std=\w+\+\+2", flag) for flag in flags):
        standard = ["-DRIDGELINE_TENSORFLOW_IS_CXX20"]
    else:
        standard = ["-std=c++20"]
    return [
        *flags,
        *standard,
        # TensorFlow's inline code must match its release build's. No arithmetic is compiled here.
        *("-DNDEBUG", "-O1", "-w", "-fPIC", "-shared"),
        f"-I{installed / 'source'}",
        str(installed / "source" / "tensorflow" / "ops.cpp"),
        *tf.sysconfig.get_link_flags(),
        *(f"-L{installed}", "-lridgeline", "-Xlinker", f"-rpath={installed}"),
        # A function that this TensorFlow lacks fails the build, and never reaches the cache.
        "-Wl,--no-undefined",
    ]


def _key(arguments: list[str], sources: Path) -> str:
    """Leaves the compiler out, so that a filled cache serves a machine that has none."""
    build = (tf.version.GIT_VERSION, sorted(tf.sysconfig.get_build_info().items()), arguments)
    digest = hashlib.sha256(repr(build).encode())
    for path in sorted(sources.rglob("*")):
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(arguments: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    try:
        result = subprocess.run([*compiler, *arguments], capture_output=True, errors="replace")
    except OSError as error:
        raise ImportError(
            "ridgeline.tensorflow compiles its ops on first use, and cannot run the compiler "
            f"{compiler[0]!r}: {error.strerror}. {_GET_A_COMPILER}"
        ) from error
    if result.returncode != 0:
        failure = ImportError(
            f"{compiler[0]!r} could not compile Ridgeline's ops for TensorFlow {tf.__version__}. "
            f"{_GET_A_COMPILER} If you have one, install a TensorFlow that Ridgeline was tested "
            "with: `pip install 'tensorflow==2.22.*'`."
        )
        failure.add_note(f"{shlex.join(result.args)}\n{result.stderr[:4000]}")
        raise failure
