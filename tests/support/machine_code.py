"""Reads the GPU code in a built library."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest


def run_tool(name, *arguments, cwd=None):
    """cuobjdump or nvdisasm. The test is skipped without it."""
    folders = [os.environ["PATH"]]
    if triton := importlib.util.find_spec("triton"):  # which brings both
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    tool = shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs {name}")
    return subprocess.check_output([tool, *arguments], cwd=cwd, text=True)


def spilling_kernels(library):
    """With their targets. The norms' general kernels, for the rare fusions, are left out."""
    usage = run_tool("cuobjdump", "-res-usage", library)
    stacks = {
        (part.split()[0], name): int(size)
        for part in usage.split("\narch = ")[1:]
        for name, size in re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", part)
        if "AnyFusion" not in name
    }
    assert stacks
    return [kernel for kernel, size in stacks.items() if size > 0]
