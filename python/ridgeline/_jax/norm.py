"""The three norms as one op: a group norm of an input shaped (samples, outer, channels, inner)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ridgeline._jax import native
from ridgeline._jax.derivatives import differentiable
from ridgeline._jax.native import Arrays

ACTIVATIONS: dict[str, Callable[[jax.Array, Any], jax.Array]] = {
    "none": lambda z, slope: z,
    "relu": lambda z, slope: jnp.where(z <= 0, 0, z),
    "leaky_relu": lambda z, slope: jnp.where(z <= 0, z * slope, z),
    "silu": lambda z, slope: jax.nn.silu(z),
    "gelu": lambda z, slope: jax.nn.gelu(z, approximate=False),
    "relu6": lambda z, slope: jax.nn.relu6(z),
    "hardswish": lambda z, slope: jax.nn.hard_swish(z),
    "prelu": lambda z, slope: jnp.where(z <= 0, z * slope, z),
}


def wide_dtype(x: jax.Array) -> Any:
    return jnp.promote_types(x.dtype, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Norm:
    groups: int
    eps: float
    activation: str
    negative_slope: float

    def forward(self, operands: Arrays) -> Arrays:
        def run(operands: Arrays) -> Arrays:
            x = operands["input"]
            statistic = jax.ShapeDtypeStruct((len(x), self.groups), wide_dtype(x))
            results = {"output": x, "mean": statistic, "variance": statistic}
            if mask is not None:
                results["mask"] = jax.ShapeDtypeStruct((mask,), jnp.uint8)
            return native.call("norm", operands, results, **dataclasses.asdict(self))

        adds = "residual" in operands
        mask = native.mask_bytes(operands["input"], self.activation) if adds else None
        return (
            _mapped_as_samples(run)(operands)
            if mask is None and "slope" not in operands
            else run(operands)
        )

    def backward(self, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        def run(arrays: Arrays) -> Arrays:
            results = {
                f"grad_{name}": arrays[name if name in arrays else "input"] for name in wanted
            }
            return native.call("norm_grad", arrays, results, **dataclasses.asdict(self))

        if "mask" in arrays or self.activation == "none":  # then the residual need not be kept
            arrays = {name: array for name, array in arrays.items() if name != "residual"}
        return (
            run(arrays)
            if "mask" in arrays or "slope" in arrays
            else _mapped_as_samples(run)(arrays)
        )

    def plain(self, operands: Arrays) -> jax.Array:
        x = operands["input"]
        wide = {name: array.astype(wide_dtype(x)) for name, array in operands.items()}
        by_channel = {
            name: array[..., None, :, None] for name, array in wide.items() if array.ndim < 4
        }
        grouped = (wide["input"] + by_channel.get("input_bias", 0)).reshape(
            *x.shape[:2], self.groups, -1
        )
        centred = grouped - grouped.mean((1, 3), keepdims=True)
        z = centred * jax.lax.rsqrt(jnp.square(centred).mean((1, 3), keepdims=True) + self.eps)
        z = z.reshape(x.shape) * by_channel.get("weight", 1) + by_channel.get("bias", 0)
        z += wide.get("residual", 0)
        slope = by_channel.get("slope", self.negative_slope)
        return ACTIVATIONS[self.activation](z, slope).astype(x.dtype)


def _mapped_as_samples(run: Callable[[Arrays], Arrays]) -> Callable[[Arrays], Arrays]:
    """Under `vmap`, the mapped axis joins the samples, and parameters become one per sample.

    A mask or a slope has no axis of samples, so calls with one do without this.
    """
    wrapped = jax.custom_batching.custom_vmap(run)

    @wrapped.def_vmap
    def _(count: int, mapped: list[dict[str, bool]], arrays: Arrays) -> tuple[Arrays, Any]:
        whole = {
            name: array if mapped[0][name] else jax.lax.broadcast(array, (count,))
            for name, array in arrays.items()
        }
        samples = whole["input"].shape[1]
        shared = {name: array.dtype for name, array in whole.items() if array.ndim == 2}
        for name in shared:
            row = whole[name][:, None].astype(wide_dtype(whole["input"]))
            whole[name] = jnp.repeat(row, samples, axis=1)
        joined = wrapped({name: jax.lax.collapse(array, 0, 2) for name, array in whole.items()})
        results = {name: a.reshape(count, samples, *a.shape[1:]) for name, a in joined.items()}
        for name, dtype in shared.items():
            if f"grad_{name}" in results:
                results[f"grad_{name}"] = results[f"grad_{name}"].sum(1).astype(dtype)
        return results, dict.fromkeys(results, True)

    return wrapped


@functools.partial(jax.jit, static_argnums=0)
def normalise(norm: Norm, operands: Arrays) -> jax.Array:
    return differentiable(norm, operands)["output"]


@functools.partial(jax.jit, static_argnums=0)
def normalise_batch(norm: Norm, operands: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
    results = differentiable(norm, operands)
    x = operands["input"]
    # With no channels there is still one group.
    mean, variance = (results[name][0, : x.shape[2]] for name in ("mean", "variance"))
    if "input_bias" in operands:  # only the derivative reads this, so XLA drops it otherwise
        x = x.astype(mean.dtype) + operands["input_bias"][:, None]
    return results["output"], *_moments_of(x, mean, variance)


@jax.custom_jvp
def _moments_of(x: jax.Array, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives the kernel's statistics a derivative, which costs nothing unless a loss uses them."""
    return mean, variance


@_moments_of.defjvp
def _(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[Any, Any]:
    mean, variance = _moments_of(*primals)
    step = tangents[0].astype(mean.dtype)
    centred = primals[0] - mean[:, None]
    return (mean, variance), (step.mean((0, 1, 3)), 2 * (centred * step).mean((0, 1, 3)))
