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
    parser = argparse.ArgumentParser(
        prog="ridgeline", description="Fused norms, 2:4 sparse linear layers and a line profiler."
    )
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
    _add_profile(
        commands.add_parser(
            "profile", help="run a program, and say why it is slow", allow_abbrev=False
        )
    )
    _add_run(
        commands.add_parser(
            "run", help="run a program, and accelerate its models", allow_abbrev=False
        )
    )
    compare = commands.add_parser("compare", help="show what changed between two saved profiles")
    compare.add_argument("before", type=Path, metavar="BEFORE.json")
    compare.add_argument("after", type=Path, metavar="AFTER.json")
    compare.add_argument("--html", type=_output_file, metavar="F", help="write a web page to F")
    _add_sparsify(
        commands.add_parser("sparsify", help="prune a Hugging Face language model to 2:4")
    )
    return parser


def _output_file(name: str) -> Path:
    """Checked before the run, and safe from a change of folder during it."""
    path = Path(name).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must name a file in a folder that exists, got {name}")
    return path


def add_profile_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=_output_file, metavar="F", help="write all figures to F")
    parser.add_argument("--html", type=_output_file, metavar="F", help="write a web page to F")
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="X",
        help="also follow this package, file or folder. May be repeated",
    )
    parser.add_argument(
        "--skip", type=int, default=0, metavar="N", help="leave out all before the end of step N"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N steps more")


def _add_profile(parser: argparse.ArgumentParser) -> None:
    add_profile_options(parser)
    _add_program(parser)


def _add_run(parser: argparse.ArgumentParser) -> None:
    for flag, text in (
        ("--channels-last", "convert the models to channels-last, which is faster on a GPU"),
        ("--graphs", "replay inference from CUDA graphs"),
        ("--explain", "say what was done with each norm, and why not more"),
    ):
        parser.add_argument(flag, action="store_true", help=text)
    _add_program(parser)


def _add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT names a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its own arguments"
    )
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | COMMAND | -m MODULE) [ARGS]"


def _add_sparsify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a causal language model's name or folder")
    parser.add_argument(
        "out", type=Path, metavar="OUT", help="a new folder, or a .safetensors file"
    )
    parser.add_argument(
        "--method",
        choices=["magnitude", "wanda", "sparsegpt", "reconstruct"],
        default="sparsegpt",
        help="how to choose the weights (default: %(default)s)",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        required=True,
        metavar="TEXT",
        help="a UTF-8 file. Its end is held out, for the perplexity",
    )
    parser.add_argument(
        "--unlike",
        type=Path,
        metavar="TEXT",
        help="a UTF-8 file of another kind, for a second perplexity (default: Python's reference)",
    )
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32", "int8", "float8_e4m3fn"],
        help="cast the model, or quantise its sparse layers",
    )
    parser.add_argument(
        "--samples",
        type=int,
        default=128,
        metavar="N",
        help="calibrate on at most N windows of the text (default: %(default)s)",
    )


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command = options.pop("command")
    try:
        importlib.import_module(f"ridgeline._cli.{command}").run(**options)
    except (ImportError, UsageError) as error:
        print(f"ridgeline {command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0
