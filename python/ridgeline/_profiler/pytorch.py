"""The functions of PyTorch that a profile watches, and what it reads there. Most are private."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ridgeline._profiler.native import native
from ridgeline._profiler.records import Phase

AUTOGRAD = "torch.autograd.graph"
MODULE, _OPTIMISER = "torch.nn.modules.module", "torch.optim.optimizer"
_LOADER, _ACCELERATE = "torch.utils.data.dataloader", "ridgeline._accelerate"
_CALL, _STAND_IN, _RESUMPTION = range(3)  # as `Timeline::Entry`


class Watch(NamedTuple):
    """What the native tracer does for each call of a function."""

    phase: Phase | None = None
    on_entry: str = ""
    """The observer's method to call with the frame."""
    on_exit: str = ""
    path: tuple[str, ...] = ()
    """For a function that runs a layer: its argument, and then any attributes that lead there."""
    entry: int = _CALL
    layer_class: type = object


NOTHING = Watch()
CLOSURE = Watch(Phase.OTHER)
"""An optimiser's closure runs the model, which is no part of the optimiser's time."""

_WATCHES = {
    (MODULE, "Module._wrapped_call_impl"): Watch(path=("self",)),
    ("torch.nn.utils.weight_norm", "WeightNorm.__call__"): Watch(path=("self",)),
    (AUTOGRAD, "_engine_run_backward"): Watch(Phase.BACKWARD, "backward_began", "backward_ended"),
    (_LOADER, "DataLoader.__iter__"): Watch(Phase.DATA),
    (_LOADER, "_BaseDataLoaderIter.__next__"): Watch(Phase.DATA, "batch_wanted"),
    (_OPTIMISER, "Optimizer.__init__"): Watch(on_exit="optimiser_built"),
    (_OPTIMISER, "Optimizer.profile_hook_step.<locals>.wrapper"): Watch(
        Phase.OPTIMISER, "update_began", "update_ended"
    ),
    # It ends a step even when it leaves the update out.
    ("torch.amp.grad_scaler", "GradScaler.step"): Watch(
        Phase.OPTIMISER, "update_began", "update_ended"
    ),
    (f"{_ACCELERATE}.model", "accelerate"): Watch(on_exit="model_changed"),
    (f"{_ACCELERATE}.model", "restore"): Watch(on_exit="model_changed"),
    # Their twins in C++ have a `LayerSpan`.
    (f"{_ACCELERATE}.chain", "step"): Watch(path=("callee",), entry=_STAND_IN),
    (f"{_ACCELERATE}.chain", "_call_parent"): Watch(path=("callee",), entry=_STAND_IN),
    (f"{_ACCELERATE}.pending", "finish"): Watch(path=("work", "layer"), entry=_RESUMPTION),
}


def module_class() -> type:
    return sys.modules[MODULE].Module


def children(module: Any) -> Iterable[Any]:
    """It may be half built."""
    return vars(module).get("_modules", {}).values()


def watch_for(frame: FrameType, module: str) -> Watch:
    watch = _WATCHES.get((module, frame.f_code.co_qualname), NOTHING)
    # What `accelerate` installs has the name of the method that it stands for.
    if frame.f_code.co_name == "_enter" and "_RULE" in frame.f_globals:
        watch = Watch(path=("self",), entry=_STAND_IN)
    return watch if watch.entry == _CALL else watch._replace(layer_class=module_class())


def is_compiling() -> bool:
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiled_autograd, "compiled_autograd_enabled", False):
        return True
    guards = sys.modules.get("torch._guards")
    return guards is not None and guards.TracingContext.try_get() is not None


def hide_from_dynamo(functions: Iterable[Any]) -> None:
    """It would compile them, and all that they call, inside a compiled function."""
    with contextlib.suppress(AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, skip)


def last_nodes(outputs: Iterable[Any]) -> list[Any]:
    """Of tensors, or of edges of the graph."""
    return [out.grad_fn if hasattr(out, "grad_fn") else out.node for out in outputs]


@functools.cache
def spare_tensor() -> Any:
    return sys.modules["torch"].Tensor()


def follow_memory() -> bool:
    """Whether the lines will have their peaks. PyTorch may be only half imported."""
    cuda: Any = sys.modules.get("torch.cuda")
    started = hasattr(cuda, "memory_allocated") and cuda.is_initialized()
    devices = range(cuda.device_count() if started else 0)
    return native.follow_memory([cuda.memory_allocated(device) for device in devices])


def _with_subclasses(kind: Any) -> list[Any]:
    return [kind, *(each for child in kind.__subclasses__() for each in _with_subclasses(child))]


def has_optimiser() -> bool:
    """Whether one is alive. It takes a look at every object, if one has ever been built."""
    # PyTorch marks a class's `step` when it builds the first instance.
    kinds = _with_subclasses(sys.modules[_OPTIMISER].Optimizer)
    built = [kind for kind in kinds if hasattr(kind.step, "hooked")]
    if not built:
        return False
    gc.collect()
    referrers = gc.get_referrers(*built)  # each instance refers to its class
    return any(type(each) in built for each in referrers)


def update_arguments(variables: dict[str, Any]) -> tuple[Any, Any]:
    """The optimiser and its closure, from the frame of an optimiser's or a scaler's `step`."""
    if "optimizer" in variables:
        return variables["optimizer"], None
    optimiser, *others = variables["args"]
    return optimiser, others[0] if others else variables["kwargs"].get("closure")


def code_of(closure: Any) -> CodeType | None:
    while isinstance(closure, functools.partial):
        closure = closure.func
    function = closure if hasattr(closure, "__code__") else type(closure).__call__
    return getattr(function, "__code__", None)


def could_be_fused(optimiser: Any) -> bool:
    groups = getattr(optimiser, "param_groups", ())
    return any("fused" in group and not group["fused"] for group in groups)


def loader_workers(iterator: Any) -> int | None:
    return getattr(iterator, "_num_workers", None)
