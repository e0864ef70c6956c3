"""Finds out whether a callee would only cast its input, under autocast.

A norm can then write that dtype at once. bindings/torch/eager/formula.cpp follows `casts_input`.
"""

import ast
import functools
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from ridgeline._accelerate import rules
from ridgeline._accelerate.locate import SEE_VARIABLES, locate
from ridgeline._accelerate.tracer import stored

_WITHOUT_DTYPE = ("device", "dim", "ndim", "shape", "size")


def casts_input(callee: Any) -> bool:
    rule = rules.rule_of(callee)
    if rule.role == rules.CONVOLUTION or rule.owner is nn.Linear:
        return type(stored(callee, "weight")) in (Tensor, nn.Parameter)  # a subclass may not cast
    if not rules.is_module(callee) or not rules.runs_own_forward(callee):
        return False
    name = sole_reader(type(callee).forward)
    return name is not None and casts_input(stored(callee, name))


def sole_reader(forward: Any) -> str | None:
    """The child that gets this method's input, if nothing else sees more of it than its shape."""
    if not isinstance(forward, FunctionType):
        return None
    return _sole_reader(forward.__code__, forward.__code__.co_filename)


@functools.lru_cache(maxsize=1024)
def _sole_reader(code: CodeType, file: str) -> str | None:
    """Code objects compare equal whatever their files."""
    if code.co_argcount < 2 or SEE_VARIABLES.intersection(code.co_names):
        return None
    module, input = code.co_varnames[:2]
    if input in code.co_cellvars or isinstance(path := locate(code), str):
        return None
    reader = None
    for statement in path[-1].body:  # type: ignore[attr-defined]
        nodes = list(ast.walk(statement))
        queries = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr in _WITHOUT_DTYPE]
        uses = [n for n in nodes if isinstance(n, ast.Name) and n.id == input]
        reads = [n for n in uses if isinstance(n.ctx, ast.Load)]
        reads = [name for name in reads if not any(query.value is name for query in queries)]
        calls = [n for n in nodes if isinstance(n, ast.Call) and n.func not in queries]
        is_simple = isinstance(statement, (ast.Assign, ast.Return, ast.Expr))
        if reader is not None and reads:
            return None
        if reader is None and (reads or calls or not is_simple):
            # An earlier call could turn autocast off, or replace the child.
            reader = (
                _child_called_on(reads[0], calls, module) if is_simple and len(reads) == 1 else None
            )
            if reader is None:
                return None
        if any(isinstance(n, ast.AugAssign) and n.target in uses for n in nodes):
            return None
        if isinstance(statement, ast.Assign) and any(name in statement.targets for name in uses):
            break
    return reader


def _child_called_on(input: ast.Name, calls: list[ast.Call], module: str) -> str | None:
    for call in calls:
        match call:
            case ast.Call(ast.Attribute(ast.Name(owner), name), [argument], []) if (
                argument is input and owner == module
            ):
                return name
    return None
