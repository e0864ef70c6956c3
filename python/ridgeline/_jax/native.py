"""Loads the XLA handlers, if this JAX can take them, and calls them."""

import ctypes
import re
from collections.abc import Mapping
from typing import Any

from ridgeline._library import library_path

try:
    import jax
    import jaxlib
except ModuleNotFoundError as error:
    raise ImportError("ridgeline.jax needs JAX: pip install 'ridgeline[jax]'") from error

_OLDEST = "0.10.2"
_OPS = ("norm", "norm_grad", "weight_norm", "weight_norm_grad")

Arrays = dict[str, jax.Array]
"""A call's operands or results, by the names that the handlers know."""


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path("jax")))
    library.ridgeline_jax_version.restype = ctypes.c_char_p
    library.ridgeline_jax_handler.restype = ctypes.c_void_p
    library.ridgeline_jax_handler.argtypes = [ctypes.c_char_p, ctypes.c_bool]
    library.ridgeline_jax_mask_bytes.restype = ctypes.c_int64
    library.ridgeline_jax_mask_bytes.argtypes = [ctypes.c_int64, ctypes.c_int, ctypes.c_char_p]

    # A handler from newer headers would break the whole backend, and not just its own calls.
    needed = max(_OLDEST, library.ridgeline_jax_version().decode(), key=_release)
    for package in (jax, jaxlib):
        if _release(package.__version__) < _release(needed):
            raise ImportError(
                f"This build of Ridgeline needs {package.__name__} {needed} or later, found "
                f"{package.__version__}: pip install 'jax>={needed}'"
            )
    for op in _OPS:
        for platform in ("cpu", "CUDA"):
            handler = library.ridgeline_jax_handler(op.encode(), platform == "CUDA")
            jax.ffi.register_ffi_target(f"ridgeline_{op}", jax.ffi.pycapsule(handler), platform)
    return library


_library = _load()


def mask_bytes(x: jax.Array, activation: str) -> int | None:
    """What a norm with a residual saves for backward, if anything."""
    count = _library.ridgeline_jax_mask_bytes(x.size, x.dtype.itemsize, activation.encode())
    return None if count < 0 else count


def varying_as(arrays: Arrays, others: Arrays) -> Arrays:
    """Tells `shard_map` that the arrays differ between shards wherever one of the others does."""

    def axes_of(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    every = frozenset[Any]().union(*map(axes_of, others.values()))
    return {
        name: jax.lax.pcast(array, tuple(every - axes_of(array)), to="varying")
        for name, array in arrays.items()
    }


def call(op: str, operands: Arrays, results: Mapping[str, Any], **attributes: Any) -> Arrays:
    """`results` are anything with a shape and a dtype. Under `vmap` it runs once per element."""
    shapes = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results.values()]
    target = jax.ffi.ffi_call(f"ridgeline_{op}", shapes, vmap_method="sequential")
    arrays = target(*operands.values(), buffers=" ".join([*operands, *results]), **attributes)
    return varying_as(dict(zip(results, arrays, strict=True)), operands)
