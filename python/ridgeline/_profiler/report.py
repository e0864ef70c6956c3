"""A finished profile, and the files that it is kept in."""

import dataclasses
import functools
import json
import os
import types
import typing
from pathlib import Path
from typing import Any

from ridgeline._profiler import page, text
from ridgeline._profiler.records import Measurements

# Keys that are added with a default need no new version.
FORMAT, _VERSION = "ridgeline-profile", 1


def ranked_path(path: str | os.PathLike[str]) -> Path:
    """With the rank in its name, in a job of several processes."""
    path, rank = Path(path), os.environ.get("RANK", "")
    if rank.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1":
        return path.with_stem(f"{path.stem}.rank{rank}")
    return path


def _write(path: str | os.PathLike[str], content: str) -> Path:
    path = ranked_path(path)
    path.write_text(content, encoding="utf-8")
    return path


def _checked(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise TypeError(f"{name} is {value!r:.40}, which is no {kind.__name__}")
    if type(value) is int and value.bit_length() > 64:
        raise ValueError(f"{name} is too large")
    return value


@functools.cache
def _fields_of(kind: Any) -> list[tuple[str, Any, bool]]:
    """Each one's name and type, and whether it is required."""
    missing = dataclasses.MISSING
    return [
        (field.name, field.type, field.default is missing and field.default_factory is missing)
        for field in dataclasses.fields(kind)
    ]


def _parsed(value: Any, kind: Any, name: str) -> Any:
    """JSON's value as the annotated type."""
    outer, inner = typing.get_origin(kind), typing.get_args(kind)
    if outer is types.UnionType:
        return None if value is None else _parsed(value, inner[0], name)
    if outer in (list, tuple):
        return outer(_parsed(each, inner[0], name) for each in _checked(value, list, name))
    if outer is dict:
        items = _checked(value, dict, name).items()
        return {inner[0](key): _parsed(each, inner[1], name) for key, each in items}
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return _checked(value, kind, name)
    stored = _checked(value, dict, name)
    fields = ((key, each) for key, each, required in _fields_of(kind) if required or key in stored)
    return kind(**{key: _parsed(stored[key], each, key) for key, each in fields})


@dataclasses.dataclass(frozen=True)
class Report(Measurements):
    """From `LineProfile.report()` or `Report.load()`."""

    def dump_string(self) -> str:
        """The findings, the layers, the source and the hottest lines. Empty if nothing ran."""
        ran = self.lines or self.layers or self.gpu_ns_without_line
        return text.render(self, with_source=True) if ran else ""

    def save_json(self, path: str | os.PathLike[str]) -> Path:
        """Returns the path, which has the rank in its name in a job of several processes."""
        document = {"format": FORMAT, "version": _VERSION, **vars(self)}
        return _write(path, json.dumps(document, indent=1, default=vars) + "\n")

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Returns the path, as `save_json` does."""
        return _write(path, page.render(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads what `save_json` wrote, in this release or an earlier one."""
        try:
            document = _checked(json.loads(Path(path).read_bytes()), dict, "the document")
            if document.get("format") != FORMAT:
                raise ValueError(f'its "format" is not "{FORMAT}"')
            if document["version"] != _VERSION:
                raise ValueError(f"version {document['version']!r} needs a newer Ridgeline")
            return _parsed(document, cls, "the document")
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be read as a profile: {problem}") from None
