"""Weight norm of a v shaped (outer, slices, inner)."""

import dataclasses

import jax
import jax.numpy as jnp

from ridgeline._jax import native
from ridgeline._jax.derivatives import differentiable
from ridgeline._jax.native import Arrays
from ridgeline._jax.norm import wide_dtype


@dataclasses.dataclass(frozen=True)
class _WeightNorm:
    def forward(self, operands: Arrays) -> Arrays:
        v = operands["v"]
        norms = jax.ShapeDtypeStruct(operands["g"].shape, wide_dtype(v))
        return native.call("weight_norm", operands, {"output": v, "norms": norms})

    def backward(self, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        results = {f"grad_{name}": arrays[name] for name in wanted}
        return native.call("weight_norm_grad", arrays, results)

    def plain(self, operands: Arrays) -> jax.Array:
        v = operands["v"].astype(wide_dtype(operands["v"]))
        scale = operands["g"] * jax.lax.rsqrt(jnp.square(v).sum((0, 2)))
        return (v * scale[:, None]).astype(operands["v"].dtype)


@jax.jit
def scale_slices(v: jax.Array, g: jax.Array) -> jax.Array:
    return differentiable(_WeightNorm(), {"v": v, "g": g})["output"]
