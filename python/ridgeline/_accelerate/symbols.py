"""Stand-ins for tensors, which note what is computed from them, in which dtype and in which layout.

They know only the ops that norms are written with. Any other raises `UntraceableError`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.nn import functional

from ridgeline._accelerate import algebra
from ridgeline._accelerate.algebra import Axes, Expression
from ridgeline._row_norm.arguments import default_eps
from ridgeline._row_norm.options import FLOATS, LAYER, OP_NAMES, RMS
from ridgeline._torch import internals

AXIS_METHODS = ("movedim", "permute", "transpose")


class UntraceableError(Exception):
    """Its text completes "its forward ..."."""


def permutation(method: str, arguments: Sequence[Any], rank: int) -> list[int] | None:
    """What one of `AXIS_METHODS` does. None if its arguments are unusual or wrong."""
    if method == "permute" and len(arguments) == 1 and type(arguments[0]) in (list, tuple):
        arguments = arguments[0]
    if not all(type(axis) is int and -rank <= axis < rank for axis in arguments):
        return None
    given, order = [axis % rank for axis in arguments], list(range(rank))
    if method == "permute":
        return given if sorted(given) == order else None
    if method not in AXIS_METHODS or len(given) != 2:
        return None
    if method == "transpose":
        order[given[0]], order[given[1]] = given[1], given[0]
    else:
        order.insert(given[1], order.pop(given[0]))
    return order


@dataclasses.dataclass
class Setting:
    """What one trace's values share."""

    autocast_device: str | None
    placements: set[tuple[Axes, tuple[int, ...]]] = dataclasses.field(default_factory=set)
    """The input's axes that a parameter or a `normalized_shape` has met, with their sizes."""
    has_single_op: bool = False
    """Whether one of PyTorch's functions does the whole norm."""
    casts_to_16_bits: bool = False


def _refuse(*_: Any) -> NoReturn:
    raise UntraceableError("writes to a tensor, or looks at its values")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """Either computed from the input, and then it has `axes`, or from parameters alone."""

    expression: Expression
    dtype: torch.dtype
    setting: Setting
    axes: Axes | None = None
    """Which of the input's each of its own is."""
    sizes: tuple[int, ...] = ()
    """Of a parameter."""
    reduced: bool = False
    memory_order: Axes | None = None
    """The input's axes from the slowest on. None if it follows the input."""

    __bool__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __eq__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError(f"uses Tensor.{name}")

    def _with(self, **changes: Any) -> "Value":
        return dataclasses.replace(self, **changes)

    def _result_of(self, op: str, expression: Expression) -> "Value":
        device = self.setting.autocast_device
        widens = device is not None and internals.autocast_widens(op, device)
        dtype = torch.promote_types(self.dtype, torch.float32) if widens else self.dtype
        return self._with(expression=expression, dtype=dtype)

    def _input_axes(self, dims: int | Sequence[int]) -> Axes:
        if self.axes is None:
            raise UntraceableError("reduces or permutes a parameter")
        return tuple(self.axes[dim] for dim in ([dims] if isinstance(dims, int) else dims))

    def _combined(self, other: Any, combine: Callable[..., Expression]) -> "Value":
        if type(other) in (int, float):
            return self._with(expression=combine(self.expression, other))
        first, second = (self, other) if self.axes is not None else (other, self)
        if first.axes is not None and second.axes is None:
            dims = [i - len(second.sizes) for i, size in enumerate(second.sizes) if size != 1]
            if len(second.sizes) > len(first.axes):
                raise UntraceableError("broadcasts its input")
            sizes = tuple(second.sizes[dim] for dim in dims)
            self.setting.placements.add((first._input_axes(dims), sizes))
        elif (first.axes, first.sizes) != (second.axes, second.sizes):
            raise UntraceableError("combines tensors whose axes differ")
        elif first.reduced and not second.reduced:  # a result takes its first operand's layout
            first = second._with(memory_order=second.memory_order or second.axes)
        return first._with(
            expression=combine(self.expression, other.expression),
            dtype=torch.promote_types(self.dtype, other.dtype),
        )

    def add(self, other: Any) -> "Value":
        return self._combined(other, algebra.total)

    def sub(self, other: Any) -> "Value":
        return self._combined(other, lambda a, b: algebra.total(a, algebra.product(-1, b)))

    def mul(self, other: Any) -> "Value":
        return self._combined(other, algebra.product)

    def div(self, other: Any) -> "Value":
        return self._combined(other, lambda a, b: algebra.product(a, algebra.power(b, -1)))

    def pow(self, exponent: float) -> "Value":
        return self._result_of("pow.Tensor_Scalar", algebra.power(self.expression, exponent))

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__, __truediv__, __pow__ = sub, div, pow

    def __rtruediv__(self, number: float) -> "Value":
        return self._result_of("reciprocal", algebra.power(self.expression, -1)).mul(number)

    def square(self) -> "Value":
        return self.pow(2)

    def sqrt(self) -> "Value":
        return self._result_of("sqrt", algebra.power(self.expression, 0.5))

    def rsqrt(self) -> "Value":
        return self._result_of("rsqrt", algebra.power(self.expression, -0.5))

    def mean(self, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> "Value":
        if not keepdim:
            raise UntraceableError("takes a mean without keepdim")
        axes = tuple(sorted(self._input_axes(axis if dim is None else dim)))
        return self._with(expression=algebra.mean(self.expression, axes), reduced=True)

    def var(self, dim: Any, unbiased: bool = True, keepdim: bool = False, **rest: int) -> "Value":
        if rest.pop("correction", unbiased) != 0 or rest:
            raise UntraceableError("takes an unbiased variance")
        distance = self.sub(self.mean(dim, keepdim))
        return distance.mul(distance).mean(dim, keepdim)

    def to(self, dtype: Any) -> "Value":
        dtype = dtype.dtype if isinstance(dtype, Value) else dtype
        if dtype not in FLOATS:
            raise UntraceableError(f"converts a tensor to {dtype}")
        self.setting.casts_to_16_bits |= dtype.itemsize == 2 < self.dtype.itemsize
        return self._with(dtype=dtype)

    type = type_as = to

    def float(self) -> "Value":
        return self.to(torch.float32)

    def dim(self) -> int:
        return len(self.sizes if self.axes is None else self.axes)

    ndim = property(dim)

    def contiguous(self) -> "Value":
        return self._with(memory_order=self.axes)

    def _permuted(self, method: str, arguments: Sequence[Any]) -> "Value":
        if (order := permutation(method, arguments, self.dim())) is None:
            raise UntraceableError("needs an input with another number of axes")
        return self._with(axes=self._input_axes(order))

    def permute(self, *dims: Any) -> "Value":
        return self._permuted("permute", dims)

    def transpose(self, *dims: int) -> "Value":
        return self._permuted("transpose", dims)

    def movedim(self, *dims: int) -> "Value":
        return self._permuted("movedim", dims)

    def _reshaped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Value":
        """A parameter may gain and lose axes of size one."""
        if self.axes is not None:
            raise UntraceableError("reshapes or indexes its input")
        sizes = tuple(change(torch.empty(self.sizes, device="meta")).shape)
        if [size for size in sizes if size != 1] != [size for size in self.sizes if size != 1]:
            raise UntraceableError("reshapes or indexes a parameter")
        return self._with(sizes=sizes)

    def reshape(self, *sizes: Any) -> "Value":
        return self._reshaped(lambda tensor: tensor.reshape(*sizes))

    view = reshape

    def unsqueeze(self, dim: int) -> "Value":
        return self._reshaped(lambda tensor: tensor.unsqueeze(dim))

    def __getitem__(self, index: Any) -> "Value":
        items = index if isinstance(index, tuple) else (index,)
        if not all(item in (None, ..., slice(None)) for item in items):
            raise UntraceableError("indexes a tensor")
        return self._reshaped(lambda tensor: tensor[index])


def _row_norm(kind: int, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> Value:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    if len(sizes) > x.dim() or any(p is not None and p.sizes != sizes for p in (weight, bias)):
        raise UntraceableError("needs an input or parameters of another shape")
    axes = x._input_axes(range(-len(sizes), 0))
    x.setting.placements.add((axes, sizes))
    x.setting.has_single_op = True
    y = algebra.standardised(kind, x.expression, tuple(sorted(axes)), eps)
    y = y if weight is None else algebra.product(y, weight.expression)
    y = y if bias is None else algebra.total(y, bias.expression)
    return x._result_of(OP_NAMES[kind], y).contiguous()


def _layer_norm(
    input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return _row_norm(LAYER, input, normalized_shape, weight, bias, eps)


def _rms_norm(
    input: Value, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Value:
    eps = default_eps(input.dtype) if eps is None else eps
    return _row_norm(RMS, input, normalized_shape, weight, None, eps)


def _normalize(input: Value, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Value:
    if p != 2:
        raise UntraceableError(f"takes a {p}-norm")
    axes = tuple(sorted(input._input_axes(dim)))
    return input._result_of("linalg_vector_norm", algebra.unit_length(input.expression, axes, eps))


_METHODS = "add sub mul div pow square sqrt rsqrt mean var permute transpose movedim"

FUNCTIONS: dict[tuple[Any, str], Callable[..., Any]] = {
    (functional, "layer_norm"): _layer_norm,
    (functional, "rms_norm"): _rms_norm,
    (functional, "normalize"): _normalize,
    **{(torch, name): getattr(Value, name) for name in _METHODS.split()},
}
"""By where they are and their name, the stand-ins for PyTorch's."""
