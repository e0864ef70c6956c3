"""Rules for the Python source that no linter checks."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[3] / "python"
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in SOURCE.rglob("*.py")
}


def imports(name):
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            paths = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (path if path in TREES else node.module for path in paths)


def test_no_import_circles():
    graph = {name: set(imports(name)) & set(TREES) - {"ridgeline"} for name in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


@pytest.mark.parametrize(
    "package", ["_accelerate", "_graphs", "_run", "_norm", "_weight_norm", "_torch", "_layers"]
)
def test_pytorchs_private_names_are_in_one_file(package):
    names = {name for name in TREES if name.startswith(f"ridgeline.{package}")}
    nodes = [n for name in names - {"ridgeline._torch.internals"} for n in ast.walk(TREES[name])]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    ours |= {node.attr for node in stores if ast.unparse(node.value) == "self"}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    private = {name for name in used if name.startswith("_") and not name.startswith("__")}
    assert nodes
    pythons = {"_asdict", "_current_frames", "_fields", "_getframe", "_reconstructor", "_replace"}
    assert private - ours <= pythons
