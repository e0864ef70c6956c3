"""The wheel that `make wheel` leaves in dist/, away from the checkout."""

import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from machine_code import run_tool, spilling_kernels


@pytest.fixture(scope="module")
def wheel():
    (found,) = (Path(__file__).parents[2] / "dist").glob("ridgeline-*.whl")
    return found


@pytest.fixture(scope="module")
def libraries(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return {path.name: path for path in folder.rglob("*.so")}


def test_pypi_would_take_it(wheel, libraries):
    assert wheel.name.endswith("-cp311-abi3-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 60e6
    bindings = ("", "_jax", "_profiler", "_python", "_torch")
    assert set(libraries) == {f"libridgeline{binding}.so" for binding in bindings}


def test_its_libraries_need_nothing_newer_than_the_tag_says(libraries):
    newest = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}
    for name, path in libraries.items():
        with path.open("rb") as file:
            elf = ELFFile(file)
            needs = elf.get_section_by_name(".gnu.version_r").iter_versions()
            versions = [version.name for _, each in needs for version in each]
            tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        for library, number in re.findall(r"(GLIBC|GLIBCXX|CXXABI)_([\d.]+)", " ".join(versions)):
            assert tuple(map(int, number.split("."))) <= newest[library], (name, library)
        searched = {getattr(tag, "runpath", getattr(tag, "rpath", "$ORIGIN")) for tag in tags}
        assert searched == {"$ORIGIN"}, name


def test_its_main_kernels_do_not_spill(libraries):
    library = libraries["libridgeline.so"]
    if "REG:" not in run_tool("cuobjdump", "-res-usage", library):
        pytest.skip("needs a wheel with machine code")
    assert spilling_kernels(library) == []


def test_it_runs_the_demo_in_a_new_environment(wheel, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    # Lends PyTorch. The lender's own .pth files are not read, so its editable install stays out.
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))

    assert run(python, "-c", "import ridgeline; print(*ridgeline.__path__)").split() == [
        str(packages / "ridgeline")
    ]
    assert run(python.with_name("ridgeline"), "demo").count("ms a step") == 2
    assert (packages / "ridgeline" / "py.typed").exists()
