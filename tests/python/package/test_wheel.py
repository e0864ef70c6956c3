"""The wheel that `make wheel` leaves in dist/, away from the checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import ridgeline

WHEELS = list((Path(__file__).parents[3] / "dist").glob(f"ridgeline-{ridgeline.__version__}-*.whl"))


@pytest.mark.skipif(not WHEELS, reason="needs `make wheel`")
def test_it_runs_the_demo_in_a_new_environment(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", WHEELS[0])
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    # Lends PyTorch. The lender's own .pth files are not read, so its editable install stays out.
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))

    assert run(python, "-c", "import ridgeline; print(*ridgeline.__path__)").split() == [
        str(packages / "ridgeline")
    ]
    assert run(python.with_name("ridgeline"), "demo").count("ms a step") == 2
    assert (packages / "ridgeline" / "py.typed").exists()
    assert "-abi3-" in WHEELS[0].name
