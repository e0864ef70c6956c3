"""`%%ridgeline`, for IPython and Jupyter."""

import ast
import shlex
import sys
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from ridgeline._cli import add_profile_options
from ridgeline._profiler.command import UnsavedError, check_files, finish
from ridgeline._profiler.profile import LineProfile


def _compile(shell: Any, cell: str) -> list[CodeType]:
    """The statements, and then a last expression for its value."""
    # IPython drops the magic's line and the empty ones after it, but the notebook numbers them.
    skipped = 1 + cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "\n" * skipped + shell.transform_cell(cell)
    name = shell.compile.cache(source, shell.execution_count, raw_code=f"%%ridgeline\n{cell}")
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last = []
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        last.append(shell.compile(ast.Expression(tree.body.pop().value), name, "eval"))
    return [shell.compile(tree, name, "exec"), *last] if tree.body else last


def register(shell: Any) -> None:
    parser = MagicArgumentParser(prog="%%ridgeline")
    add_profile_options(parser)

    def ridgeline(line: str, cell: str) -> Any:
        """Runs the cell, and prints a report. It takes the options of `ridgeline profile`."""
        options = parser.parse_args(shlex.split(line))
        try:
            check_files(options)
            profile = LineProfile(options.include, skip=options.skip, steps=options.steps)
        except ValueError as error:
            raise UsageError(error) from None
        codes = _compile(shell, cell)
        profile._switch_on(None)
        try:
            values = [eval(code, shell.user_global_ns, shell.user_ns) for code in codes]
        finally:
            try:
                finish(profile, options, sys.stdout)
            except UnsavedError as error:
                raise UsageError(error) from None
        return values[-1] if values and not cell.rstrip().endswith(";") else None

    shell.register_magic_function(ridgeline, "cell")
