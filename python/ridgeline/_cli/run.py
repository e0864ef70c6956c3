"""`ridgeline run`. It becomes the program, which so keeps its arguments, signals and status."""

import os
import shutil
import signal
import sys
from pathlib import Path

from ridgeline._cli import UsageError
from ridgeline._cli.program import checked
from ridgeline._run import summary
from ridgeline._run.options import Options

_STARTUP = Path(summary.__file__).with_name("startup")


def _command_line(program: list[str], module: bool) -> list[str]:
    program = checked(program, module)
    if module:
        return [sys.executable, "-m", *program]
    name = program[0]
    if shutil.which(name) is not None and not (name.endswith(".py") and os.path.exists(name)):
        return program
    if name.endswith(".sh"):
        raise UsageError(f"name the shell too, as in `ridgeline run bash {name}`")
    return [sys.executable, *program]


def run(program: list[str], module: bool, channels_last: bool, graphs: bool, explain: bool) -> None:
    command = _command_line(program, module)
    Options(channels_last, graphs, explain, os.getpid()).export()
    os.environ.pop(summary.VARIABLE, None)
    paths = filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
