"""Decides for each call of a model whether to replay it, capture it, or run it as it is."""

import collections
import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ridgeline._graphs import gate, hooks
from ridgeline._graphs import gpu as gpus
from ridgeline._graphs.arguments import Arguments, check_setting, setting_key
from ridgeline._graphs.candidates import MOST_KEYS, NEW, Candidate, Candidates
from ridgeline._graphs.gpu import Gpu
from ridgeline._graphs.graph import Attempt, Graph, LastingError, Run
from ridgeline._graphs.snapshot import Snapshot
from ridgeline._graphs.tally import Tally
from ridgeline._graphs.values import UnreplayableError
from ridgeline._torch import native

MOST_GRAPHS = 32

# A capture costs about ten ordinary calls. So that shapes or attributes that keep changing cannot
# make a model slower, captures are paid for from a budget, which other calls refill.
FULL_BUDGET = 48.0
_PER_REPLAY, _PER_CALL = 1 / 16, 1 / 512
_UNUSED_GRAPHS = 4
"""For each so many that have never been replayed, a key must come once more to be captured."""


class Replayer:
    def __init__(self) -> None:
        self.tally = Tally()
        self._graphs: collections.OrderedDict[Hashable, Graph] = collections.OrderedDict()
        self._candidates = Candidates()
        self._outlines: set[Hashable] = set()
        self._snapshot: Snapshot | None = None
        self._version = 0
        self._gpu: Gpu | None = None
        self._budget = FULL_BUDGET

    def call(self, run: Run, model: nn.Module, args: Any, kwargs: Any) -> Any:
        """`run(model, *args, **kwargs)` is the ordinary call."""
        if model.training or torch.is_grad_enabled():
            reason = "it is in training mode" if model.training else "gradients are on"
            self.tally.reasons[reason] += 1
            if self._graphs:
                self._make_room_for_training()
            return run(model, *args, **kwargs)
        self._budget += _PER_CALL
        outline = native and native.fingerprint_arguments(args, kwargs)
        # A new shape gains nothing, and every Python function here would slow a small model.
        if outline and outline not in self._outlines:
            if len(self._outlines) >= 2 * MOST_KEYS:
                self._outlines = set(self._candidates.by_outline)
            self._outlines.add(outline)
            self.tally.reasons[NEW] += 1
        elif outline and (candidate := self._candidates.count_by_outline(outline)):
            self.tally.reasons[candidate.reason] += 1
        else:
            return self._call_by_key(outline, run, model, args, kwargs)
        if gate.capturing:
            gate.wait()
        return run(model, *args, **kwargs)

    def _call_by_key(
        self, outline: Hashable, run: Run, model: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        try:
            check_setting()
            arguments = Arguments(args, kwargs)
            gpu = gpus.of(arguments.device)
            if gpu.is_capturing() or not gate.acquire(gpu.lock):
                raise UnreplayableError("another capture was under way")
        except UnreplayableError as error:
            self.tally.reasons[str(error)] += 1
        else:
            try:
                key = arguments.key, arguments.device, setting_key()
                if (graph := self._valid_graph(key)) is not None:
                    return graph.replay(arguments)
                candidate = self._candidates.count(key, outline)
                if (snapshot := self._snapshot_if_due(candidate, model)) is not None:
                    with gate.closed(Replayer.call):
                        attempt = Attempt(gpu, functools.partial(run, model), arguments, snapshot)
                        return self._capture(key, outline, candidate, attempt)
                self.tally.reasons[candidate.reason] += 1
            finally:
                gpu.lock.release()
        gate.wait()
        return run(model, *args, **kwargs)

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
            self._budget += _PER_REPLAY
            self.tally.replays += 1
            graph.is_used = True
        return graph

    def _snapshot_if_due(self, candidate: Candidate, model: nn.Module) -> Snapshot | None:
        """None if this call is not to be captured. The candidate then has the reason."""
        if not candidate.is_due_at(candidate.calls):
            return None
        unused = sum(not graph.is_used for graph in self._graphs.values())
        if self._budget < 1 or candidate.calls < 2 + unused // _UNUSED_GRAPHS:
            candidate.reason = "its calls change too often for captures to pay"
            return None
        self._forget_if_changed()
        if candidate.refused_in == self._version:
            candidate.put_off(candidate.reason)
            return None
        try:
            self._snapshot = self._snapshot or Snapshot(model)
            obstacle = hooks.obstacle_in(self._snapshot.modules)
        except Exception as error:  # a model may hold any object
            candidate.put_off(f"its attributes could not be read: {error!r}")
            return None
        if obstacle is not None:
            candidate.put_off(*obstacle)
            return None
        return self._snapshot

    def _capture(
        self, key: Hashable, outline: Hashable, candidate: Candidate, attempt: Attempt
    ) -> Any:
        """Makes the ordinary call, and then tries for a graph that later ones can use."""
        self._budget = min(self._budget, FULL_BUDGET) - 1
        try:
            result = attempt.rehearse()
        except BaseException:
            candidate.put_off("an earlier call raised")
            raise
        try:
            self._graphs[key] = attempt.capture(result)
        except UnreplayableError as error:
            candidate.put_off(str(error))
            self.tally.reasons[candidate.reason] += 1
            if isinstance(error, LastingError):
                candidate.refused_in = self._version
            self._forget_if_changed()
            return result
        self._gpu = attempt.gpu
        self._candidates.remove(key, outline)
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        self.tally.graphs = len(self._graphs)
        return result
