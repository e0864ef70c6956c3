"""Captures one call, and replays it."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ridgeline._graphs.arguments import Arguments
from ridgeline._graphs.audit import Audit, users_place
from ridgeline._graphs.gpu import Gpu
from ridgeline._graphs.randomness import DRAWS_ON_HOST, Progress, python_states
from ridgeline._graphs.results import Result
from ridgeline._graphs.snapshot import Snapshot
from ridgeline._graphs.values import UnreplayableError
from ridgeline._torch import internals

Run = Callable[..., Any]
"""Makes an ordinary call of the model."""

_LEAST_TIMED_SECONDS = 5e-3
"""One timing of a shorter call says little."""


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
        self._on_gpu, self._on_host = Progress(gpu.generator), Progress(torch.default_generator)
        self._is_random_in_python = False
        self._seconds = 0.0

    def rehearse(self) -> Any:
        """The ordinary call, which also shows whether skipping its Python would change anything."""
        states = python_states(self._snapshot.found.values())
        call = functools.partial(self._run, *self._arguments.args, **self._arguments.kwargs)
        result, self._seconds = self.gpu.timed(call)
        self._is_random_in_python = python_states(self._snapshot.found.values()) != states
        self._on_gpu.end()
        self._on_host.end()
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
        if self._is_random_in_python:
            raise UnreplayableError(DRAWS_ON_HOST)
        expected = Result(rehearsed, self._snapshot.found)
        graph = self._audited_graph()
        self._check_model()
        self._try_out(graph, expected)
        return graph

    def _timed_replay(self, graph: Graph) -> tuple[Any, float]:
        # Other threads may be using the host's generator, so it is left alone if it can be.
        on_host = self._on_host.repeated() if graph.draws else contextlib.nullcontext()
        with self._on_gpu.repeated(), on_host:
            return self.gpu.timed(functools.partial(graph.replay, self._arguments))

    def _try_out(self, graph: Graph, expected: Result) -> None:
        result, seconds = self._timed_replay(graph)
        # An extension may launch on the default stream, which a capture does not see.
        if not Result(result, self._snapshot.found).is_close_to(expected):
            raise LastingError("a trial replay gave another result")
        # A model may choose slower kernels in a capture, as transformers does for attention.
        limit = max(self._seconds, _LEAST_TIMED_SECONDS)
        if seconds > limit and self._timed_replay(graph)[1] > limit:
            raise UnreplayableError("a trial replay was no faster")

    def _audited_graph(self) -> Graph:
        audit = Audit(self.gpu.device, self._snapshot.storages)
        try:
            with _capture_setting(), self.gpu.capture() as captured:
                inputs = [torch.empty_like(tensor) for tensor in self._arguments.tensors]
                audit.add_inputs(inputs)
                args, kwargs = self._arguments.with_tensors(inputs)
                with audit:
                    result = self._run(*args, **kwargs)
        except BaseException as error:
            self._snapshot.put_back(audit.is_captured)
            if audit.unread_draws and "meta " in str(error):  # as from `numpy()`, which is no op
                audit.obstacle = audit.obstacle or DRAWS_ON_HOST
            if audit.obstacle is None or not isinstance(error, Exception):
                raise
        if audit.obstacle is not None:
            raise LastingError(audit.obstacle)
        kept = Result(result, self._snapshot.found)
        return Graph(self.gpu, captured, inputs, kept, audit.unread_draws)
