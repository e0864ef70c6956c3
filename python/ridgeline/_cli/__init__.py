"""The `ridgeline` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import ridgeline


class UsageError(Exception):
    """A mistake in the command line that argparse cannot see."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ridgeline", description="Fused norms at memory speed.")
    parser.add_argument("--version", action="version", version=ridgeline.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a 3D U-Net for a few steps, plain and accelerated")
    commands.add_parser("info", help="show the build, the devices and the frameworks found")
    bench = commands.add_parser("bench", help="time the workloads beside their peers")
    bench.add_argument(
        "filter", nargs="?", default="", help="only names that match this regular expression"
    )
    bench.add_argument("--json", type=Path, metavar="F", help="write the figures to F")
    bench.add_argument("--plot", type=Path, metavar="F", help="draw a bar chart in F (.png, .svg)")
    bench.add_argument(
        "--no-compile", action="store_true", help="skip torch.compile, which takes most of the time"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command = options.pop("command")
    try:
        importlib.import_module(f"ridgeline._cli.{command}").run(**options)
    except (ImportError, UsageError) as error:
        print(f"ridgeline {command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0
