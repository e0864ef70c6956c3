"""Work that has been asked for and not yet done, and what it can still take in.

Each call of a rewritten method has a list, `waiting`, of such work. It is done before any code that
is not known to be harmless.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ridgeline._accelerate import formulas, fusions, norms, rules, stock
from ridgeline._accelerate.norms import Reason
from ridgeline._accelerate.rules import Rule
from ridgeline._activation import NO_ACTIVATION, Activation
from ridgeline._norm import sync
from ridgeline._norm.options import GATES, GROUP
from ridgeline._norm.plain import with_bias_added
from ridgeline._row_norm.options import FLOATS
from ridgeline._torch import internals
from ridgeline._torch.errors import is_dense
from ridgeline._torch.modes import expects_pytorch_functions, in_users_mode, needs_grad

MOST_WAITING = 2
"""A block's last norm, and that of its shortcut."""

NEEDED = "its output is needed as it is"
OVERTAKEN = "other code runs before its output is used"
LEAVES = "its output leaves the method"
NEXT = "the {} that comes next cannot be fused"
NEXT_HAS_HOOKS = "the {} that comes next has hooks"
UNLIKE = "what is added to it differs in shape, dtype or layout, or is a second term"
SECOND_TERM = "it is the residual of another norm, or is added in place to another tensor"
OTHER_SLOPE = "this PReLU would change the dtype, or has other channels"
KEEPS_RESIDUAL = "this activation's backward would need the residual unchanged"

_WIDE_AND_NARROW = ({torch.float32, torch.float16}, {torch.float32, torch.bfloat16})


class Pending:
    """`layer(input + input_bias) * scale + shift + residual`, and perhaps more: see `fusions`.

    Without a layer it is a convolution's output, or if it has a residual, a *sum*.
    """

    # In the order of `Field` in pending.h.
    __slots__ = (
        *("activation", "axis", "dtype", "formula", "input", "input_bias", "layer", "owns_input"),
        *("residual", "result", "rule", "scale", "shared", "shift", "sum", "taken_by"),
    )

    def __init__(self, input: Any, input_bias: Any = None, residual: Any = None) -> None:
        self.input, self.input_bias, self.residual = input, input_bias, residual
        self.owns_input = False
        """Whether nothing else has seen the input, so that the C++ may overwrite it."""
        self.layer: Any = None
        self.rule: Any = None
        self.scale: Any = None
        self.shift: Any = None
        self.result: Tensor | None = None
        self.axis: int | None = None
        """That of the channels, once the input has been permuted."""

        # For a norm with a formula.
        self.formula: Any = None
        self.activation: Activation | None = None
        self.dtype: torch.dtype | None = None
        self.sum: Pending | None = None
        """The one that it normalises, whose first term is the input."""

        # For a sum.
        self.shared = False
        """Whether a variable still holds it, so that its norm must write it out."""
        self.taken_by: Pending | None = None


Waiting = list[Pending]


def is_sum(value: Any) -> bool:
    return type(value) is Pending and value.layer is None and value.residual is not None


def can_wait_as_sum(left: Any, right: Any) -> bool:
    return (
        type(left) is type(right) is Tensor
        and not (internals.in_compiled_code() or internals.is_tracing() or in_users_mode())
        and is_dense(left)
        and is_dense(right)
        and (left.shape, left.stride(), left.device) == (right.shape, right.stride(), right.device)
        and left.dtype in FLOATS
        and (left.dtype == right.dtype or {left.dtype, right.dtype} in _WIDE_AND_NARROW)
    )


def writes_statistics(waiting: Waiting) -> bool:
    """If not, no code can tell whether the work has been done."""
    return any(w.layer is not None and w.formula is None and w.rule.code != GROUP for w in waiting)


def finish(
    waiting: Waiting, work: Pending, reason: Reason, activation: Activation = NO_ACTIVATION
) -> Any:
    if work.taken_by is not None:
        result_of(waiting, work.taken_by, reason)
        return work.result
    waiting[:] = [other for other in waiting if other is not work]
    if work.formula is not None:
        output = fusions.run(work, reason)
    elif work.layer is not None:
        inputs = (work.input, work.input_bias, work.residual)
        output = norms.run(
            work.layer, work.rule, inputs, activation, reason, (work.scale, work.shift)
        )
    elif work.residual is not None:
        output = work.input + work.residual
    elif work.input_bias is not None:
        output = with_bias_added(work.input, work.input_bias, 1 if work.axis is None else work.axis)
    else:
        output = work.input
    for each in (work, work.sum or work):  # a variable may keep either for long
        each.input = each.input_bias = each.residual = each.scale = each.shift = each.taken_by = (
            None
        )
    work.sum = None
    return output


def result_of(waiting: Waiting, value: Any, reason: Reason) -> Any:
    if type(value) is not Pending:
        return value
    if value.result is None:
        value.result = finish(waiting, value, reason)
    return value.result


def finish_all(waiting: Waiting, reason: Reason) -> None:
    while waiting:
        result_of(waiting, waiting[0], reason)


def current(value: Any) -> Any:
    """The result, if the work has been done meanwhile."""
    return value.result if type(value) is Pending and value.result is not None else value


def obstacle_to(work: Pending, activation: Activation) -> str | None:
    layer, input, slope = work.layer, work.input, activation.slope
    if slope is not None and not (
        slope.dim() <= 1
        and slope.numel() in (1, input.shape[1])
        and slope.dtype in (input.dtype, torch.float32)
        and _autocast_dtype(input) == input.dtype
    ):
        return OTHER_SLOPE
    # Only a gate's backward does without the residual, which the model may yet overwrite.
    if work.residual is None or activation.code in GATES:
        return None
    operands = (input, work.residual, layer.weight, layer.bias, work.input_bias, slope)
    return KEEPS_RESIDUAL if needs_grad((*operands, work.scale, work.shift)) else None


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """Of an op that autocast runs in 16 bits."""
    device = input.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return input.dtype if input.dtype == torch.float64 else torch.get_autocast_dtype(device)
    return input.dtype


def _is_like_input(waiting: Waiting, work: Pending, other: Any) -> bool:
    return (
        type(other) in (Tensor, nn.Parameter, type(work.input))
        and is_dense(other)
        and (other.dtype, other.device) == (work.input.dtype, work.input.device)
        and not any(_may_be_statistics(other, each.layer, each.rule) for each in waiting)
    )


def _by_sample(input: Tensor) -> tuple[int, ...]:
    return (*input.shape[:2], *[1] * (input.dim() - 2))


def absorb_factor(waiting: Waiting, work: Pending, factor: Any) -> bool:
    """Takes in a scale after a norm."""
    if work.formula is not None:
        return not writes_statistics(waiting) and fusions.take_scale(work, factor)
    is_bare = work.layer is not None and work.scale is None and work.residual is None
    if (
        is_bare
        and work.rule.code == GROUP
        and _is_like_input(waiting, work, factor)
        and factor.shape == _by_sample(work.input)
    ):
        work.scale = factor
        return True
    return False


def absorb(waiting: Waiting, work: Pending, term: Any, in_place: bool = False) -> bool:
    """Takes in a shift or a residual after a norm, or an embedding of each sample before one."""
    if work.formula is not None:
        return not writes_statistics(waiting) and fusions.take_term(work, term, in_place)
    input = work.input
    if not _is_like_input(waiting, work, term):
        return False
    if work.layer is not None and work.residual is None and term.shape == input.shape:
        work.residual = term
        return True
    if term.shape != _by_sample(input):
        return False
    if work.scale is not None and work.shift is None and work.residual is None:
        work.shift = term
        return True
    has_bias = work.input_bias is not None and work.input_bias.dim() == 1
    if work.layer is None and work.axis is None and has_bias:
        work.input_bias = work.input_bias + term.flatten(1)
        return True
    return False


def may_withhold_bias(layer: Any, input: Any) -> bool:
    bias: Any = internals.parameters(layer).get("bias")
    return (
        type(bias) in (nn.Parameter, Tensor)
        and isinstance(input, Tensor)
        and norms.has_stored_parameters(layer)
        and input.dim() == len(layer.kernel_size) + 2
        and bias.dtype == layer.weight.dtype
        and not (internals.is_tracing() or in_users_mode())
        and not expects_pytorch_functions(input, layer.weight)
    )


def convolve_without_bias(layer: Any, input: Tensor) -> Tensor:
    if not layer.transposed:
        return getattr(layer, internals.CONVOLVE)(input, layer.weight, None)
    sizes = (layer.stride, layer.padding, layer.output_padding)
    transposed = getattr(functional, f"conv_transpose{input.dim() - 2}d")
    return transposed(input, layer.weight, None, *sizes, layer.groups, layer.dilation)


def _may_be_statistics(tensor: Tensor | None, norm: Any, rule: Rule) -> bool:
    """Whether it may be a view of a buffer that this norm is about to write."""
    if tensor is None or norm is None or rule.role != rules.NORM:
        return False
    if rule.code == GROUP or norm.running_mean is None:
        return False
    writes = norm.training or not norm.track_running_stats
    return writes and (tensor.numel() <= norm.num_features or 0 in tensor.stride())


def _commutes(norm: nn.Module, rule: Rule, work: Pending) -> bool:
    tensors = (work.input, work.residual, work.scale, work.shift)
    if work.formula is not None or any(_may_be_statistics(each, norm, rule) for each in tensors):
        return False
    if work.layer is None:
        return True
    # All ranks must keep one order, though only some may have hooks.
    if sync.synchronises(norm) and sync.synchronises(work.layer):
        return False
    theirs = [buffer for buffer in internals.buffers(work.layer).values() if buffer is not None]
    return not any(own is other for own in internals.buffers(norm).values() for other in theirs)


def make_way(waiting: Waiting, place: str, callee: Any, rule: Rule, value: Any) -> None:
    """Finishes the work that `callee(value)` may not overtake, save that of `value` itself."""
    input = value.input if type(value) is Pending else value
    if rule.role == rules.NORM:
        harmless = norms.fits(callee, rule, input)
    elif rule.role == rules.FORMULA:
        harmless = (
            not writes_statistics(waiting) and formulas.formula_for(callee, input) is not None
        )
    elif rule.role == rules.ACTIVATION:
        harmless = type(callee) is rule.owner and not getattr(callee, "inplace", False)
    else:
        harmless = (
            type(callee) in (*stock.CONVOLUTIONS, *stock.READERS) and rule is not rules.NO_RULE
        )
    harmless = harmless and isinstance(input, Tensor) and is_dense(input)
    others = [work for work in waiting if work is not value]
    for index, work in enumerate(others):
        if (
            not harmless
            or is_sum(work)
            or len(others) - index >= MOST_WAITING
            or _may_be_statistics(input, work.layer, work.rule)
            or (rule.role == rules.NORM and not _commutes(callee, rule, work))
        ):
            result_of(waiting, work, (place, OVERTAKEN, ""))
