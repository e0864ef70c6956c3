"""Decides for each call of a model whether to replay it, capture it, or run it as it is."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ridgeline._graphs import gpu as gpus
from ridgeline._graphs import hooks
from ridgeline._graphs.arguments import Arguments, check_setting, setting_key
from ridgeline._graphs.gpu import Gpu
from ridgeline._graphs.graph import Attempt, Graph, LastingError, Run
from ridgeline._graphs.snapshot import Snapshot
from ridgeline._graphs.tally import Tally
from ridgeline._graphs.values import UnreplayableError

MOST_GRAPHS = 32
MOST_KEYS = 1024
"""Of calls that have no graph."""

# A capture costs about ten ordinary calls. So that shapes or attributes that keep changing cannot
# make a model slower, captures are paid for from a budget, which other calls refill.
FULL_BUDGET = 48.0
_PER_REPLAY, _PER_ORDINARY_CALL = 1 / 16, 1 / 512
_UNUSED_GRAPHS = 4
"""For each so many that have never been replayed, a key must come once more to be captured."""

_LOCK_SECONDS = 2
"""The thread that holds the lock may be waiting for this one, inside a `forward`."""


@dataclasses.dataclass
class _Candidate:
    """The calls of one key that has no graph. After a refusal, attempts get ever rarer."""

    calls: int = 0
    next_attempt: int = 2
    reason: str = "none like it had come before"
    still_holds: Callable[[], bool] = lambda: True
    """If it returns False, the next attempt is due at once."""
    refused_in: int = -1
    """The version of the model in which no attempt can succeed."""


class Replayer:
    def __init__(self) -> None:
        self.tally = Tally()
        self._graphs: collections.OrderedDict[Hashable, Graph] = collections.OrderedDict()
        self._candidates: collections.OrderedDict[Hashable, _Candidate] = collections.OrderedDict()
        self._snapshot: Snapshot | None = None
        self._version = 0
        self._gpu: Gpu | None = None
        self._budget = FULL_BUDGET

    def call(self, model: nn.Module, run: Run, args: Any, kwargs: Any) -> Any:
        """`run(args, kwargs)` is the ordinary call."""
        try:
            check_setting(model)
            arguments = Arguments(args, kwargs)
            gpu = gpus.of(arguments.device)
            if gpu.is_capturing() or not gpu.lock.acquire(timeout=_LOCK_SECONDS):
                raise UnreplayableError("another capture was under way")
        except UnreplayableError as error:
            self.tally.reasons[str(error)] += 1
        else:
            return self._call_locked(gpu, model, run, arguments)
        if self._graphs and (model.training or torch.is_grad_enabled()):
            self._make_room_for_training()
        return run(args, kwargs)

    def _call_locked(self, gpu: Gpu, model: nn.Module, run: Run, arguments: Arguments) -> Any:
        """It releases the lock, and does so before an ordinary call."""
        try:
            key = arguments.key, arguments.device, setting_key()
            if (graph := self._valid_graph(key)) is not None:
                return graph.replay(arguments)
            candidate = self._count(key)
            if (snapshot := self._snapshot_if_due(candidate, model)) is not None:
                return self._capture(key, candidate, Attempt(gpu, run, arguments, snapshot))
            self.tally.reasons[candidate.reason] += 1
            gpu.running.append(threading.get_ident())
        finally:
            gpu.lock.release()
        try:
            return run(arguments.args, arguments.kwargs)
        finally:
            gpu.running.remove(threading.get_ident())

    def _make_room_for_training(self) -> None:
        if self._gpu is not None and self._gpu.has_large_pool() and not self._gpu.is_capturing():
            with self._gpu.lock:
                self._forget()

    def _forget(self) -> None:
        self._snapshot, self.tally.graphs = None, 0
        self._version += 1
        self._graphs.clear()

    def _forget_if_changed(self) -> None:
        if self._snapshot is not None and self._snapshot.change() is not None:
            self._forget()

    def _valid_graph(self, key: Hashable) -> Graph | None:
        if key in self._graphs:
            self._forget_if_changed()
        if (graph := self._graphs.get(key)) is not None:
            self._graphs.move_to_end(key)
            self._budget = min(self._budget + _PER_REPLAY, FULL_BUDGET)
            self.tally.replays += 1
            graph.is_used = True
        return graph

    def _count(self, key: Hashable) -> _Candidate:
        candidate = self._candidates.setdefault(key, _Candidate())
        self._candidates.move_to_end(key)
        if len(self._candidates) > MOST_KEYS:
            self._candidates.popitem(last=False)
        candidate.calls += 1
        self._budget = min(self._budget + _PER_ORDINARY_CALL, FULL_BUDGET)
        return candidate

    def _snapshot_if_due(self, candidate: _Candidate, model: nn.Module) -> Snapshot | None:
        """None if this call is not to be captured. The candidate then has the reason."""
        if candidate.calls < candidate.next_attempt and candidate.still_holds():
            return None
        unused = sum(not graph.is_used for graph in self._graphs.values())
        if self._budget < 1 or candidate.calls < 2 + unused // _UNUSED_GRAPHS:
            candidate.reason = "its calls change too often for captures to pay"
            return None
        candidate.next_attempt, candidate.still_holds = 2 * candidate.calls, lambda: True
        self._forget_if_changed()
        if candidate.refused_in == self._version:
            return None
        try:
            self._snapshot = self._snapshot or Snapshot(model)
            obstacle = hooks.obstacle_in(self._snapshot.modules)
        except Exception as error:  # a model may hold any object
            candidate.reason = f"its attributes could not be read: {error!r}"
            return None
        if obstacle is not None:
            candidate.reason, candidate.still_holds = obstacle
            return None
        return self._snapshot

    def _capture(self, key: Hashable, candidate: _Candidate, attempt: Attempt) -> Any:
        """Makes the ordinary call, and then tries for a graph that later ones can use."""
        self._budget -= 1
        candidate.reason = "an earlier call raised"
        result = attempt.rehearse()
        try:
            self._graphs[key] = attempt.capture(result)
        except UnreplayableError as error:
            candidate.reason = str(error)
            self.tally.reasons[candidate.reason] += 1
            if isinstance(error, LastingError):
                candidate.refused_in = self._version
            self._forget_if_changed()
            return result
        self._gpu = attempt.gpu
        self._candidates.pop(key, None)
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        self.tally.graphs = len(self._graphs)
        return result
