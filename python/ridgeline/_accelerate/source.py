"""Recompiles a method from its source, once it is sure that the source is what is running."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from ridgeline._accelerate import pending
from ridgeline._accelerate.expressions import RUNTIME
from ridgeline._accelerate.rewrite import Rewriter

_ORIGINAL = "_ridgeline_original"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEE_VARIABLES = {"locals", "vars", "eval", "exec", "_getframe", "currentframe", "breakpoint"}


class Recompiled(NamedTuple):
    closed: FunctionType
    """A drop-in for the method."""
    opened: FunctionType
    """The same, but it may return a pending norm."""


@functools.lru_cache(maxsize=1024)
def recompile(function: FunctionType, name: str) -> Recompiled | str:
    """The method `name` with fusion written in, or why it stays as it is."""
    code = function.__code__
    if hasattr(function, "__wrapped__"):
        return "is decorated"
    if code.co_flags & _SUSPENDS or code.co_argcount == 0:
        return "is not a plain method"
    if _SEE_VARIABLES.intersection(code.co_names):
        return "may inspect its own variables"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the file's own were shown when it was imported
        path = _locate(function)
        if isinstance(path, str):
            return path
        tree = path[-1]
        assert isinstance(tree, ast.FunctionDef)
        versions = []
        for leaving in (f"its output leaves {code.co_qualname}", None):
            rewriter = Rewriter(function, tree, leaving)
            body = [_unless_replaced(tree, name), *rewriter.body()]
            if not rewriter.expressions.changed:
                return "does nothing with a layer's output that could be fused"
            versions.append(_build(function, path, body))
    return Recompiled(*versions)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [_essence(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _compile(statements: list[ast.stmt], like: CodeType) -> list[CodeType]:
    module = ast.fix_missing_locations(ast.Module(statements, []))
    future = like.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, like.co_filename, "exec", flags=future, dont_inherit=True)
    return [code for code in _nested_code(compiled) if code.co_name == like.co_name]


def _path_to(node: ast.AST, code: CodeType) -> list[ast.stmt] | None:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef) and child.name == code.co_name:
            first = child.decorator_list[0] if child.decorator_list else child
            if first.lineno == code.co_firstlineno:
                return [child]
        if not isinstance(child, ast.expr) and (rest := _path_to(child, code)):
            return [child, *rest] if isinstance(child, ast.stmt) else rest
    return None


def _locate(function: FunctionType) -> list[ast.stmt] | str:
    """The statements that enclose the function, from the outermost to itself."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    try:
        module = ast.parse("".join(lines))
        path = _path_to(module, code)
        if path is None:
            return "has no source to read"
        # Bytecode depends on the imports compiled with it, and notebooks compile each statement.
        for statements in (module.body, path[:1]):
            if any(_essence(other) == _essence(code) for other in _compile(statements, code)):
                return path
    except SyntaxError:
        pass
    return "differs from its source file"


def _unless_replaced(tree: ast.FunctionDef, name: str) -> ast.stmt:
    """A first statement that defers to the class, should its method be replaced later."""
    spec = tree.args
    arguments = [argument.arg for argument in spec.posonlyargs + spec.args]
    method = f"{arguments[0]}.__class__.{name}"
    arguments += [f"*{spec.vararg.arg}"] if spec.vararg else []
    arguments += [f"{argument.arg}={argument.arg}" for argument in spec.kwonlyargs]
    arguments += [f"**{spec.kwarg.arg}"] if spec.kwarg else []
    text = f"if {method} is not {_ORIGINAL}: return {method}({', '.join(arguments)})"
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, tree)
    return statement


def _build(function: FunctionType, path: list[ast.stmt], body: list[ast.stmt]) -> FunctionType:
    """Compiles the new body with the original's globals, closure, file name and line numbers."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {RUNTIME: CellType(pending), _ORIGINAL: CellType(function)}

    tree = copy.copy(path[-1])
    assert isinstance(tree, ast.FunctionDef)
    tree.body = body
    # The scaffold is never run. Its arguments become free variables, and its class mangles names.
    owners = [node.name for node in path if isinstance(node, ast.ClassDef)]
    text = f"def _scaffold({', '.join(cells)}):\n  global {tree.name}\n  pass"
    if tree.name in cells:
        text = f"def _scaffold({', '.join(cells)}): pass"
    scaffold = ast.parse(text).body[0]
    assert isinstance(scaffold, ast.FunctionDef)
    scaffold.body[-1] = tree
    outermost = ast.parse(f"class {owners[-1] if owners else '_'}: pass").body[0]
    assert isinstance(outermost, ast.ClassDef)
    outermost.body = [scaffold]

    compiled = _compile([outermost], code)[0].replace(co_qualname=code.co_qualname)
    closure = tuple(cells[name] for name in compiled.co_freevars)
    result = FunctionType(compiled, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    for attribute in ("__module__", "__doc__", "__annotations__"):
        setattr(result, attribute, getattr(function, attribute))
    vars(result).update(vars(function))
    return result
