"""Arranges layers by their names."""

import dataclasses
from collections.abc import Iterable, Iterator

from ridgeline._profiler.records import TIMES, LayerStats

_OWN_TIMES = [name for name in TIMES if name != "time_ns"]


@dataclasses.dataclass
class Node:
    layer: LayerStats
    label: str
    """Its name within its parent."""
    depth: int
    children: list["Node"]
    total: LayerStats
    """With the times of the layers inside it."""


def added(first: LayerStats, second: LayerStats, names: Iterable[str] = _OWN_TIMES) -> LayerStats:
    sums = {name: getattr(first, name) + getattr(second, name) for name in names}
    return dataclasses.replace(first, **sums)


def _walk(nodes: list[Node], depth: int) -> Iterator[Node]:
    for node in nodes:
        node.depth = depth
        yield node
        yield from _walk(node.children, depth + 1)
        for child in node.children:
            node.total = added(node.total, child.total)


def nodes_of(layers: Iterable[LayerStats]) -> list[Node]:
    """Each is followed by those inside it. A container that is never called has no node."""
    nodes = [Node(layer, layer.name or layer.model, 0, [], layer) for layer in layers]
    by_name = {(node.layer.model, node.layer.name): node for node in nodes}
    roots: list[Node] = []
    for node in nodes:
        parent, name = None, node.layer.name
        while name and parent is None:
            name = name.rpartition(".")[0]
            parent = by_name.get((node.layer.model, name))
        node.label = node.label.removeprefix(f"{name}.")
        (roots if parent is None else parent.children).append(node)
    return list(_walk(roots, 0))


def by_kind(layers: Iterable[LayerStats]) -> list[LayerStats]:
    """The sums of each kind's own times."""
    kinds: dict[str, LayerStats] = {}
    for layer in layers:
        known = kinds.get(layer.kind)
        kinds[layer.kind] = layer if known is None else added(known, layer, ["calls", *_OWN_TIMES])
    return list(kinds.values())
