"""`explain`."""

import inspect
import re
from collections.abc import Iterator

import torch
from torch import nn

from ridgeline._accelerate import formulas, install, norms, outermost, rules, stock, weights
from ridgeline._accelerate.model import callable_children, is_container
from ridgeline._accelerate.norms import CALLS, Call
from ridgeline._activation import NAMES, NONE
from ridgeline._torch import internals
from ridgeline._torch.models import check_model, place_of
from ridgeline._weight_norm import forms
from ridgeline._weight_norm.batching import Source

_FORMULA_NAMES = {"rsqrt", *(f"{k}_norm" for k in ("batch", "group", "instance", "layer", "rms"))}
_BIASES = ("", ", takes a convolution's bias", ", takes a convolution's bias and an embedding")


def explain(model: nn.Module) -> str:
    """A line per norm and weight norm: what was done with it, and why not more.

    With `graphs=True`, the last lines say which calls were not replayed, and why.

    Fusion is decided at each call, so the fusions and layouts appear once the model has run
    outside `torch.compile`. The text is for people, and its wording may change.
    """
    check_model("explain", model)
    return "\n".join([explain_norms(model), *_graph_lines(model)])


def explain_norms(model: nn.Module) -> str:
    callers: dict[nn.Module, list[nn.Module]] = {}
    for module in model.modules():
        for child in () if is_container(module) else callable_children(module):
            callers.setdefault(child, []).append(module)

    found = {
        name or "(model)": module
        for name, module in model.named_modules()
        if "parametrizations" not in name.split(".") and _looks_like_a_norm(module)
    }
    ours = [norm for norm in found.values() if _is_ours(norm)]
    summary = f"{len(found)} norms: {len(ours)} on Ridgeline's kernels"
    if any(_calls(norm) for norm in ours):
        fused = sum(any(map(_fused_parts, _calls(n))) for n in ours)
        summary += f", {fused} fused"
    elif ours:
        summary += "; run the model to see the fusions"

    lines = {
        name: f"{type(norm).__name__}: {_status(norm, callers.get(norm, []))}"
        for name, norm in found.items()
    }
    if normalised := list(forms.each_weight(model)):
        plans = map(weights.plan_of, filter(outermost.is_installed, model.modules()))
        batched = {source for plan in plans if plan.is_batch for source in plan.safe_sources()}
        summary += f"; {len(normalised)} weight norms"
        lines |= {
            full: f"weight norm: {_weight_status(module, name, batched)}"
            for full, module, name in normalised
        }
    width = max(map(len, lines), default=0)
    return "\n".join([summary, *(f"{name:{width}}  {line}" for name, line in lines.items())])


def _graph_lines(model: nn.Module) -> Iterator[str]:
    for name, module in model.named_modules():
        if (replayer := outermost.replayer_of(module)) is not None:
            yield from replayer.tally.lines(name or "the model")
        elif reason := vars(module).get(outermost.NO_GRAPHS):
            yield f"No CUDA graphs of {name or 'the model'} as a whole: {reason}"


def _forward_of(module: nn.Module) -> object:
    return inspect.unwrap(inspect.getattr_static(type(module), "forward"))


def _looks_like_a_norm(module: nn.Module) -> bool:
    if (
        norms.is_norm(module)
        or CALLS in vars(module)
        or isinstance(module, (nn.LayerNorm, nn.RMSNorm))
    ):
        return True
    if isinstance(module, (nn.Linear, *stock.CONVOLUTIONS)):  # some standardise their weights
        return False
    # A block may be named after a norm that it holds.
    children = list(callable_children(module))
    if any(_looks_like_a_norm(child) or list(child.parameters()) for child in children):
        return False
    names = getattr(getattr(_forward_of(module), "__code__", None), "co_names", ())
    kind = getattr(module, "original_name", type(module).__name__)  # as TorchScript keeps it
    return bool(re.search("Norm(?![a-z])", str(kind)) or _FORMULA_NAMES.intersection(names))


def _is_ours(norm: nn.Module) -> bool:
    if norms.is_built(norm):
        return True
    # Offload hooks wrap our `forward`, and go on calling it.
    wrapped = "forward" not in install.installed_methods(norm) and "forward" in vars(norm)
    return CALLS in vars(norm) and (wrapped or install.obstacle(norm) is None)


def _calls(norm: nn.Module) -> list[Call]:
    return sorted((Call(*call) for call in tuple(vars(norm).get(CALLS, ()))), key=repr)


def _placed(reason: str, module: nn.Module) -> str:
    return reason if re.search(r":\d+\)", reason) else f"{reason} ({place_of(_forward_of(module))})"


def _why_left_alone(module: nn.Module, obstacle: str | None) -> str:
    reason = "it is excluded" if rules.EXCLUDED in vars(module) else obstacle
    return f"left alone: {_placed(reason or 'it has not been accelerated', module)}"


def _weight_status(module: nn.Module, name: str, batched: set[Source]) -> str:
    source = forms.sources(module).get(name)
    if source is None:
        return _why_left_alone(module, forms.obstacle(module, name))
    if source in batched:
        return "taken over, computed together with the others"
    reason = (
        "it is the only one in its accelerated model, or a hook or a write through .data may come"
        " before it"
    )
    done = "taken over, computed alone (by PyTorch if it is small and on a GPU)"
    return f"{done}: {_placed(reason, module)}"


def _standing_obstacle(norm: nn.Module, callers: list[nn.Module]) -> str | None:
    """What keeps the calls, or those of one caller, from being fused as things are now."""
    for hooks in internals.hook_tables(norm):
        for hook in hooks.values():
            return _placed(f"it has hooks ({place_of(getattr(hook, 'func', hook))})", norm)
    if obstacle := install.obstacle(norm):
        return _placed(obstacle, norm)
    if not callers:
        return _placed("nothing in the model calls it", norm)
    for caller in callers:
        if not _is_rewritten(caller):
            name = f"{type(caller).__name__}.forward"
            return _placed(install.obstacle(caller) or f"{name} is not accelerated", caller)
    return None


def _is_rewritten(caller: nn.Module) -> bool:
    methods = (vars(caller)[name] for name in install.installed_methods(caller))
    found = filter(None, (rules.installed_rule(method, caller) for method in methods))
    return any(rules.guards_hold(rule.guards, caller, rule.name) for rule in found)


def _is_on_gpu(norm: nn.Module) -> bool:
    """For one without parameters, whether it may be."""
    return next((p.is_cuda for p in norm.parameters()), torch.cuda.is_available())


def _status(norm: nn.Module, callers: list[nn.Module]) -> str:
    if not norms.is_norm(norm) and norms.is_built(norm):
        return "built by Ridgeline"
    if not norms.is_norm(norm) and CALLS not in vars(norm):
        return _why_left_alone(norm, formulas.likely_formula(norm).obstacle)
    if rules.EXCLUDED in vars(norm) or not _is_ours(norm):
        return _why_left_alone(norm, install.obstacle(norm))
    done = "built by Ridgeline" if norms.is_built(norm) else "swapped"
    if least := vars(norm).get(rules.LARGE_ONLY):
        done += f" (on a GPU, from {least:,} elements on)" * _is_on_gpu(norm)
    obstacle = _standing_obstacle(norm, callers)
    if calls := _calls(norm):
        caller = callers[0] if callers else norm
        return f"{done}, " + "; ".join(_describe(call, caller, obstacle) for call in calls)
    if vars(norm).get("activation") is not None:
        return f"{done}, fused with {norm.activation}"
    if obstacle is not None and not any(map(_is_rewritten, callers)):
        return f"{done}, alone: {obstacle}"
    if formulas.FORMULAS in vars(norm):
        return f"{done} outside torch.compile, will take in its neighbours where that is safe"
    return f"{done}, will take in an add and an activation that follow, where that is safe"


def _fused_parts(call: Call) -> list[str]:
    parts = ("add" * call.residual, "modulation" * call.modulated, NAMES[call.activation])
    return [part for part in (*parts, "cast" * call.cast) if part]


def _describe(call: Call, caller: nn.Module, standing_obstacle: str | None) -> str:
    parts = _fused_parts(call)
    text = f"fused with {' and '.join(parts)}" if parts else "alone"
    text += f" ({call.layout})" * bool(call.layout) + _BIASES[call.input_bias]
    if call.activation != NONE or call.cast:
        return text
    place, template, subject = call.reason or ("", "", "")
    if place:
        return f"{text}: {template.format(subject)} ({place})"
    if standing_obstacle is not None and call.reason in (None, norms.HOOKED):
        return f"{text}: {standing_obstacle}"
    unfollowed = "it is called by keyword, or in a statement or function that is not rewritten"
    return f"{text}: {_placed(template.format(subject) or unfollowed, caller)}"
