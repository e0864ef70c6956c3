"""A finished profile, and the files that it is kept in."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from ridgeline._profiler import page, text
from ridgeline._profiler.records import TIMES, LineStats, Measurements

_FORMAT, _VERSION = "ridgeline-profile", 1


def _write(path: str | os.PathLike[str], content: str) -> Path:
    path, rank = Path(path), os.environ.get("RANK", "")
    if rank.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1":
        path = path.with_stem(f"{path.stem}.rank{rank}")
    path.write_text(content, encoding="utf-8")
    return path


def _checked(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{name} is {value!r:.40}, which is no {kind.__name__}")
    return value


def _strings(values: Any, name: str) -> list[str]:
    return [_checked(value, str, name) for value in _checked(values, list, name)]


def _line_from(stored: dict[str, Any]) -> LineStats:
    return LineStats(
        **{name: _checked(stored[name], str, name) for name in ("file", "function", "source")},
        **{name: _checked(stored[name], int, name) for name in ("line", "hits", *TIMES)},
        replaceable=tuple(_strings(stored["replaceable"], "replaceable")),
    )


@dataclasses.dataclass(frozen=True)
class Report(Measurements):
    """From `LineProfile.report()` or `Report.load()`."""

    def dump_string(self) -> str:
        """The source with its figures, then the hottest lines. Empty if nothing ran."""
        return text.everything(self) if self.lines or self.gpu_ns_without_line else ""

    def save_json(self, path: str | os.PathLike[str]) -> Path:
        """Returns the path, which has the rank in its name in a job of several processes."""
        document = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        return _write(path, json.dumps(document, indent=1) + "\n")

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Returns the path, as `save_json` does."""
        return _write(path, page.render(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads what `save_json` wrote, in this release or an earlier one."""
        try:
            document = _checked(json.loads(Path(path).read_bytes()), dict, "the document")
            if document.get("format") != _FORMAT:
                raise ValueError(f'its "format" is not "{_FORMAT}"')
            if document["version"] != _VERSION:
                raise ValueError(f"version {document['version']!r} needs a newer Ridgeline")
            return cls(
                [_line_from(line) for line in _checked(document["lines"], list, "lines")],
                _checked(document["gpu_ns_without_line"], int, "gpu_ns_without_line"),
                _strings(document["warnings"], "warnings"),
                {
                    file: {int(number): _checked(s, str, "a source") for number, s in shown.items()}
                    for file, shown in document["sources"].items()
                },
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be read as a profile: {problem}") from None
