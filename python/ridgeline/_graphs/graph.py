"""Captures one call, and replays it."""

import contextlib
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ridgeline._graphs.arguments import Arguments
from ridgeline._graphs.audit import Audit, users_place
from ridgeline._graphs.gpu import Gpu
from ridgeline._graphs.results import Result
from ridgeline._graphs.snapshot import Snapshot
from ridgeline._graphs.values import UnreplayableError
from ridgeline._torch import internals

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Makes an ordinary call of the model."""


def _host_randomness(snapshot: Snapshot) -> bytes:
    """The states of Python's and NumPy's generators. The audit sees PyTorch's."""
    states: list[object] = [random.getstate()]
    states += [g.getstate() for g in snapshot.found.values() if type(g) is random.Random]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        kinds = (numpy.Generator, numpy.RandomState)
        states += [g for g in snapshot.found.values() if type(g) in kinds]
        states.append(numpy.get_state(legacy=False))
    return pickle.dumps(states)


@contextlib.contextmanager
def _capture_setting() -> Iterator[None]:
    # In inference mode the audit would get composite ops, and miss the waits inside them. And a
    # graph must make its own casts of the weights, since autocast's cached ones are soon freed.
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        with torch.inference_mode(False), torch.no_grad(), internals.visible_host_copies():
            yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caches)


class Graph:
    def __init__(self, gpu: Gpu, run: Run, arguments: Arguments, snapshot: Snapshot) -> None:
        self._gpu = gpu
        with _capture_setting(), gpu.capture() as self._graph:
            self._inputs = [torch.empty_like(tensor) for tensor in arguments.tensors]
            args, kwargs = arguments.with_tensors(self._inputs)
            with Audit(gpu.device, self._inputs, snapshot.storages) as audit:
                value = run(args, kwargs)
        if audit.obstacle is not None:
            raise UnreplayableError(audit.obstacle)
        self._result = Result(value, snapshot.found)

    def replay(self, arguments: Arguments) -> Any:
        """Needs the GPU's lock."""
        stream = self._gpu.begin_turn()
        try:
            for own, given in zip(self._inputs, arguments.tensors, strict=True):
                own.copy_(given)
            self._graph.replay()
            return self._result.copy()
        finally:
            self._gpu.end_turn(stream)


class Rehearsal:
    """An ordinary call, which shows whether skipping its Python would change anything."""

    def __init__(self, gpu: Gpu, run: Run, arguments: Arguments, snapshot: Snapshot) -> None:
        self._gpu, self._run, self._arguments, self._snapshot = gpu, run, arguments, snapshot
        randomness, offset = _host_randomness(snapshot), gpu.random_offset()
        self.value = run(arguments.args, arguments.kwargs)
        self._is_random_on_host = _host_randomness(snapshot) != randomness
        self._is_random = gpu.random_offset() != offset

    def capture(self) -> Graph:
        """Raises `UnreplayableError`, and nothing else."""
        try:
            return self._checked_graph()
        except UnreplayableError:
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {error}".splitlines()[0]
            place = users_place(traceback.extract_tb(error.__traceback__))
            raise UnreplayableError(f"its capture raised {text}{place}") from None

    def _check_model(self) -> None:
        if (path := self._snapshot.change()) is not None:
            raise UnreplayableError(f"it changes its attribute {path}")

    def _checked_graph(self) -> Graph:
        self._check_model()
        if not self._arguments.are_unchanged():
            raise UnreplayableError("it changes a list or dict that it is given")
        if self._is_random_on_host:
            raise UnreplayableError("it draws random numbers on the host")
        kept = self._snapshot.found
        expected = Result(self.value, kept)
        try:
            graph = Graph(self._gpu, self._run, self._arguments, self._snapshot)
            self._check_model()
        except BaseException:
            self._snapshot.put_back()
            raise
        # Such as where an extension launches on the default stream, which a capture does not see.
        if not (
            self._is_random or Result(graph.replay(self._arguments), kept).is_close_to(expected)
        ):
            raise UnreplayableError("a trial replay gave another result")
        return graph
