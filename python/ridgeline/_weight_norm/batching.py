"""Computes a model's weights together, for the length of one outermost call.

A batch is computed when the first of its layers asks, and each weight is handed out once. A layer
that finds anything changed since, or that is not safe to compute early, computes its own.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.nn.modules import module as _every_module

from ridgeline._torch import needs_plain_ops
from ridgeline._weight_norm.route import weights

# These bound what one batch holds in memory before its layers have run.
MAX_WEIGHTS = 256
MAX_BYTES = 256 << 20

ROSTER = "_ridgeline_weight_norms"


class Source:
    """Where one layer's v and g are. `parameters` is the dict in which their module keeps them."""

    __slots__ = ("dim", "g_name", "parameters", "v_name")

    def __init__(self, parameters: dict[str, Any], v_name: str, g_name: str, dim: int) -> None:
        self.parameters, self.v_name, self.g_name, self.dim = parameters, v_name, g_name, dim


Guard = tuple[nn.Module, int, list[Source]]
"""A module, how many forward pre-hooks it may have, and the sources that more would put at risk."""

HOLDING = "_ridgeline_held_weights"
"""A layer with this attribute has one forward hook that is Ridgeline's own."""


class Roster:
    """A model's sources, in the order in which they are likely to be used."""

    def __init__(self, sources: list[Source], guards: list[Guard]) -> None:
        self.sources, self.guards = sources, guards
        self.in_graph: dict[Source, bool] = {}
        """Whether its layer has always run in the model's own graph, and not in a checkpoint."""

    def safe_sources(self) -> dict[Source, None]:
        if _every_module._global_forward_pre_hooks or _every_module._global_forward_hooks:
            return {}
        safe = dict.fromkeys(self.sources)
        for module, allowed, sources in self.guards:
            # A hook that runs between two layers may write to any later one.
            if module._forward_hooks and len(module._forward_hooks) > (HOLDING in vars(module)):
                return {}
            # This one may move, gather or rewrite parameters just before they are used.
            if len(module._forward_pre_hooks) > allowed:
                for source in sources:
                    safe.pop(source, None)
        return safe


def _stamp(v: Tensor, g: Tensor, grad: bool) -> tuple[object, ...]:
    needs = (v.requires_grad, g.requires_grad) if grad else None
    return v._version, g._version, v.data_ptr(), g.data_ptr(), needs


def _no_stream(device: int) -> int:
    return 0


class _Scope:
    def __init__(self, roster: Roster) -> None:
        # They differ inside a checkpoint, whose recomputation will find no batch.
        self.saving_hooks = _top_saved_tensors_default_hooks(True)
        self.waiting = roster.safe_sources()
        self.in_graph = None
        # A reentrant checkpoint's parameters must not be in the batch's graph as well: the gradient
        # hooks of DistributedDataParallel and its like would run twice.
        if torch.is_grad_enabled() and distributed.is_available() and distributed.is_initialized():
            self.in_graph = roster.in_graph
            self.waiting = dict.fromkeys(filter(self.in_graph.get, self.waiting))
        self.ready: dict[Source, tuple[Any, ...]] = {}

    def compute_from(self, first: Source, grad: bool) -> None:
        del self.waiting[first]
        like = first.parameters.get(first.v_name)
        if type(like) is not Parameter or like.is_meta or needs_plain_ops():
            return
        device, room = like.get_device(), MAX_BYTES
        members, vs, gs = [], [], []
        for source in (first, *self.waiting)[:MAX_WEIGHTS]:
            v, g = source.parameters.get(source.v_name), source.parameters.get(source.g_name)
            if type(v) is not Parameter or type(g) is not Parameter or v.get_device() != device:
                continue
            # Autograd would call a tensor's hooks with None if its layer turned out to be unused.
            if grad and (v._backward_hooks or g._backward_hooks):
                continue
            room -= v.nbytes
            if room < 0:
                break
            self.waiting.pop(source, None)
            members.append(source)
            vs.append(v)
            gs.append(g)
        if len(members) < 2:
            return
        current_stream = torch._C._cuda_getCurrentRawStream if device >= 0 else _no_stream
        place = (current_stream, device, current_stream(device))
        try:
            found = weights(vs, gs, [source.dim for source in members], 0.0, pooled=True)
            self.ready |= {
                source: (weight, v, g, _stamp(v, g, grad), place)
                for source, weight, v, g in zip(members, found, vs, gs, strict=True)
            }
        except (ValueError, RuntimeError):
            return  # one layer's fault is its own to raise, if it is ever used


class _Current(threading.local):
    scope: _Scope | None = None


_current = _Current()


def batched_weight(source: Source) -> Tensor | None:
    """None if the layer must compute its own. This runs per layer, so it is kept flat."""
    scope = None if is_compiling() else _current.scope
    if scope is None:
        return None
    grad = torch.is_grad_enabled()
    if scope.in_graph is not None:
        scope.in_graph[source] = grad and scope.in_graph.get(source, True)
    if grad and _top_saved_tensors_default_hooks(True) != scope.saving_hooks:
        return None
    if source in scope.waiting:
        scope.compute_from(source, grad)
    entry = scope.ready.pop(source, None)
    if entry is None:
        return None
    weight, v, g, stamp, (current_stream, device, stream) = entry
    fresh = (
        _stamp(v, g, grad) == stamp
        and source.parameters.get(source.v_name) is v
        and source.parameters.get(source.g_name) is g
        and current_stream(device) == stream
    )
    return weight if fresh else None


def call_in_scope(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a model's `_call_impl`. Hooks would miss a KeyboardInterrupt."""
    call: Callable[..., Any] = type(module)._call_impl
    if is_compiling():
        return call(module, *args, **kwargs)
    outer = _current.scope
    _current.scope = _Scope(vars(module)[ROSTER])
    try:
        return call(module, *args, **kwargs)
    finally:
        _current.scope = outer
