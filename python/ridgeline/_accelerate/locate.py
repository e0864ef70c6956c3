"""Finds a function's source, and makes sure that it is what is running."""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

SEE_VARIABLES = {"locals", "vars", "eval", "exec", "_getframe", "currentframe", "breakpoint"}


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [_essence(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def compile_like(statements: list[ast.stmt], like: CodeType, function: Any) -> list[CodeType]:
    module = ast.fix_missing_locations(ast.Module(statements, []))
    future = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # the file's own were shown at its import
        compiled = compile(module, like.co_filename, "exec", flags=future, dont_inherit=True)
    return [code for code in _nested_code(compiled) if code.co_name == function.name]


def _path_to(node: ast.AST, code: CodeType) -> list[ast.stmt] | None:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):  # by its line, since some code gets a new name
            first = child.decorator_list[0] if child.decorator_list else child
            if first.lineno == code.co_firstlineno:
                return [child]
        if not isinstance(child, ast.expr) and (rest := _path_to(child, code)):
            return [child, *rest] if isinstance(child, ast.stmt) else rest
    return None


def locate(code: CodeType) -> list[ast.stmt] | str:
    """The statements that enclose the function, from the outermost to itself."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse("".join(linecache.getlines(code.co_filename)))
        path = _path_to(module, code)
        if path is None:
            return "has no source to read"
        # Bytecode depends on the imports compiled with it, and notebooks compile each statement.
        for statements in (module.body, path[:1]):
            if _essence(code) in map(_essence, compile_like(statements, code, path[-1])):
                return path
    except SyntaxError:
        pass
    return "differs from its source file"
