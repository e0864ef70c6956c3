"""Layer, RMS and frozen batch norms of any class, recognised by what their `forward` computes.

What it computes may depend on its settings, on the input's dtype and rank, and on autocast. So a
module has a `Formula` for each kind of input that it has met. bindings/torch/eager/formula.cpp
reads them too.
"""

import dataclasses
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._accelerate import algebra, rules, stock
from ridgeline._accelerate.algebra import FROZEN
from ridgeline._accelerate.rules import Guard, Rule
from ridgeline._accelerate.symbols import UntraceableError
from ridgeline._accelerate.tracer import MISSING, Read, TensorKind, Tracer, stored
from ridgeline._norm.layer import Built
from ridgeline._row_norm.options import FLOATS, RMS, Options
from ridgeline._torch import internals
from ridgeline._torch.errors import is_dense
from ridgeline._torch.modes import (
    expects_pytorch_functions,
    in_users_mode,
    is_stand_in,
    needs_grad,
    needs_plain_ops,
)

FORMULAS = "_ridgeline_formulas"
"""The attribute of such a module that holds them, by `_key`."""

_PACK = 8
"""The GPU's fast kernels want a width that is a multiple of this."""
_LIKELY_RANKS = (3, 4, 5, 2)


@dataclasses.dataclass(eq=False)
class Formula:
    guards: list[Guard]
    reads: tuple[Read, ...]
    obstacle: str | None = None
    """Why there is none after all."""
    options: Any = None
    """Those of a row norm. A frozen one has the same, with `FROZEN` as its kind."""
    names: tuple[str | None, ...] = ()
    """As in `algebra.Match`."""
    sizes: tuple[int, ...] | None = None
    """Of the normalised axes, if the module insists on them."""
    has_single_op: bool = False
    facts: Any = None
    """As in `Rule`."""

    def parameters(self, module: nn.Module) -> list[Any]:
        found = (None if name is None else stored(module, name) for name in self.names)
        return [t if t is None or t.shape == self.sizes else t.reshape(self.sizes) for t in found]


def _recognise(tracer: Tracer, dtype: torch.dtype, rank: int) -> dict[str, Any]:
    result = tracer.run(dtype, rank)
    found = algebra.match(result.expression)
    if found is None or found.eps < 0 or result.axes != tuple(range(rank)):
        raise UntraceableError("has a formula that Ridgeline has no kernel for")
    axes, placements = found.axes, tracer.setting.placements
    sizes = next((sizes for _, sizes in placements), None)
    if placements - {(axes, sizes)} or axes != tuple(range(axes[0], axes[-1] + 1)):
        raise UntraceableError("has parameters on other axes than the ones that it normalises")
    whole_rows = (*(axis for axis in range(rank) if axis not in axes), *axes)
    if result.memory_order not in (None, None if found.kind == FROZEN else whole_rows):
        raise UntraceableError("returns an unusual layout")
    dtypes = {dtype, result.dtype, *(tracer.reads[name].dtype for name in found.names if name)}
    if not dtypes <= set(FLOATS) or (torch.float64 in dtypes and len(dtypes) > 1):
        raise UntraceableError("mixes float64 with other dtypes")

    if min(dtype.itemsize, result.dtype.itemsize) > 2 and tracer.setting.casts_to_16_bits:
        raise UntraceableError("rounds to 16 bits on the way")

    min_deviation = 0.0
    if found.least_length is not None:
        if (
            sizes is None
            or not math.isclose(found.length**2, math.prod(sizes), rel_tol=1e-14)
            or found.length < 0
        ):
            raise UntraceableError("scales to a length other than the root of the width")
        min_deviation = found.least_length / found.length
    options = Options(
        found.kind,
        axes[0],
        len(axes),
        found.eps,
        min_deviation,
        found.weight_offset,
        scale_offset=0.0,
        out_dtype=FLOATS.index(result.dtype),
        contiguous=result.memory_order is not None,
    )
    return {"options": options, "names": found.names, "sizes": sizes and tuple(sizes)}


def trace(module: nn.Module, dtype: torch.dtype, rank: int, autocast: str | None) -> Formula:
    """`autocast` is the input's type of device, if it is on there."""
    tracer = Tracer(module, autocast)
    try:
        facts = _recognise(tracer, dtype, rank)
    except UntraceableError as error:
        facts = {"obstacle": f"its forward {error}"}
    return Formula(
        tracer.guards,
        tuple(tracer.reads.items()),
        has_single_op=tracer.setting.has_single_op,
        **facts,
    )


def likely_formula(module: nn.Module) -> Formula:
    """For some likely input. It has an obstacle only if all do."""
    tensors = (*internals.parameters(module).values(), *internals.buffers(module).values())
    doubles = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    dtype = torch.float64 if doubles else torch.float32
    failures = []
    for rank in _LIKELY_RANKS:
        if (formula := trace(module, dtype, rank, None)).obstacle is None:
            return formula
        failures.append(formula)
    return min(failures, key=lambda failure: "number of axes" in str(failure.obstacle))


def is_candidate(module: nn.Module) -> bool:
    if isinstance(module, Built) or any(internals.children(module).values()):
        return False
    forward = inspect.getattr_static(type(module), "forward")
    is_pytorchs = str(getattr(forward, "__module__", "")).startswith("torch.")
    return not is_pytorchs or isinstance(module, (nn.LayerNorm, nn.RMSNorm))


def rule_for(kind: Any) -> Rule:
    return Rule(rules.FORMULA, stock.pinned(None, "forward", kind.forward), kind)


def _key(input: Tensor, autocasts: bool) -> int:
    return FLOATS.index(input.dtype) + 4 * input.is_cuda + 8 * autocasts + 16 * input.dim()


def _still_reads(module: nn.Module, name: str, expected: Any) -> bool:
    value = stored(module, name)
    if type(value) in (Tensor, nn.Parameter):
        return type(expected) is TensorKind and (value.dtype, value.shape) == expected
    return expected is MISSING or (type(value) is type(expected) and value == expected)


def _is_for_pytorch(module: nn.Module, input: Any) -> bool:
    return (
        rules.is_faster_plain(module, input)
        or not isinstance(input, Tensor)
        or needs_plain_ops()
        or rules.remembered(module, rules.WAS_IN_MODE, in_users_mode())
        or expects_pytorch_functions(input)
        or is_stand_in(input)
        or not is_dense(input)
        or input.dtype not in FLOATS
        or input.numel() == 0
        or (torch.is_grad_enabled() and input.is_inference())
    )


def formula_for(module: nn.Module, input: Any) -> Formula | None:
    """If the kernels can take the call. It may then wait, since it will not raise."""
    if _is_for_pytorch(module, input):
        return None
    device = input.device.type
    autocasts = torch.is_autocast_enabled(device)
    known, key = vars(module).setdefault(FORMULAS, {}), _key(input, autocasts)
    formula = known.get(key)
    if not (
        formula is not None
        and rules.guards_hold(formula.guards, module, "forward")
        and all(_still_reads(module, *read) for read in formula.reads)
    ):
        formula = known[key] = trace(
            module, input.dtype, input.dim(), device if autocasts else None
        )
        if (
            input.is_cuda
            and vars(module).get(rules.LARGE_ONLY)
            and math.prod(formula.sizes or ()) % _PACK
        ):
            formula.obstacle = formula.obstacle or "PyTorch's op is faster at this width"
    if formula.obstacle is not None:
        return None
    options = formula.options
    first, count = options.first_axis, options.axis_count
    # PyTorch's RMS norm returns a contiguous result, unless it takes the input for channels-last.
    if (
        options.kind == RMS
        and options.contiguous
        and input.dim() > 3
        and input.stride(first + count - 1) != 1
    ):
        return None
    tensors = [stored(module, name) for name in formula.names if name is not None]
    # A subclass would wrap the result in a view, which autograd lets no one write to.
    if options.kind == FROZEN and (
        type(input) not in (Tensor, nn.Parameter) or needs_grad(tensors)
    ):
        return None
    fits = formula.sizes in (None, input.shape[first : first + count]) and all(
        tensor.device == input.device for tensor in tensors
    )
    return formula if fits else None
