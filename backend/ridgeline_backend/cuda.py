"""Which cards to build for, and with which compiler."""

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

SWITCH = "cmake.define.RIDGELINE_CUDA"

# PyTorch pins this package too, so the minor version is left open. CUDA 12's wheels have no nvcc.
COMPILER_REQUIREMENT = "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl,nvtx,cupti]==13.*"

USUAL_TOOLKIT = "/usr/local/cuda"

_OLDEST_CARD = 75
_OLDEST_TOOLKIT = (12, 8)
_PORTABLE = "all"  # cmake/cuda.cmake has the list


class Card(NamedTuple):
    name: str
    capability: int
    """90 for 9.0."""

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability})"

    @property
    def target(self) -> str:
        return "90a" if self.capability == 90 else str(self.capability)


class Plan(NamedTuple):
    summary: str
    nvcc: str | None = None
    targets: str = ""
    needs_compiler: bool = False


def _run(*command: str, input: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=input, capture_output=True, text=True, errors="replace")


def find_cards() -> list[Card]:
    if shutil.which("nvidia-smi") is None:
        return []
    table = _run("nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader").stdout
    rows = re.findall(r"^(.+), (\d+)\.(\d)$", table, re.MULTILINE)
    return sorted({Card(name, int(major + minor)) for name, major, minor in rows})


def driver_lacks_cuda_13() -> bool:
    """Asks the driver's library, which a container may have in a newer release than the host."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return 0 < version.value < 13000


def _compilers() -> Iterator[str]:
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), USUAL_TOOLKIT]
    toolkits += [f"{folder}/nvidia/cu13" for folder in sys.path]
    for folder in [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]:
        if found := shutil.which("nvcc", path=folder):
            yield found


def _obstacle(nvcc: str, cards: list[Card], host: str | None) -> str | None:
    """Why this compiler cannot serve."""
    release = re.search(r"release (\d+)\.(\d+)", _run(nvcc, "--version").stdout)
    if not release:
        return "it does not run"
    version = (int(release[1]), int(release[2]))
    if version < _OLDEST_TOOLKIT:
        return f"CUDA {release[1]}.{release[2]} is older than 12.8"
    if version >= (13, 0) and cards and driver_lacks_cuda_13():
        return f"CUDA {release[1]} is too new for the driver"
    # It may not know a card, or may refuse the host's compiler, or may lack headers.
    flags = [f"-gencode=arch=compute_{card.target},code=sm_{card.target}" for card in cards]
    flags += [f"-ccbin={host}"] * bool(host) + shlex.split(os.environ.get("CUDAFLAGS", ""))
    source = "#include <nvtx3/nvToolsExt.h>\n"
    trial = _run(nvcc, *flags, "-std=c++20", "-M", "-x", "cu", "-", input=source)
    return None if trial.returncode == 0 else trial.stderr.strip()


def _targets(cards: list[Card], asked: str | None) -> tuple[str, str]:
    """For CMake, and in words."""
    if asked:
        return asked, f"CUDAARCHS={asked}"
    if not cards:
        return _PORTABLE, "every supported card, since none was found here"
    targets = sorted({f"{card.target}-real" for card in cards})
    return ";".join(targets), " and ".join(map(str, cards))


def plan(chosen: str | None, asked: str | None, host: str | None) -> Plan:
    """From the nvcc, the targets and the host compiler that the user may have named.

    Exits if there is a card and no compiler can be had for it.
    """
    # Code that was asked for may be for another machine.
    seen = [] if asked else find_cards()
    cards = [card for card in seen if card.capability >= _OLDEST_CARD]
    notes = [f"{card} is too old for the GPU code." for card in seen if card not in cards]
    targets, purpose = _targets(cards, asked)

    for nvcc in [chosen] if chosen else dict.fromkeys(_compilers()):
        # CMake stops if the chosen one does not work.
        obstacle = None if chosen else _obstacle(nvcc, cards, host)
        if obstacle is None:
            return Plan("\n".join([*notes, f"Building with {nvcc} for {purpose}."]), nvcc, targets)
        notes.append(f"Cannot use {nvcc}: {obstacle}")

    if not cards and not asked:
        notes.append("Building for the CPU only: found neither a card nor a usable CUDA compiler.")
        return Plan("\n".join(notes))
    notes.append(f"Found no usable CUDA compiler for {purpose}.")
    if cards and driver_lacks_cuda_13():
        notes.append(
            "The one on PyPI is too new for the driver. Update the driver to release 580 or later,"
            " or install the CUDA 12.8 toolkit. To do without the GPU, give pip"
            f" --config-settings={SWITCH}=OFF."
        )
        sys.exit("\n".join(notes))
    return Plan("\n".join(notes), needs_compiler=True)
