"""Finds the lines that fetch a loop's data, where no `DataLoader` says so."""

import ast
import functools
import re
from collections.abc import Iterator

_FETCH = re.compile(r"next|(fetch|get|load|next|read|sample)_(\w+_)?(batch|data)")


@functools.lru_cache(maxsize=16)
def _loops_in(source: str) -> list[ast.For | ast.While]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a cell with magics, or a file edited since it was loaded
        return []
    return [node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While))]


def _span(first: ast.stmt, last: ast.stmt | ast.expr) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _fetches(loop: ast.For | ast.While) -> Iterator[range]:
    if isinstance(loop, ast.For):
        yield _span(loop, loop.iter)
    for node in ast.walk(loop):
        match node:
            case ast.Assign(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))):
                if _FETCH.fullmatch(name):
                    yield _span(node, node)


def data_lines(source: str, line: int) -> set[int]:
    """Each `for`, `x = next(...)` and `x = get_batch(...)` of the loops around the model's line."""
    around = (loop for loop in _loops_in(source) if line in _span(loop.body[0], loop.body[-1]))
    return {n for loop in around for lines in _fetches(loop) if line not in lines for n in lines}
