"""Which cards to build for, and with which compiler."""

import os
import re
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
_DRIVER_FOR_CUDA_13 = 580
_PORTABLE = "all"  # cmake/cuda.cmake has the list


class Card(NamedTuple):
    name: str
    capability: int
    """90 for 9.0."""
    driver: int
    """The release, such as 580."""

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
    query = "--query-gpu=name,compute_cap,driver_version"
    table = _run("nvidia-smi", query, "--format=csv,noheader").stdout
    rows = re.findall(r"^(.+), (\d+)\.(\d), (\d+)\.", table, re.MULTILINE)
    return sorted(
        {Card(name, int(major + minor), int(driver)) for name, major, minor, driver in rows}
    )


def _compilers() -> Iterator[str]:
    toolkits = [os.environ.get("CUDA_HOME"), USUAL_TOOLKIT]
    toolkits += [f"{folder}/nvidia/cu13" for folder in sys.path]
    for folder in [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]:
        if found := shutil.which("nvcc", path=folder):
            yield found


def _obstacle(nvcc: str, cards: list[Card]) -> str | None:
    """Why this compiler cannot serve."""
    release = shutil.which(nvcc) and re.search(
        r"release (\d+)\.(\d+)", _run(nvcc, "--version").stdout
    )
    if not release:
        return "it does not run"
    version = (int(release[1]), int(release[2]))
    if version < _OLDEST_TOOLKIT:
        return f"CUDA {release[1]}.{release[2]} is older than 12.8"
    if version >= (13, 0) and any(card.driver < _DRIVER_FOR_CUDA_13 for card in cards):
        return f"CUDA {release[1]} is too new for the driver"
    # It may not know a card, or may refuse the host's compiler, or may lack headers.
    host = [f"-ccbin={name}" for name in [os.environ.get("CUDAHOSTCXX")] if name]
    targets = [f"-gencode=arch=compute_{card.target},code=sm_{card.target}" for card in cards]
    source = "#include <nvtx3/nvToolsExt.h>\n"
    trial = _run(nvcc, *host, *targets, "-std=c++20", "-M", "-x", "cu", "-", input=source)
    return None if trial.returncode == 0 else trial.stderr.strip()


def plan(chosen: str | None, asked: str | None) -> Plan:
    """From the compiler and the targets that the user may have named.

    Exits if GPU code is wanted and no compiler can be had.
    """
    seen = find_cards()
    notes = [
        f"{card} is too old for the GPU code." for card in seen if card.capability < _OLDEST_CARD
    ]
    # Code that was asked for may be for another machine.
    cards = [] if asked else [card for card in seen if card.capability >= _OLDEST_CARD]
    if asked:
        targets, purpose = asked, f"CUDAARCHS={asked}"
    elif cards:
        targets = ";".join(sorted({f"{card.target}-real" for card in cards}))
        purpose = " and ".join(map(str, cards))
    else:
        targets, purpose = _PORTABLE, "every supported card, since none was found here"

    for nvcc in [shutil.which(chosen) or chosen] if chosen else dict.fromkeys(_compilers()):
        obstacle = _obstacle(nvcc, cards)
        if obstacle is None:
            return Plan("\n".join([*notes, f"Building with {nvcc} for {purpose}."]), nvcc, targets)
        notes.append(f"Cannot use {nvcc}: {obstacle}")

    if chosen:
        sys.exit("\n".join([*notes, "Name another compiler in CUDACXX, or unset it."]))
    if not cards and not asked:
        notes.append("Building for the CPU only: found neither a card nor a usable CUDA compiler.")
        return Plan("\n".join(notes))
    if any(card.driver < _DRIVER_FOR_CUDA_13 for card in cards):
        notes.append(
            f"Found no CUDA compiler for {purpose}, and the one on PyPI is too new for driver"
            f" {cards[0].driver}. Update the driver to release {_DRIVER_FOR_CUDA_13} or later, or"
            " install the CUDA 12.8 toolkit. To do without the GPU, give pip"
            f" --config-settings={SWITCH}=OFF."
        )
        sys.exit("\n".join(notes))
    return Plan("\n".join([*notes, f"Found no CUDA compiler for {purpose}."]), needs_compiler=True)
