"""Expressions in a normal form, so that two ways of writing one formula compare equal.

An expression is a number, or a tuple that starts with its kind. Sums and products are flat and
sorted. Nothing is multiplied out, and casts and permutations leave no trace.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ridgeline._row_norm.options import LAYER, RMS

Expression = Any
Axes = tuple[int, ...]

INPUT = ("input",)
FROZEN = 2
"""A kind of formula, beside `LAYER` and `RMS`."""


def _gathered(kind: str, neutral: float, combine: Any, items: tuple[Expression, ...]) -> Expression:
    parts = [p for item in items for p in (item[1:] if _is(kind, item) else [item])]
    number = combine(float(part) for part in parts if not isinstance(part, tuple))
    others = sorted((part for part in parts if isinstance(part, tuple)), key=repr)
    others += [number] * (number != neutral or not others)
    return others[0] if len(others) == 1 else (kind, *others)


def _is(kind: str, expression: Expression) -> bool:
    return isinstance(expression, tuple) and expression[0] == kind


def total(*terms: Expression) -> Expression:
    return _gathered("+", 0, math.fsum, terms)


def product(*factors: Expression) -> Expression:
    return _gathered("*", 1, math.prod, factors)


def power(base: Expression, exponent: float) -> Expression:
    if not isinstance(base, tuple):
        return base**exponent
    if exponent == -1 and _is("power", base):
        return power(base[1], -base[2])
    return product(base, base) if exponent == 2 else ("power", base, float(exponent))


def parameter(name: str) -> Expression:
    return ("parameter", name)


def mean(of: Expression, axes: Axes) -> Expression:
    return ("mean", of, _Leaf(axes))


def unit_length(of: Expression, axes: Axes, least: float) -> Expression:
    """As `torch.nn.functional.normalize`."""
    return ("unit length", of, _Leaf(axes), float(least))


class _Leaf(NamedTuple):
    axes: Axes


def centred(of: Expression, axes: Axes) -> Expression:
    return total(of, product(-1, mean(of, axes)))


def standardised(kind: int, of: Expression, axes: Axes, eps: float) -> Expression:
    values = centred(of, axes) if kind == LAYER else of
    return product(values, power(total(mean(power(values, 2), axes), eps), -0.5))


class Match(NamedTuple):
    kind: int
    names: tuple[str | None, ...]
    """Of the weight and the bias, and for `FROZEN` then of the mean and the variance."""
    axes: Axes = ()
    eps: float = 0.0
    weight_offset: float = 0.0
    least_length: float | None = None
    """For a row that is scaled to a `length`, and not by its deviation."""
    length: float = 1.0


def _parts(expression: Expression) -> Iterator[Expression]:
    yield expression
    if type(expression) is tuple:
        for part in expression[1:]:
            yield from _parts(part)


def _row_formulas(names: list[str], numbers: set[float], axes: Axes) -> Iterator[tuple[Match, Any]]:
    cores = [
        (Match(kind, (), axes, eps), standardised(kind, INPUT, axes, eps))
        for kind, eps in itertools.product((LAYER, RMS), numbers)
    ] + [
        (
            Match(RMS, (), axes, least_length=least, length=length),
            product(unit_length(INPUT, axes, least), length),
        )
        for least, length in itertools.product(numbers, repeat=2)
    ]
    roles = set(itertools.permutations([*names, None, None][:2]))
    for (found, core), (weight, bias), offset in itertools.product(cores, roles, numbers):
        gain = 1 if weight is None else total(parameter(weight), offset)
        expression = total(product(core, gain), 0 if bias is None else parameter(bias))
        yield found._replace(names=(weight, bias), weight_offset=offset), expression


def _frozen_formulas(names: list[str], numbers: set[float]) -> Iterator[tuple[Match, Any]]:
    for roles, eps in itertools.product(itertools.permutations(names), numbers):
        weight, bias, centre, variance = map(parameter, roles)
        gain = product(weight, power(total(variance, eps), -0.5))
        found = Match(FROZEN, roles, (1,), eps)
        yield found, total(product(INPUT, gain), bias, product(-1, centre, gain))
        yield found, total(product(total(INPUT, product(-1, centre)), gain), bias)


@functools.lru_cache(maxsize=256)
def match(expression: Expression) -> Match | None:
    """Builds each known formula from the expression's own parts, until one is the same."""
    parts = list(_parts(expression))
    names = sorted({part[1] for part in parts if _is("parameter", part)})
    numbers = {0.0, *(part for part in parts if isinstance(part, float))}
    axes = {part.axes for part in parts if isinstance(part, _Leaf)}
    candidates: Iterator[tuple[Match, Any]] = iter(())
    if len(axes) == 1 and len(names) <= 2:
        candidates = _row_formulas(names, numbers, *axes)
    elif not axes and len(names) == 4:
        candidates = _frozen_formulas(names, numbers)
    return next((found for found, known in candidates if known == expression), None)
