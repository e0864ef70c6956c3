"""`ridgeline info`. It works with no framework installed."""

import contextlib
import ctypes
import importlib.metadata
import platform

from ridgeline._library import library_path


def _describe_build() -> str:
    describe = ctypes.CDLL(str(library_path("python"))).ridgeline_describe_build
    describe.restype = ctypes.c_char_p
    return str(describe().decode().rstrip())


def _describe_torch() -> str:
    try:
        torch = importlib.import_module("ridgeline._torch").torch
    except (ImportError, OSError) as error:
        return f"not usable ({error})"
    return f"{torch.__version__}, {'sees a GPU' if torch.cuda.is_available() else 'sees no GPU'}"


def _describe_installed(*distributions: str) -> str:
    """Without importing it: frameworks in one process can clash, and take the GPU's memory."""
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return "not installed"


def _describe_jax_binding() -> str:
    try:
        version = ctypes.CDLL(str(library_path("jax"))).ridgeline_jax_version
    except (ImportError, OSError) as error:
        return str(error)
    version.restype = ctypes.c_char_p
    return f"the binding was built with jaxlib {version().decode()}"


def run() -> None:
    print(_describe_build())
    print(f"Python: {platform.python_version()}")
    print(f"PyTorch: {_describe_torch()}")
    print(f"JAX: {_describe_installed('jax')} ({_describe_jax_binding()})")
    print(f"TensorFlow: {_describe_installed('tensorflow', 'tensorflow-cpu')}")
