"""Finds the compiled libraries."""

from pathlib import Path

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
