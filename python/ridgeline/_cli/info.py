"""`ridgeline info`. It works with no framework installed."""

import ctypes
import importlib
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


def run() -> None:
    print(_describe_build())
    print(f"Python: {platform.python_version()}")
    print(f"PyTorch: {_describe_torch()}")
