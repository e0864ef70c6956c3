"""The build backend: scikit-build-core's, fitted to the machine that it runs on."""

import os
import re
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import Any

from scikit_build_core import build as _build
from scikit_build_core.build import build_sdist as build_sdist
from scikit_build_core.build import get_requires_for_build_sdist as get_requires_for_build_sdist
from scikit_build_core.build import (
    prepare_metadata_for_build_editable as prepare_metadata_for_build_editable,
)
from scikit_build_core.build import (
    prepare_metadata_for_build_wheel as prepare_metadata_for_build_wheel,
)

from ridgeline_backend import cuda

Settings = dict[str, Any]

# A handler built with an older jaxlib's headers runs on a newer one, but not the other way round.
# A later Python goes without the JAX binding, so that a missing jaxlib cannot stop the install.
_JAXLIB = ["jaxlib==0.10.2; python_version < '3.15'", "jaxlib==0.11.1; python_version == '3.15'"]


def _torch_requirements() -> list[str]:
    """Only its stable headers are needed, and pip would fetch gigabytes for a second copy."""
    header = Path(sysconfig.get_path("platlib"), "torch/include/torch/csrc/stable/c/shim.h")
    return [] if header.exists() else ["torch>=2.10"]


def _cmake_definitions(settings: Settings) -> dict[str, str]:
    arguments = " ".join(shlex.split(os.environ.get("CMAKE_ARGS", "")))
    defined = dict(re.findall(r"-D ?(\w+)(?::\w+)?=(\S+)", arguments))
    return defined | {key.removeprefix("cmake.define."): value for key, value in settings.items()}


def _plan(settings: Settings | None) -> cuda.Plan:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit(
            "Ridgeline does not support free-threaded Python. Install it in an ordinary Python,"
            " 3.11 or later."
        )
    defined = _cmake_definitions(settings or {})
    if defined.get("RIDGELINE_CUDA", "ON").upper() in ("OFF", "FALSE", "NO", "0"):
        return cuda.Plan("Building for the CPU only, as asked.")
    return cuda.plan(
        defined.get("CMAKE_CUDA_COMPILER", os.environ.get("CUDACXX")),
        defined.get("CMAKE_CUDA_ARCHITECTURES", os.environ.get("CUDAARCHS")),
        defined.get("CMAKE_CUDA_HOST_COMPILER", os.environ.get("CUDAHOSTCXX")),
    )


def _requirements(settings: Settings | None) -> list[str]:
    compiler = [cuda.COMPILER_REQUIREMENT] if _plan(settings).needs_compiler else []
    return [*compiler, *_torch_requirements(), *_JAXLIB]


def _configured(settings: Settings | None) -> Settings:
    plan = _plan(settings)
    if plan.needs_compiler:
        sys.exit(
            f"{plan.summary}\nIf nvcc needs another g++, name one in CUDAHOSTCXX. If this build is"
            f" not isolated, pip has fetched no nvcc: pip install '{cuda.COMPILER_REQUIREMENT}'"
        )
    print(plan.summary, flush=True)
    if plan.nvcc is not None:
        os.environ.update(CUDACXX=plan.nvcc, CUDAARCHS=plan.targets)
        # NVIDIA's wheels have their libraries in lib/, and their nvcc looks in lib64/.
        folders = [os.environ.get("LIBRARY_PATH"), str(Path(plan.nvcc).parent.parent / "lib")]
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return {cuda.SWITCH: "OFF" if plan.nvcc is None else "ON", **(settings or {})}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return _requirements(config_settings) + _build.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return _requirements(config_settings) + _build.get_requires_for_build_editable(config_settings)


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _build.build_wheel(wheel_directory, _configured(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _build.build_editable(wheel_directory, _configured(config_settings), metadata_directory)
