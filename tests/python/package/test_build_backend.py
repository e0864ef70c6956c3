"""What a source install decides, on machines made of stand-ins for nvidia-smi and nvcc."""

import os
import sys
import sysconfig

import pytest

pytest.importorskip("scikit_build_core")
import ridgeline_backend as backend
from ridgeline_backend import cuda

T4, H100 = "Tesla T4, 7.5", "NVIDIA H100 80GB HBM3, 9.0"


class Machine:
    def __init__(self, root):
        self.root = root

    def program(self, path, script):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return str(file)

    def cards(self, *rows):
        self.program("bin/nvidia-smi", "\n".join(f"echo '{row}'" for row in rows))

    def nvcc(self, release, folder="", refuses="nothing"):
        return self.program(
            os.path.join(folder, "bin/nvcc"),
            f"""case "$*" in
            --version) echo 'Cuda compilation tools, release {release}, V{release}.1';;
            *{refuses}*) echo 'Unsupported: {refuses}' >&2; exit 1;;
            esac""",
        )

    def requires_compiler(self, settings=None):
        return cuda.COMPILER_REQUIREMENT in backend._requirements(settings)

    def build(self, settings=None):
        """The compiler and the targets that CMake gets."""
        if backend._configured(settings)[cuda.SWITCH] == "OFF":
            return None
        return os.environ["CUDACXX"], os.environ["CUDAARCHS"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path / "bin")})
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(cuda, "USUAL_TOOLKIT", str(tmp_path / "usr/local/cuda"))
    monkeypatch.setattr(cuda, "driver_lacks_cuda_13", lambda: False)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "installed"))
    return Machine(tmp_path)


def test_it_builds_for_the_cards_that_it_sees_and_says_so(machine, capsys):
    machine.cards(H100, "NVIDIA L4, 8.9", H100)
    nvcc = machine.nvcc("13.0")
    assert not machine.requires_compiler()
    assert machine.build() == (nvcc, "89-real;90a-real")
    assert capsys.readouterr().out == (
        f"Building with {nvcc} for NVIDIA H100 80GB HBM3 (sm_90) and NVIDIA L4 (sm_89).\n"
    )


def test_cuda_12_8_serves_a_t4_even_off_the_path(machine, monkeypatch):
    monkeypatch.setattr(cuda, "driver_lacks_cuda_13", lambda: True)
    machine.cards(T4)
    nvcc = machine.nvcc("12.8", "usr/local/cuda")
    assert machine.build() == (nvcc, "75-real")


@pytest.mark.parametrize("output", [None, "NVIDIA-SMI has failed", "Tesla V100-SXM2-16GB, 7.0"])
def test_without_a_usable_card_the_toolkit_decides(machine, capsys, output):
    if output:
        machine.cards(output)
    assert not machine.requires_compiler()
    assert machine.build() is None
    said = capsys.readouterr().out
    assert "Building for the CPU only" in said
    assert ("(sm_70) is too old" in said) == ("V100" in str(output))

    nvcc = machine.nvcc("12.9")
    assert machine.build() == (nvcc, "all")
    assert "every supported card" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("toolkit", "reason"),
    [
        (None, "Found no usable CUDA compiler"),
        ({"release": "12.4"}, "CUDA 12.4 is older than 12.8"),
        ({"release": "12.8", "refuses": "sm_121"}, "Unsupported: sm_121"),
    ],
)
def test_a_card_without_a_usable_toolkit_gets_the_compiler_from_pypi(machine, toolkit, reason):
    machine.cards("NVIDIA GB10, 12.1")
    if toolkit:
        machine.nvcc(**toolkit)
    assert machine.requires_compiler()
    with pytest.raises(SystemExit, match=f"(?s){reason}.*pip install 'cuda-toolkit"):
        machine.build()  # as without build isolation

    fetched = machine.nvcc("13.2", "site/nvidia/cu13")
    assert machine.build() == (fetched, "121-real")
    assert os.environ["LIBRARY_PATH"] == str(machine.root / "site/nvidia/cu13/lib")


def test_a_driver_too_old_for_every_compiler_stops_the_build_with_the_remedies(
    machine, monkeypatch
):
    monkeypatch.setattr(cuda, "driver_lacks_cuda_13", lambda: True)
    machine.cards(T4)
    machine.nvcc("13.0")
    with pytest.raises(SystemExit, match=r"(?s)CUDA 13 is too new.*release 580.*12\.8.*CUDA=OFF"):
        machine.requires_compiler()
    assert not machine.requires_compiler({cuda.SWITCH: "OFF"})
    assert machine.build({cuda.SWITCH: "OFF"}) is None
    os.environ["CMAKE_ARGS"] = "-DRIDGELINE_CUDA:BOOL=off"
    assert machine.build() is None


def test_named_targets_need_a_compiler_and_no_card(machine):
    os.environ["CUDAARCHS"] = "80-virtual"
    assert machine.requires_compiler()
    machine.cards(T4)
    nvcc = machine.nvcc("13.0")
    assert machine.build() == (nvcc, "80-virtual")


def test_a_named_compiler_is_never_replaced(machine):
    machine.nvcc("13.0")
    named = machine.nvcc("12.8", "my toolkit")
    assert machine.build({"cmake.define.CMAKE_CUDA_COMPILER": named})[0] == named
    os.environ["CUDACXX"] = "nvcc -allow-unsupported-compiler"
    assert machine.build()[0] == "nvcc -allow-unsupported-compiler"


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_it_follows_the_variables_that_cmake_users_set(machine, variable):
    nvcc = machine.nvcc("12.8", "opt/cuda")
    os.environ[variable] = str(machine.root / "opt/cuda")
    os.environ["CMAKE_ARGS"] = "-DCMAKE_CUDA_ARCHITECTURES='80;89'"
    assert machine.build() == (nvcc, "80;89")


def test_a_host_compiler_that_every_nvcc_refuses_is_named_as_the_cause(machine):
    machine.cards(H100)
    machine.nvcc("13.0", "site/nvidia/cu13", refuses="g++-99")
    os.environ["CUDAHOSTCXX"] = "g++-99"
    with pytest.raises(SystemExit, match=r"(?s)Unsupported: g\+\+-99.*name one in CUDAHOSTCXX"):
        machine.build()


def test_an_installed_pytorch_is_not_fetched_again(machine):
    assert "torch>=2.10" in backend._requirements(None)
    machine.program("installed/torch/include/torch/csrc/stable/c/shim.h", "")
    assert "torch>=2.10" not in backend._requirements(None)


def test_free_threaded_python_gets_a_plain_message(machine, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
    with pytest.raises(SystemExit, match="does not support free-threaded Python"):
        backend.get_requires_for_build_wheel()
