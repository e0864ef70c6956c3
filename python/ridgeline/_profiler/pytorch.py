"""Watches a few of PyTorch's functions: for backward passes, and for layers to give hints on."""

import contextlib
import heapq
import importlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ridgeline._profiler.native import native

_AUTOGRAD = "torch.autograd.graph"
_UNNUMBERED = 2**64 - 1
# PyTorch 2.16 frees a chain of nodes that Python has seen by recursion. 70,000 overflow the stack.
_MOST_DEPTH = 20_000
_TOO_DEEP = "Some backward time is on the wrong lines: a graph was too deep to follow"
_NEVER, _AT_FIRST, _ALWAYS = range(3)  # as in the native tracer
_WATCHED = {
    (_AUTOGRAD, "_engine_run_backward"): _ALWAYS,
    ("torch.nn.modules.batchnorm", "_BatchNorm.forward"): _AT_FIRST,
    ("torch.nn.modules.instancenorm", "_InstanceNorm.forward"): _AT_FIRST,
    ("torch.nn.modules.normalization", "GroupNorm.forward"): _AT_FIRST,
    ("torch.nn.utils.parametrizations", "_WeightNorm.forward"): _AT_FIRST,
    ("torch.nn.utils.weight_norm", "WeightNorm.__call__"): _AT_FIRST,
}


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals[frame.f_code.co_varnames[0]]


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


def _is_compiling() -> bool:
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiled_autograd, "compiled_autograd_enabled", False):
        return True
    guards = sys.modules.get("torch._guards")
    return guards is not None and guards.TracingContext.try_get() is not None


def _hide_from_dynamo(functions: list[Any]) -> None:
    """It would compile them, and all that they call, inside a compiled function."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def _replaceable_name(layer: Any) -> str | None:
    if type(layer).__name__.endswith("WeightNorm"):
        return "weight norm" if type(layer).__module__.startswith("torch.") else None
    try:
        install = importlib.import_module("ridgeline._accelerate.install")
    except ImportError:  # built without PyTorch, or this one is too old
        return None
    return type(layer).__name__ if install.would_swap(layer) else None


class Watcher:
    def __init__(self, tracer: object, classify: Callable[..., object]) -> None:
        self.hints: dict[tuple[str, int], dict[type, str]] = {}
        self.warnings: list[str] = []
        self._tracer = tracer
        self._callbacks = [classify, Watcher.sampled, Watcher.entered, Watcher.left]
        self._passes: dict[FrameType, tuple[object, list[Any]]] = {}
        self._counts_nodes = False

    def look_for_autograd(self) -> None:
        if self._counts_nodes or _AUTOGRAD not in sys.modules:
            return
        self._counts_nodes = True
        with contextlib.suppress(AttributeError):  # private names
            _hide_from_dynamo(self._callbacks)
        if not native.count_nodes():
            self.warnings.append("Backward time is on the calling line: this PyTorch is unknown")

    def watch_for(self, module: str, function: str) -> int:
        self.look_for_autograd()
        return _WATCHED.get((module, function), _NEVER)

    def sampled(self, frame: FrameType) -> None:
        """A layer is about to run."""
        layer, place = _first_argument(frame), native.current_line(self._tracer)
        if place is None or type(layer) in self.hints.get(place, ()):
            return
        if (name := _replaceable_name(layer)) is not None:
            self.hints.setdefault(place, {})[type(layer)] = name

    def entered(self, frame: FrameType) -> None:
        """A backward pass is about to run."""
        if _is_compiling():
            return
        nodes, complete = _nodes_behind(_first_argument(frame))
        if not complete and _TOO_DEEP not in self.warnings:
            self.warnings.append(_TOO_DEEP)
        run, hooks = native.begin_backward(self._tracer, list(nodes.values()))
        handles = [node.register_prehook(hook) for node, hook in zip(nodes, hooks, strict=True)]
        self._passes[frame] = run, handles

    def left(self, frame: FrameType) -> None:
        if (found := self._passes.pop(frame, None)) is not None:
            run, handles = found
            native.end_backward(run)
            for handle in handles:
                handle.remove()

    def stop(self) -> None:
        for frame in list(self._passes):
            self.left(frame)
