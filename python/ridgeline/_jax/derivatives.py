"""Makes a differentiable function of a forward kernel, a backward kernel and a plain formula."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from ridgeline._jax.native import Arrays, varying_as


class Op(Protocol):
    """Hashable. Its results are "output" and whatever backward needs."""

    def forward(self, operands: Arrays) -> Arrays: ...

    def backward(self, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        """From the operands, the saved results and "grad_output", each wanted "grad_NAME"."""

    def plain(self, operands: Arrays) -> jax.Array: ...


def differentiable(op: Op, operands: Arrays) -> Arrays:
    """Only "output" carries a gradient."""
    # Under `shard_map`, the cast's transpose sums a shared parameter's gradient over the shards.
    return _apply(op, varying_as(operands, operands))


def _with_tangents_of(
    kernel: Callable[[Arrays], Arrays], formula: Callable[[Arrays], Arrays], arrays: Arrays
) -> Arrays:
    """Runs the kernel. Higher derivatives differentiate it, and get the formula's."""
    wrapped = jax.custom_jvp(kernel)

    @wrapped.defjvp
    def _(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        results = wrapped(*primals)
        zeros = {name: zero_from_primal(result) for name, result in results.items()}
        return results, zeros | jax.jvp(formula, primals, tangents)[1]

    return wrapped(arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(op: Op, operands: Arrays) -> Arrays:
    return op.forward(operands)


# The operands whose gradient is wanted, the other operands, and the saved results.
_Saved = tuple[Arrays, Arrays, Arrays]


def _forward(op: Op, primals: dict[str, Any]) -> tuple[Arrays, _Saved]:
    moving = {name: primal.value for name, primal in primals.items() if primal.perturbed}
    fixed = {name: primal.value for name, primal in primals.items() if not primal.perturbed}
    results = _with_tangents_of(op.forward, lambda each: {"output": op.plain(each)}, moving | fixed)
    saved = {name: result for name, result in results.items() if name != "output"}
    return results, (moving, fixed, saved)


def _backward(op: Op, state: _Saved, cotangents: dict[str, Any]) -> tuple[dict[str, Any]]:
    moving, fixed, saved = state
    names, wanted = [*moving, *fixed], tuple(moving)
    if isinstance(cotangents["output"], SymbolicZero):
        return (dict.fromkeys(names),)

    def formula(arrays: Arrays) -> Arrays:
        pull_back = jax.vjp(op.plain, {name: arrays[name] for name in names})[1]
        (gradients,) = pull_back(arrays["grad_output"])
        return {f"grad_{name}": gradients[name] for name in wanted}

    arrays = moving | fixed | saved | {"grad_output": cotangents["output"]}
    gradients = _with_tangents_of(lambda each: op.backward(each, wanted), formula, arrays)
    return ({name: gradients.get(f"grad_{name}") for name in names},)


_apply.defvjp(_forward, _backward, symbolic_zeros=True)
