"""`ridgeline profile` and `%%ridgeline`."""

import os
import re
import signal
import sys

import pytest

from profiles import python, write
from ridgeline.profiler import Report

PROFILE = ("-m", "ridgeline", "profile")
DESCRIBE = """\
    import os, pickle, sys
    import __main__, sibling
    class Own: pass
    pickle.dumps(Own())
    print(sys.argv, sys.path[0], __name__, __file__, __package__, vars(__main__) is globals())
    os.chdir("/")
    """


def lines_in(path):
    return {line.source.strip(): line for line in Report.load(path).lines}


@pytest.mark.parametrize("program", [["app/script.py"], ["app"], ["-m", "module"]])
def test_it_runs_a_program_as_python_does(tmp_path, program):
    for name in ("app/script.py", "app/__main__.py", "module.py"):
        write(tmp_path / name, DESCRIBE)
        write((tmp_path / name).with_name("sibling.py"), "imported = True\n")
    arguments = [*program, "--json", "theirs", "-m", "--", "--h"]
    expected = python(*arguments, cwd=tmp_path).stdout
    found = python(*PROFILE, "--json", "p.json", "--html", "p.html", *arguments, cwd=tmp_path)
    assert found.stdout.startswith(f"{expected}Hottest lines")
    assert lines_in(tmp_path / "p.json")["imported = True"].hits == 1
    assert "pickle.dumps" in (tmp_path / "p.html").read_text()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit('a message')", 1),
        ("import missing_module", 1),
        ("os.kill(os.getpid(), 2); time.sleep(9)", -signal.SIGINT),
        ("os.kill(os.getpid(), 15); time.sleep(9)", -signal.SIGTERM),
        ("sys.stdout.close()", 0),
    ],
)
def test_it_reports_however_the_program_ends(tmp_path, ending, status):
    handler = "signal.signal(2, signal.default_int_handler)"
    script = write(tmp_path / "script.py", f"import os, signal, sys, time\n{handler}\n{ending}\n")
    plain, profiled = (python(*start, script, check=False) for start in ((), PROFILE))
    assert profiled.returncode == plain.returncode == status
    assert profiled.stderr == plain.stderr
    assert ending in profiled.stdout


def test_a_terminal_that_cannot_show_the_source(tmp_path):
    script = write(tmp_path / "script.py", "name = '山'\n")
    assert "name = '\\u5c71'" in python(*PROFILE, script, PYTHONIOENCODING="ascii").stdout


def test_it_waits_for_threads_and_children_stay_quiet(tmp_path):
    script = """\
        import multiprocessing, os, sys, threading, time
        def late():
            time.sleep(0.2)
            finished = True
        def square(x):
            return x * x
        if __name__ == "__main__":
            if os.fork() == 0:
                sys.exit()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(square, [3]) == [9]
            threading.Thread(target=late).start()
        """
    done = python(*PROFILE, "--json", tmp_path / "p.json", write(tmp_path / "script.py", script))
    assert done.stdout.count("Hottest lines") == 1
    assert "finished = True" in lines_in(tmp_path / "p.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no file missing.py"),
        (["--json", "missing/p.json", "script.py"], "--json: must name a file"),
        (["--include", "no_such_thing", "script.py"], "is no package, file or folder"),
        (["--html", "script.py", "config.yaml"], "script.py exists, and is no HTML report"),
        (["--json", "script.py", "script.py"], "script.py exists, and is no JSON report"),
        (["--json", "p", "--html", "p", "script.py"], "name the same file"),
        (["--", "before.json", "after.json"], "`ridgeline compare BEFORE.json AFTER.json`"),
        (["--steps", "0", "script.py"], "steps must be at least 1"),
    ],
)
def test_it_refuses_before_it_runs(tmp_path, arguments, message):
    write(tmp_path / "script.py", "print('ran')")
    done = python(*PROFILE, *arguments, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert (tmp_path / "script.py").read_text() == "print('ran')"


def test_each_rank_writes_its_own_file(tmp_path):
    pytest.importorskip("torch")
    write(tmp_path / "script.py", "import os\nfor _ in range(int(os.environ['RANK'])):\n  pass\n")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone")
    local = "--local-addr=127.0.0.1"
    python(*torchrun, local, *PROFILE, "--json", "p.json", "script.py", cwd=tmp_path)
    assert ["pass" in lines_in(tmp_path / f"p.rank{rank}.json") for rank in (0, 1)] == [False, True]


def test_the_cell_magic(tmp_path):
    pytest.importorskip("IPython")
    script = """\
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext ridgeline")
        shell.run_cell("def double(x):\\n    return 2 * x")
        cell = shell.run_cell("%%ridgeline --json p.json\\n\\nkept = double(3)\\neval('kept + 1')")
        assert (cell.result, shell.user_ns["kept"]) == (7, 6)
        assert isinstance(shell.run_cell("%%ridgeline\\n1 / 0").error_in_exec, ZeroDivisionError)
        assert shell.run_cell("%%ridgeline\\nkept;").result is None
        assert not shell.run_cell("%%ridgeline --wrong\\npass").success
        """
    done = python(write(tmp_path / "script.py", script), cwd=tmp_path, IPYTHONDIR=str(tmp_path))
    assert done.stdout.count("Hottest lines") == 3
    lines = lines_in(tmp_path / "p.json")
    assert {text: s.line for text, s in lines.items()} == {
        "return 2 * x": 2,
        "kept = double(3)": 3,
        "eval('kept + 1')": 4,
    }


# It stands in for PyTorch, whose import would take most of each test's time.
OPTIMISER = """\
    class Optimizer:
        @staticmethod
        def profile_hook_step():
            def wrapper(*args, **kwargs):
                pass
            return wrapper
    Optimizer.step = Optimizer.profile_hook_step()
    """


@pytest.mark.parametrize(
    ("start", "guard", "cleans_up"),
    [
        ("loop()", "Exception", True),
        ("loop()", "BaseException", False),
        ("thread.start(); thread.join()", "Exception", False),
        ("threading.Timer(600, print).start(); loop()", "Exception", True),
    ],
)
def test_it_ends_the_program_after_the_last_step(tmp_path, start, guard, cleans_up):
    write(tmp_path / "torch/optim/optimizer.py", OPTIMISER)
    write(tmp_path / "torch/__init__.py", "")
    script = f"""\
        import threading
        from torch.optim.optimizer import Optimizer
        def loop():
            for number in range(100):
                print(number)
                try:
                    optimiser.step()
                except {guard}:
                    pass
        optimiser, thread = Optimizer(), threading.Thread(target=loop)
        try:
            {start}
        finally:
            print("cleaned up")
        """
    write(tmp_path / "train.py", script)
    options = ("--skip", "2", "--steps", "3", "--json", "p.json")
    done = python(*PROFILE, *options, "train.py", cwd=tmp_path)
    assert done.stdout.startswith("0\n1\n2\n3\n4\n" + "cleaned up\n" * cleans_up + "There is")
    assert (done.stderr, Report.load(tmp_path / "p.json").steps) == ("", 3)
    assert lines_in(tmp_path / "p.json")["print(number)"].hits == 3


def test_imports_come_last(tmp_path):
    write(tmp_path / "heavy.py", "import time; time.sleep(0.2)\n")
    write(tmp_path / "script.py", "import heavy\ntotal = sum(range(9))\n")
    title, _, first, *_ = python(*PROFILE, "script.py", cwd=tmp_path).stdout.splitlines()
    assert re.fullmatch(r"Hottest lines, in ms, of [\d.]+ m?s in all", title)
    assert first.endswith("total = sum(range(9))")


def test_a_command_on_the_path(tmp_path):
    for name, text in {
        "tool": f"#!{sys.executable}\nimport sys\nprint(sys.argv[1:])\n",
        "shell-tool": "#!/bin/sh\necho ran\n",
    }.items():
        write(tmp_path / "bin" / name, text).chmod(0o755)
    path = {"PATH": str(tmp_path / "bin")}
    shown = python(*PROFILE, "tool", "--json", cwd=tmp_path, **path).stdout
    assert shown.startswith("['--json']\nHottest lines")
    assert "tool:3" in shown
    refused = python(*PROFILE, "shell-tool", cwd=tmp_path, check=False, **path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "is not a Python script" in refused.stderr


def test_it_replaces_its_own_reports_and_empty_files(tmp_path):
    write(tmp_path / "script.py", "ran = True\n")
    write(tmp_path / "p.html", "")
    for _ in range(2):
        python(*PROFILE, "--json", "p.json", "--html", "p.html", "script.py", cwd=tmp_path)
    python(*PROFILE, "--json", os.devnull, "script.py", cwd=tmp_path)
    assert "ran = True" in lines_in(tmp_path / "p.json")


@pytest.mark.parametrize("action", ["os.rmdir('out')", "open('out/p.json', 'w').write('mine')"])
def test_a_report_that_cannot_be_written_is_saved_elsewhere(tmp_path, action):
    (tmp_path / "out").mkdir()
    write(tmp_path / "script.py", f"import os\n{action}\n")
    options = ("--json", "out/p.json", "--html", "p.html", "script.py")
    done = python(*PROFILE, *options, cwd=tmp_path, check=False, TMPDIR=str(tmp_path))
    assert done.returncode == 1
    assert "--json could not be written" in done.stderr
    assert action in lines_in(done.stderr.split()[-1])
    assert (tmp_path / "p.html").exists()
    assert [path.read_text() for path in tmp_path.glob("out/*")] == ["mine"] * ("mine" in action)
