"""The line that ends a run. All processes append to one file, and the outermost reads it."""

import atexit
import contextlib
import functools
import json
import os
import tempfile
from pathlib import Path

from ridgeline._run.options import Options

VARIABLE = "RIDGELINE_RUN_LOG"
_MOST_NAMES = 4


def say(text: str) -> None:
    """Past `sys.stderr`, which the program may have closed or replaced."""
    with contextlib.suppress(OSError):
        os.write(2, f"ridgeline run: {text}\n".encode(errors="backslashreplace"))


def open_log(options: Options) -> None:
    """The process that creates the log prints the line, also after it has called `exec`."""
    owner, _, path = os.environ.get(VARIABLE, "").partition(":")
    if not owner:
        descriptor, path = tempfile.mkstemp(prefix="ridgeline-run-")
        os.close(descriptor)
        tempfile.tempdir = None  # the program may yet set TMPDIR
        os.environ[VARIABLE] = f"{os.getpid()}:{path}"
    if owner in ("", str(os.getpid())):
        atexit.register(_finish, os.getpid(), Path(path), options)


@functools.cache  # a program may build the same model again and again
def _note_once(pid: int, model: str, norms: int, error: str) -> None:
    path = os.environ.get(VARIABLE, "").partition(":")[2]
    # The log is gone if this process has outlived its owner, and must not be created again.
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as log:
        log.write(json.dumps([pid, model, norms, error]) + "\n")


def note(model: str, norms: int, error: str = "") -> None:
    _note_once(os.getpid(), model, norms, error)


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)


def _line(notes: list[tuple[int, str, int, str]], options: Options) -> str:
    taken = [f"{model} ({n} norm{'s' * (n != 1)})" for _, model, n, _ in notes if n]
    failed = [f"{model} ({error})" for _, model, _, error in notes if error]
    parts = [f"accelerated {_listed(taken)}"] if taken else []
    if failed:
        parts.append(f"could not accelerate {_listed(failed)}")
    text = "; ".join(parts) or f"found no norm to take in {_listed([n[1] for n in notes])}"
    processes = len({pid for pid, _, norms, _ in notes if norms})
    text += f" in {processes} processes" * (processes > 1)
    return text + ", channels-last" * options.channels_last + ", graphs on" * options.graphs


def _finish(owner: int, path: Path, options: Options) -> None:
    if os.getpid() != owner:  # a fork
        return
    with contextlib.suppress(FileNotFoundError):  # the temporary folder has been cleaned
        notes = list(map(json.loads, path.read_bytes().splitlines()))
        path.unlink()
        if notes:
            say(_line(notes, options))
        elif owner == options.pid:
            say("no PyTorch model was called, so nothing was accelerated")
