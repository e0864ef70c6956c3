"""Hooks the nodes of a backward pass, so that each one's time goes to where it was made."""

import heapq
from collections.abc import Callable
from typing import Any

from ridgeline._profiler.native import native

_UNNUMBERED = 2**64 - 1
# PyTorch 2.16 frees a chain of nodes that Python has seen by recursion. 70,000 overflow the stack.
_MOST_DEPTH = 20_000
_TOO_DEEP = "Some backward time is on the wrong lines: a graph was too deep to follow"


def _nodes_behind(outputs: Any) -> tuple[dict[Any, int], bool]:
    """With their numbers, and whether that is all of them.

    One without a number, which adds into `.grad`, goes with the node before it.
    """
    numbers: dict[Any, int] = {}
    depths: dict[Any, int] = {}
    # The latest first, so that a node's longest path is known when its turn comes.
    waiting: list[tuple[int, int, Any]] = []

    def reach(node: Any, depth: int) -> None:
        if node in depths:
            depths[node] = max(depths[node], depth)
        elif node is not None and (number := node._sequence_nr()) != _UNNUMBERED:
            numbers[node], depths[node] = number, depth
            heapq.heappush(waiting, (-number, len(depths), node))

    for out in outputs:
        reach(out.grad_fn if hasattr(out, "grad_fn") else out.node, 0)
    while waiting:
        node = heapq.heappop(waiting)[-1]
        if depths[node] >= _MOST_DEPTH:
            return numbers, False
        for earlier, _ in node.next_functions:
            reach(earlier, depths[node] + 1)
    return numbers, True


def follow_pass(tracer: object, outputs: Any, warnings: list[str]) -> Callable[[], None]:
    """Returns what to call when the pass is over."""
    nodes, complete = _nodes_behind(outputs)
    if not complete and _TOO_DEEP not in warnings:
        warnings.append(_TOO_DEEP)
    run, hooks = native.begin_backward(tracer, list(nodes.values()))
    handles = [node.register_prehook(hook) for node, hook in zip(nodes, hooks, strict=True)]

    def end() -> None:
        native.end_backward(run)
        for handle in handles:
            handle.remove()

    return end
