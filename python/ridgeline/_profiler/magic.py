"""`%%ridgeline`, for IPython and Jupyter."""

import ast
import shlex
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from ridgeline._cli import add_profile_options
from ridgeline._profiler.command import finish
from ridgeline._profiler.profile import LineProfile


def register(shell: Any) -> None:
    parser = MagicArgumentParser(prog="%%ridgeline")
    add_profile_options(parser)

    def ridgeline(line: str, cell: str) -> Any:
        """Runs the cell, and prints its hottest lines. Takes --json F, --html F and --include X."""
        options = parser.parse_args(shlex.split(line))
        try:
            profile = LineProfile(options.include)
        except ValueError as error:
            raise UsageError(error) from None
        # A line in place of the magic's keeps the numbers as the notebook shows them.
        source = "\n" + shell.transform_cell(cell)
        name = shell.compile.cache(source, shell.execution_count, raw_code=f"%%ridgeline\n{cell}")
        statements = shell.transform_ast(shell.compile.ast_parse(source, name))
        shown = statements.body and isinstance(statements.body[-1], ast.Expr)
        last = ast.Expression(statements.body.pop().value) if shown else None
        codes = [shell.compile(statements, name, "exec")]
        codes += [shell.compile(last, name, "eval")] if last else []
        profile._switch_on(None)
        try:
            return [eval(code, shell.user_global_ns, shell.user_ns) for code in codes][-1]
        finally:
            finish(profile, options.json, options.html, sys.stdout)

    shell.register_magic_function(ridgeline, "cell")
