from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

Item = TypeVar("Item")


def with_progress(items: Sequence[Item], label: Callable[[Item], str]) -> Iterator[Item]:
    """Shows a bar on standard error, or a line per item where that is no terminal."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # No refresh thread: it would take the interpreter from the code being timed.
    with Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=len(items))
        for done, item in enumerate(items):
            bar.update(task, description=label(item), completed=done, refresh=True)
            if not console.is_terminal:
                console.print(f"[{done + 1}/{len(items)}] {label(item)}", markup=False)
            yield item
