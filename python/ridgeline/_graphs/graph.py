"""Captures one call, and replays it."""

import contextlib
import dataclasses
import functools
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ridgeline._graphs.arguments import Arguments
from ridgeline._graphs.audit import DRAWS_ON_HOST, Audit, users_place
from ridgeline._graphs.gpu import Gpu
from ridgeline._graphs.results import Result
from ridgeline._graphs.snapshot import Snapshot
from ridgeline._graphs.values import UnreplayableError
from ridgeline._torch import internals

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Makes an ordinary call of the model."""

_LEAST_TIMED_SECONDS = 5e-3
"""One timing of a shorter call says little."""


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


class LastingError(UnreplayableError):
    """The same call of the same model would be refused again."""


@dataclasses.dataclass
class Graph:
    gpu: Gpu
    captured: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Result
    draws: list[Callable[[], object]]
    """They leave the host's generator as an ordinary call would."""
    is_used: bool = False

    def replay(self, arguments: Arguments) -> Any:
        """Needs the GPU's lock."""
        stream = self.gpu.begin_turn()
        try:
            for own, given in zip(self.inputs, arguments.tensors, strict=True):
                own.copy_(given)
            self.captured.replay()
            for draw in self.draws:
                draw()
            return self.result.copy()
        finally:
            self.gpu.end_turn(stream)


class Attempt:
    """To make a graph of one call. It needs the GPU's lock."""

    def __init__(self, gpu: Gpu, run: Run, arguments: Arguments, snapshot: Snapshot) -> None:
        self.gpu, self._run, self._arguments, self._snapshot = gpu, run, arguments, snapshot
        self._is_random = self._is_random_on_host = False
        self._seconds = 0.0

    def rehearse(self) -> Any:
        """The ordinary call, which also shows whether skipping its Python would change anything."""
        randomness, offset = _host_randomness(self._snapshot), self.gpu.random_offset()
        call = functools.partial(self._run, self._arguments.args, self._arguments.kwargs)
        result, self._seconds = self.gpu.timed(call)
        self._is_random_on_host = _host_randomness(self._snapshot) != randomness
        self._is_random = self.gpu.random_offset() != offset
        return result

    def capture(self, rehearsed: Any) -> Graph:
        """Raises `UnreplayableError`, and no other error."""
        try:
            return self._checked_graph(rehearsed)
        except UnreplayableError:
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {error}".splitlines()[0]
            place = users_place(traceback.extract_tb(error.__traceback__))
            raise UnreplayableError(f"its capture raised {text}{place}") from None

    def _check_model(self) -> None:
        if (path := self._snapshot.change()) is not None:
            raise UnreplayableError(f"it changes its attribute {path}")

    def _checked_graph(self, rehearsed: Any) -> Graph:
        self._check_model()
        if not self._arguments.are_unchanged():
            raise UnreplayableError("it changes a list or dict that it is given")
        if self._is_random_on_host:
            raise UnreplayableError(DRAWS_ON_HOST)
        expected = Result(rehearsed, self._snapshot.found)
        graph = self._audited_graph()
        self._check_model()
        if not self._is_random:  # a trial would use up random numbers
            self._try_out(dataclasses.replace(graph, draws=[]), expected)
        return graph

    def _try_out(self, graph: Graph, expected: Result) -> None:
        replay = functools.partial(graph.replay, self._arguments)
        result, seconds = self.gpu.timed(replay)
        # An extension may launch on the default stream, which a capture does not see.
        if not Result(result, self._snapshot.found).is_close_to(expected):
            raise LastingError("a trial replay gave another result")
        # A model may choose slower kernels in a capture, as transformers does for attention.
        limit = max(self._seconds, _LEAST_TIMED_SECONDS)
        if seconds > limit and self.gpu.timed(replay)[1] > limit:
            raise UnreplayableError("a trial replay was no faster")

    def _audited_graph(self) -> Graph:
        audit = Audit(self.gpu.device, self._snapshot.storages)
        try:
            with _capture_setting(), self.gpu.capture() as captured:
                inputs = [torch.empty_like(tensor) for tensor in self._arguments.tensors]
                audit.add_inputs(inputs)
                with audit:
                    result = self._run(*self._arguments.with_tensors(inputs))
        except BaseException as error:
            self._snapshot.put_back(audit.is_captured)
            if audit.unread_draws and "meta device" in str(error):  # `numpy` asks without an op
                audit.obstacle = audit.obstacle or DRAWS_ON_HOST
            if audit.obstacle is None or not isinstance(error, Exception):
                raise
        if audit.obstacle is not None:
            raise LastingError(audit.obstacle)
        kept = Result(result, self._snapshot.found)
        return Graph(self.gpu, captured, inputs, kept, audit.unread_draws)
