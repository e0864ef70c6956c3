"""A channels-last norm workload as JAX functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

import ridgeline.jax
from ridgeline._bench import timing
from ridgeline._bench.norms import GROUPS, NormWorkload


def operands_of(block: nn.Module, inputs: list[Tensor], grad: Tensor) -> tuple[Any, jax.Array]:
    """(scale, bias, x and any residual), and the output's gradient. They share PyTorch's memory."""
    tensors = [*block.parameters(), *(tensor.movedim(1, -1) for tensor in (*inputs, grad))]
    *operands, last = (jnp.from_dlpack(tensor.detach()) for tensor in tensors)
    return operands, last


def check_close(name: str, found: Any, expected: Any) -> None:
    tensors = jax.tree.map(lambda a: from_dlpack(a.astype(jnp.float32)), (found, expected))
    timing.check_close(name, zip(*map(jax.tree.leaves, tensors), strict=True))


def _fused(
    norm: NormWorkload, scale: Any, bias: Any, x: jax.Array, residual: jax.Array | None = None
) -> jax.Array:
    activation = None if norm.activation == "none" else norm.activation
    fused: dict[str, Any] = {"activation": activation, "residual": residual}
    if norm.op == "group":
        return ridgeline.jax.group_norm(x, GROUPS, scale, bias, **fused)
    if norm.op == "batch":
        return ridgeline.jax.batch_norm(x, scale, bias, **fused)[0]
    return ridgeline.jax.instance_norm(x, scale, bias, **fused)


def _plain(
    norm: NormWorkload, scale: Any, bias: Any, x: jax.Array, residual: jax.Array | None = None
) -> jax.Array:
    """With the variance as Flax takes it: less exact than ours, but in one pass with the mean."""
    channels = x.shape[-1]
    groups = GROUPS if norm.op == "group" else channels
    rows = x.astype(jnp.float32).reshape(1 if norm.op == "batch" else len(x), -1, channels)

    def group_mean(values: jax.Array) -> jax.Array:
        by_group = values.mean(1).reshape(len(rows), groups, -1).mean(2)
        return by_group.repeat(channels // groups, axis=1)[:, None]

    mean = group_mean(rows)
    factor = jax.lax.rsqrt(group_mean(rows * rows) - mean * mean + 1e-5) * scale
    z = ((rows - mean) * factor + bias).reshape(x.shape)
    z = z if residual is None else z + residual
    z = z if norm.activation == "none" else getattr(jax.nn, norm.activation)(z)
    return z.astype(x.dtype)


def phases(norm: NormWorkload, fused: bool) -> dict[str, Callable[[Any, jax.Array], Any]]:
    function = functools.partial(_fused if fused else _plain, norm)

    def forward(operands: Any, grad: jax.Array) -> jax.Array:
        return function(*operands)

    def step(operands: Any, grad: jax.Array) -> Any:
        output, pull_back = jax.vjp(function, *operands)
        # As in a model, the gradient arrives after the output is done. XLA chooses what to save.
        output, grad = jax.lax.optimization_barrier((output, grad))
        return output, pull_back(grad)

    return {"forward": _waiting(jax.jit(forward)), "step": _waiting(jax.jit(step))}


def _waiting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: jax.block_until_ready(function(*arguments))
