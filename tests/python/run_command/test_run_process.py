"""`ridgeline run` leaves a program's process as it would be."""

import os
import signal
import sys

import pytest

from profiles import python, write

RUN = ("-m", "ridgeline", "run")
NOTHING = "ridgeline run: no PyTorch model was called, so nothing was accelerated\n"
DESCRIBE = """\
    import sys
    print(sys.argv, sys.path, __name__, __file__, "torch" in sys.modules)
    """
ARGUMENTS = ["--graphs", "-m", "--", "two words", "$HOME", "--h"]


@pytest.mark.parametrize("program", [["app/script.py"], ["app"], ["-m", "module"]])
def test_it_runs_a_program_as_python_does(tmp_path, program):
    for name in ("app/script.py", "app/__main__.py", "module.py"):
        write(tmp_path / name, DESCRIBE)
    expected = python(*program, *ARGUMENTS, cwd=tmp_path)
    found = python(*RUN, "--explain", *program, *ARGUMENTS, cwd=tmp_path)
    assert (found.stdout, found.stderr) == (expected.stdout, NOTHING)


@pytest.mark.parametrize(
    "text", [f"#!{sys.executable}\nimport sys; print(*sys.argv[1:])", '#!/bin/sh\necho "$@"']
)
def test_a_command_on_the_path(tmp_path, text):
    write(tmp_path / "bin" / "train", text).chmod(0o755)
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    assert python(*RUN, "train", *ARGUMENTS, PATH=path).stdout == " ".join(ARGUMENTS) + "\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("import missing_module", 1),
        ("os.kill(os.getpid(), 2); time.sleep(9)", -signal.SIGINT),
        ("os.kill(os.getpid(), 15); time.sleep(9)", -signal.SIGTERM),
        ("sys.stderr.close()", 0),
        ("os.fork() and os.wait()", 0),
        ("os.execl(sys.executable, sys.executable, '-c', 'exit(4)')", 4),
    ],
)
def test_status_and_signals(tmp_path, ending, status):
    handler = "signal.signal(2, signal.default_int_handler)"
    script = write(tmp_path / "script.py", f"import os, signal, sys, time\n{handler}\n{ending}\n")
    plain, ours = (python(*start, script, check=False, TMPDIR=tmp_path) for start in ((), RUN))
    assert ours.returncode == plain.returncode == status
    if status != -signal.SIGTERM:
        assert ours.stderr == plain.stderr + NOTHING
        assert list(tmp_path.iterdir()) == [script]


def test_the_users_sitecustomize_still_runs(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", "print('theirs')")
    script = write(tmp_path / "script.py", "import sitecustomize; print(sitecustomize.__file__)")
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.getenv("PYTHONPATH")])])
    shown = python(*RUN, script, PYTHONPATH=path).stdout.split()
    assert shown[-2:] == ["theirs", str(tmp_path / "site" / "sitecustomize.py")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name a script"), (["missing.py"], "there is no file"), (["./data"], "cannot start")],
)
def test_mistakes(tmp_path, arguments, message):
    write(tmp_path / "data", "no program").chmod(0o755)
    done = python(*RUN, *arguments, cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert message in done.stderr
