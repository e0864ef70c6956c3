"""Results as tables, JSON and a chart."""

import collections
import dataclasses
import json
import statistics
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import ridgeline
from ridgeline._bench.result import COMPILED, EAGER, OURS, Result
from ridgeline._bench.timing import device_name


def _ratios(result: Result) -> dict[str, float]:
    if result.ratios:
        return result.ratios
    if result.by_peer:
        return {f"speed-up over {name}": ratio for name, ratio in result.speedups().items()}
    return {"speed-up": result.speedup()}


def _cells(result: Result) -> dict[str, str]:
    cells = {"workload": result.name}
    if result.stream is not None:
        cells["S"] = f"{result.stream:.1f}"
    for name, phases in result.times.items():
        cells[name] = " / ".join(f"{time:.1f}" for time in phases.values())
        if name == OURS and result.stream is not None:
            cells["in S"] = " / ".join(f"{time / result.stream:.2f}" for time in phases.values())
    if result.without is not None:
        cells["without"] = " / ".join(f"{time:.2f}" for time in result.without.values())
        cells["share of eager's cost"] = " / ".join(
            f"{(result.times[OURS][phase] - base) / (result.times[EAGER][phase] - base):.2f}"
            for phase, base in result.without.items()
        )
    cells |= {heading: f"{ratio:.2f}" for heading, ratio in _ratios(result).items()}
    for heading, figures in result.extras.items():
        cells[heading] = " / ".join(f"{figure:.0f}" for figure in figures.values())
    return cells


def print_tables(results: list[Result], device: torch.device) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(f"{device_name(device)}, PyTorch {torch.__version__}")
    console.print("Pairs are forward / step. S is one elementwise kernel over the same tensor.")
    console.print("The speed-up is in the last figure, over the fastest peer.")
    for title in dict.fromkeys(result.table for result in results):
        members = [result for result in results if result.table == title]
        rows = [_cells(result) for result in members]
        table = Table(box=box.MARKDOWN)
        headings = max(rows, key=len)
        for heading in headings:
            table.add_column(
                heading, justify="left" if heading == "workload" else "right", overflow="fold"
            )
        for row in rows:
            table.add_row(*(row.get(heading, "") for heading in headings))
        ratios = collections.defaultdict(list)  # a peer may have failed on some workloads
        for result in members:
            for heading, ratio in _ratios(result).items():
                ratios[heading].append(ratio)
        means = ", ".join(
            f"{heading} {statistics.geometric_mean(column):.2f}"
            for heading, column in ratios.items()
        )
        console.print(f"\n{title} (geometric mean {means})", table)


def write_json(results: list[Result], device: torch.device, path: Path) -> None:
    document = {
        "ridgeline": ridgeline.__version__,
        "torch": torch.__version__,
        "device": device_name(device),
        "results": [dataclasses.asdict(r) | {"speedup": r.speedup()} for r in results],
    }
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _in_best_layouts(results: list[Result]) -> list[Result]:
    """One result for a model, since its user is free to choose the layout."""
    merged: dict[str, Result] = {}
    for result in results:
        name = result.name.removesuffix("-cl") if result.name.startswith("model-") else result.name
        best = merged.setdefault(name, Result(name, result.table, {}))
        for implementation, phases in result.times.items():
            faster = implementation not in best.times or (
                result.headline(implementation) < best.headline(implementation)
            )
            if faster:
                best.times[implementation] = phases
    return list(merged.values())


def draw_chart(results: list[Result], device: torch.device, path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in _in_best_layouts(results) if EAGER in result.times]
    figure = Figure(figsize=(8, 1.4 + 0.36 * len(results)), layout="constrained")
    axes = figure.add_subplot()
    for offset, name, colour in ((-0.2, OURS, "#1f6f8b"), (0.2, COMPILED, "#b8b8b8")):
        shown = [(row, result) for row, result in enumerate(results) if name in result.times]
        if shown:
            speedups = [result.headline(EAGER) / result.headline(name) for _, result in shown]
            rows = [row + offset for row, _ in shown]
            bars = axes.barh(rows, speedups, 0.4, label=name, color=colour)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.set_xlabel("speed-up over eager PyTorch")
    axes.set_title(device_name(device))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
