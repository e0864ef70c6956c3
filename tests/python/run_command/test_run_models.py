"""`ridgeline run` finds a program's models. Starting one is slow, so each runs several cases."""

import os
import sys
from pathlib import Path

import pytest
import torch

from profiles import python, write

RUN = ("-m", "ridgeline", "run")
PROGRAMS = Path(__file__).with_name("programs")
CASES = PROGRAMS / "cases.py"


def our_lines(done):
    return [line for line in done.stderr.splitlines() if line.startswith("ridgeline run: ")]


def test_results_and_saved_models_are_those_of_a_plain_run(tmp_path):
    ours = python(*RUN, CASES, "losses", "saved", cwd=tmp_path)
    plain = python(CASES, "losses", "loaded", cwd=tmp_path)
    found, expected = ([float(loss) for loss in done.stdout.split()] for done in (ours, plain))
    assert len(found) == 3
    assert found == pytest.approx(expected, rel=1e-5)
    assert our_lines(ours) == ["ridgeline run: accelerated Network (2 norms), Network (4 norms)"]


def test_models_are_found_and_fused():
    names = ("later_models", "other_methods", "lazy_layers", "threads", "traced_first", "compiled")
    more = ("compiled_twice", "slices", "local_variables", "odd_model")
    assert our_lines(python(*RUN, CASES, *names, *more)) == [
        "ridgeline run: accelerated Network (2 norms), Block (1 norm), Sequential (1 norm),"
        " Sequential (2 norms); could not accelerate Block"
        """ (TypeError("'list' object is not callable"))"""
    ]


def test_flags():
    flags = ("--channels-last", "--graphs", "--explain")
    shown = python(
        *RUN, *flags, CASES, "resumed_channels_last", "shared_weights", "inference"
    ).stderr
    assert "first.norm   BatchNorm2d: swapped, fused with add and relu (channels-last)" in shown
    replayed = "1 held, 3 calls" if torch.cuda.is_available() else "0 held, 0 calls"
    assert f"CUDA graphs of Sequential: {replayed} replayed" in shown
    assert shown.endswith("Sequential (1 norm), channels-last, graphs on\n")


@pytest.mark.parametrize(
    "start", ["torchrun", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)]
)
def test_ranks(tmp_path, start):
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    program = [*launcher * (start == "torchrun"), PROGRAMS / "ranks.py", start, tmp_path / "store"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = python(*RUN, *program, GLOO_SOCKET_IFNAME="lo", PATH=path)
    assert our_lines(done) == ["ridgeline run: accelerated Network (2 norms) in 2 processes"]


def test_a_program_that_uses_ridgeline_keeps_its_choices(tmp_path):
    script = """\
        import ridgeline.nn
        from networks import Network, images, is_accelerated
        model = ridgeline.accelerate(Network(), exclude=["second"])
        model(images())
        assert is_accelerated(model.first) and not is_accelerated(model.second)
        """
    path = os.pathsep.join([str(PROGRAMS), *filter(None, [os.getenv("PYTHONPATH")])])
    done = python(*RUN, write(tmp_path / "script.py", script), PYTHONPATH=path)
    assert our_lines(done) == ["ridgeline run: accelerated Network (1 norm)"]
