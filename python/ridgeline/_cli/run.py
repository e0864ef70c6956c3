"""`ridgeline run`. It becomes the program, which so keeps its arguments, signals and status."""

import os
import shutil
import signal
import sys
from pathlib import Path

from ridgeline._cli import UsageError
from ridgeline._run import summary
from ridgeline._run.options import Options

_STARTUP = Path(summary.__file__).with_name("startup")


def _command_line(program: list[str], module: bool) -> list[str]:
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise UsageError("name a script or a command, or a module after -m")
    if module:
        return [sys.executable, "-m", *program]
    name = program[0]
    if shutil.which(name) is not None and not (name.endswith(".py") and os.path.exists(name)):
        return program
    if not os.path.exists(name):
        raise UsageError(f"there is no file {name}, and no such command")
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
