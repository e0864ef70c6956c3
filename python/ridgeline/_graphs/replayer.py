"""Decides for each call of a model whether to replay it, capture it, or run it as it is."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from ridgeline._graphs import gpu as gpus
from ridgeline._graphs.arguments import Arguments, check_setting, setting_key
from ridgeline._graphs.gpu import Gpu
from ridgeline._graphs.graph import Graph, Rehearsal, Run
from ridgeline._graphs.snapshot import Snapshot
from ridgeline._graphs.values import UnreplayableError
from ridgeline._torch import internals, native
from ridgeline._torch.models import place_of
from ridgeline._weight_norm import forms

MOST_GRAPHS = 32
MOST_KEYS = 1024
"""Of calls that have no graph."""

# A capture costs about ten ordinary calls. So that shapes or attributes that keep changing cannot
# make a model slower, captures are paid for from a budget, which other calls refill.
FULL_BUDGET = 48.0
_PER_REPLAY, _PER_ORDINARY_CALL = 1 / 16, 1 / 512

_LOCK_SECONDS = 2
"""The thread that holds the lock may be waiting for this one, inside a `forward`."""


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


@dataclasses.dataclass
class Tally:
    """What became of a model's calls."""

    graphs: int = 0
    replays: int = 0
    reasons: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def lines(self, subject: str) -> Iterator[str]:
        yield f"CUDA graphs of {subject}: {self.graphs} held, {_calls(self.replays)} replayed"
        for reason, count in self.reasons.most_common():
            yield f"  {_calls(count)} not replayed: {reason}"
        if not (self.graphs or self.reasons):
            yield "  it has not been called outside torch.compile"


def _always() -> bool:
    return True


@dataclasses.dataclass
class _Candidate:
    """The calls of one key that has no graph. After a refusal, attempts get ever rarer."""

    calls: int = 0
    next_attempt: int = 2
    reason: str = "none like it had come before"
    still_holds: Callable[[], bool] = _always


def _obstacle_in(model: nn.Module) -> tuple[str, Callable[[], bool]] | None:
    """A reason, and a quick test of whether it still holds."""
    for name, module in model.named_modules():
        if internals.is_compiled_in_place(module) or internals.uncompiled(module) is not module:
            return f"{name or 'it'} is compiled", _always
        for hooks in internals.forward_hooks(module):
            for number, hook in hooks.items():
                if type(hook) is not forms.Hook and number != forms.HOLDING:
                    reason = f"{name or 'it'} has a hook ({place_of(getattr(hook, 'func', hook))})"
                    return reason, functools.partial(hooks.__contains__, number)
    return None


class Replayer:
    def __init__(self) -> None:
        self.tally = Tally()
        self._graphs: collections.OrderedDict[Hashable, Graph] = collections.OrderedDict()
        self._candidates: collections.OrderedDict[Hashable, _Candidate] = collections.OrderedDict()
        self._snapshot: Snapshot | None = None
        self._budget = FULL_BUDGET

    def call(self, model: nn.Module, run: Run, args: Any, kwargs: Any) -> Any:
        """`run(args, kwargs)` is the ordinary call."""
        try:
            check_setting(model)
            arguments = Arguments(args, kwargs)
            gpu = self._take(gpus.of(arguments.device))
        except UnreplayableError as error:
            self.tally.reasons[str(error)] += 1
        else:
            try:
                key = arguments.key, arguments.device, setting_key()
                if (graph := self._valid_graph(key)) is not None:
                    return graph.replay(arguments)
                if self._is_due(self._count(key)):
                    return self._capture(key, gpu, model, run, arguments)
                gpu.running.append(threading.get_ident())
            finally:
                gpu.lock.release()
            try:
                return run(args, kwargs)
            finally:
                gpu.running.remove(threading.get_ident())
        return run(args, kwargs)

    def _take(self, gpu: Gpu) -> Gpu:
        if native is None:
            raise UnreplayableError("this PyTorch lacks a name that Ridgeline's C++ needs")
        if gpu.is_capturing():
            raise UnreplayableError("another capture is under way")
        if not gpu.lock.acquire(timeout=_LOCK_SECONDS):
            raise UnreplayableError("another thread was capturing")
        return gpu

    def _valid_graph(self, key: Hashable) -> Graph | None:
        if (graph := self._graphs.get(key)) is None or self._valid_snapshot() is None:
            return None
        self._graphs.move_to_end(key)
        self._budget = min(self._budget + _PER_REPLAY, FULL_BUDGET)
        self.tally.replays += 1
        return graph

    def _valid_snapshot(self) -> Snapshot | None:
        """If the model has changed, this drops its graphs."""
        if self._snapshot is not None and self._snapshot.change() is not None:
            self._snapshot, self.tally.graphs = None, 0
            self._graphs.clear()
        return self._snapshot

    def _count(self, key: Hashable) -> _Candidate:
        candidate = self._candidates.setdefault(key, _Candidate())
        self._candidates.move_to_end(key)
        if len(self._candidates) > MOST_KEYS:
            self._candidates.popitem(last=False)
        candidate.calls += 1
        self._budget = min(self._budget + _PER_ORDINARY_CALL, FULL_BUDGET)
        return candidate

    def _is_due(self, candidate: _Candidate) -> bool:
        """If not, this notes why."""
        if candidate.calls < candidate.next_attempt and candidate.still_holds():
            self.tally.reasons[candidate.reason] += 1
        elif self._budget < 1:
            self.tally.reasons["its calls change too often for captures to pay"] += 1
        else:
            return True
        return False

    def _capture(
        self, key: Hashable, gpu: Gpu, model: nn.Module, run: Run, arguments: Arguments
    ) -> Any:
        """Makes the ordinary call, and then tries for a graph that later ones can use."""
        candidate = self._candidates[key]
        candidate.next_attempt = 2 * candidate.calls
        candidate.reason, candidate.still_holds = _obstacle_in(model) or ("", _always)
        if candidate.reason:
            self.tally.reasons[candidate.reason] += 1
            return run(arguments.args, arguments.kwargs)

        self._budget -= 1
        candidate.reason = "an earlier call raised"
        gpu.wait_for_other_calls()
        snapshot = self._valid_snapshot() or Snapshot(model)
        rehearsal = Rehearsal(gpu, run, arguments, snapshot)
        try:
            self._graphs[key] = rehearsal.capture()
        except UnreplayableError as error:
            candidate.reason = str(error)
            self.tally.reasons[candidate.reason] += 1
            return rehearsal.value
        self._snapshot = snapshot
        self._candidates.pop(key, None)
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        self.tally.graphs = len(self._graphs)
        return rehearsal.value
