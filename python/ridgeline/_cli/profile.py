"""`ridgeline profile`."""

import argparse
import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ridgeline._cli import UsageError
from ridgeline._cli import program as programs
from ridgeline._profiler import command
from ridgeline._profiler.profile import LineProfile

# After the last step, the program's threads and child processes may wait for word that never comes.
_GRACE_SECONDS = 3


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _leave(report: Callable[[], None]) -> NoReturn:
    report()
    for child in getattr(sys.modules.get("multiprocessing"), "active_children", list)():
        child.terminate()
    os._exit(0)


class _Backstop:
    """Goes with a `SystemExit`, and ends the process if the program or a thread discards that."""

    script_is_over = False

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def __del__(self) -> None:
        if not self.script_is_over:
            _leave(self._report)


def _exit_error(report: Callable[[], None]) -> SystemExit:
    error = SystemExit(0)
    vars(error)["backstop"] = _Backstop(report)
    return error


def _report_at_the_end(profile: LineProfile, options: argparse.Namespace) -> Callable[[], None]:
    """Returns what makes the report sooner. It is made only once."""
    process = os.getpid()
    descriptor, encoding = os.dup(1), sys.stdout.encoding  # the program may close or replace it

    @functools.cache
    def report() -> None:
        if os.getpid() != process:
            return
        profile._switch_off(None)
        _flush()
        try:
            with open(descriptor, "w", encoding=encoding, closefd=False) as out:
                command.finish(profile, options, out)
        except command.UnsavedError as error:
            os.write(2, os.fsencode(f"ridgeline profile: {error}\n"))
            os._exit(1)  # nothing else changes the status by now

    def end_program() -> NoReturn:
        raise _exit_error(report)

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def terminate(*_: object) -> None:
        restore_default()
        try:
            report()
        finally:
            signal.raise_signal(signal.SIGTERM)

    profile._after_last_step = end_program
    # Handlers run last to first, so the program's own, and its threads, are over by then.
    atexit.register(report)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # it is how schedulers stop a job
        signal.signal(signal.SIGTERM, terminate)
        os.register_at_fork(after_in_child=restore_default)
    return report


def run(program: list[str], module: bool, **given: Any) -> None:
    name = next((each for each in program if each != "--"), "")
    if not module and name.endswith(".json"):
        raise UsageError(
            f"{name} is no program. To compare two profiles, use"
            " `ridgeline compare BEFORE.json AFTER.json`"
        )
    options = argparse.Namespace(**given)
    try:
        command.check_files(options)
        start = programs.prepare(program, module)
        profile = LineProfile(options.include, skip=options.skip, steps=options.steps)
    except ValueError as error:
        raise UsageError(error) from None

    report = _report_at_the_end(profile, options)
    profile._switch_on(None)
    try:
        programs.execute(start)
    finally:
        _Backstop.script_is_over = True
        if profile._observer.steps.is_over:
            report()
            timer = threading.Timer(_GRACE_SECONDS, _leave, [report])
            timer.daemon = True
            timer.start()
