"""Finds the compiled libraries."""

import importlib.machinery
import importlib.util
from pathlib import Path
from typing import Any

import ridgeline


def library_path(binding: str) -> Path:
    # An editable install has two folders: the sources, and what was built.
    for folder in ridgeline.__path__:
        path = Path(folder, "_lib", f"libridgeline_{binding}.so")
        if path.exists():
            return path
    raise ImportError(
        f"Ridgeline was built without its {binding} binding. Install it again with `pip install .`,"
        " which fetches what the build needs."
    )


def load_module(binding: str, name: str) -> Any:
    """The extension module that a binding holds."""
    loader = importlib.machinery.ExtensionFileLoader(name, str(library_path(binding)))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    return importlib.util.module_from_spec(spec)
