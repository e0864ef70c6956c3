"""Work that has been asked for and not yet done, and what it can still take in.

Each call of a rewritten method has a list, `waiting`, of such work. It is done before any code that
is not known to be harmless.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ridgeline._accelerate import norms, rules, stock
from ridgeline._accelerate.norms import Reason
from ridgeline._accelerate.rules import Rule
from ridgeline._activation import NO_ACTIVATION, Activation
from ridgeline._norm import sync
from ridgeline._norm.options import GATES, GROUP
from ridgeline._norm.plain import with_bias_added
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


class Pending:
    """`layer(input + input_bias) + residual`. A convolution's output waits without a layer."""

    # In the order of `Field` in pending.h.
    __slots__ = ("input", "input_bias", "layer", "owns_input", "residual", "result", "rule")

    def __init__(self, input: Any, input_bias: Any) -> None:
        self.input, self.input_bias = input, input_bias
        self.owns_input = False
        """Whether nothing else has seen the input, so that the C++ may overwrite it."""
        self.layer: Any = None
        self.rule: Any = None
        self.residual: Tensor | None = None
        self.result: Tensor | None = None


Waiting = list[Pending]


def finish(
    waiting: Waiting, work: Pending, reason: Reason, activation: Activation = NO_ACTIVATION
) -> Tensor:
    waiting[:] = [other for other in waiting if other is not work]
    inputs = (work.input, work.input_bias, work.residual)
    work.input = work.input_bias = work.residual = None  # a variable may keep `work` for long
    if work.layer is None:
        return inputs[0] if inputs[1] is None else with_bias_added(*inputs[:2])
    return norms.run(work.layer, work.rule, inputs, activation, reason)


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
    return KEEPS_RESIDUAL if needs_grad(operands) else None


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """Of an op that autocast runs in 16 bits."""
    device = input.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return input.dtype if input.dtype == torch.float64 else torch.get_autocast_dtype(device)
    return input.dtype


def absorb(waiting: Waiting, work: Pending, term: Any) -> bool:
    """Takes in a residual after a norm, or an embedding of each sample before one."""
    input = work.input
    if not (
        type(term) in (Tensor, nn.Parameter, type(input))
        and is_dense(term)
        and (term.dtype, term.device) == (input.dtype, input.device)
        and not any(_may_be_statistics(term, each.layer, each.rule) for each in waiting)
    ):
        return False
    if work.layer is not None and work.residual is None and term.shape == input.shape:
        work.residual = term
        return True
    by_sample = (*input.shape[:2], *[1] * (input.dim() - 2))
    has_bias = work.input_bias is not None and work.input_bias.dim() == 1
    if work.layer is None and has_bias and term.shape == by_sample:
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
    if tensor is None or norm is None or rule.code == GROUP or norm.running_mean is None:
        return False
    writes = norm.training or not norm.track_running_stats
    return writes and (tensor.numel() <= norm.num_features or 0 in tensor.stride())


def _commutes(norm: nn.Module, rule: Rule, work: Pending) -> bool:
    if any(_may_be_statistics(tensor, norm, rule) for tensor in (work.input, work.residual)):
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
            or len(others) - index >= MOST_WAITING
            or _may_be_statistics(input, work.layer, work.rule)
            or (rule.role == rules.NORM and not _commutes(callee, rule, work))
        ):
            result_of(waiting, work, (place, OVERTAKEN, ""))
