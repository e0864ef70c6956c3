"""`explain`."""

from torch import nn

from ridgeline._accelerate import install, known, swap
from ridgeline._accelerate.model import callable_children
from ridgeline._accelerate.weights import batched_sources
from ridgeline._activation import NAMES, NONE
from ridgeline._norm.layer import FusedNorm, Sighting
from ridgeline._torch import check_model
from ridgeline._weight_norm import forms
from ridgeline._weight_norm.batching import Source


def explain(model: nn.Module) -> str:
    """A line per norm and weight norm: what was done with it, and why not more.

    Fusion is decided at each call, so the fusions and layouts appear once the model has run
    outside `torch.compile`. The text is for people, and its wording may change.
    """
    check_model("explain", model)
    callers: dict[nn.Module, list[nn.Module]] = {}
    for module in model.modules():
        if type(module).forward is not nn.Module.forward:
            for child in callable_children(module):
                callers.setdefault(child, []).append(module)

    norms = {name or "(model)": m for name, m in model.named_modules() if swap.is_norm(m)}
    ours = [norm for norm in norms.values() if isinstance(norm, FusedNorm)]
    summary = f"{len(norms)} norms: {len(ours)} on Ridgeline's kernels"
    if any(sightings(norm) for norm in ours):
        fused = sum(any(s.activation or s.residual for s in sightings(norm)) for norm in ours)
        summary += f", {fused} fused"
    elif ours:
        summary += "; run the model to see the fusions"

    lines = {
        name: f"{type(norm).__name__}: {_status(norm, callers.get(norm, []))}"
        for name, norm in norms.items()
    }
    if weights := list(forms.each_weight(model)):
        batched = batched_sources(model)
        summary += f"; {len(weights)} weight norms"
        lines |= {
            full: f"weight norm: {_weight_status(module, name, batched)}"
            for full, module, name in weights
        }
    width = max(map(len, lines), default=0)
    return "\n".join([summary, *(f"{name:{width}}  {line}" for name, line in lines.items())])


def _weight_status(module: nn.Module, name: str, batched: set[Source]) -> str:
    source = forms.sources(module).get(name)
    if source in batched:
        return "taken over, computed together with the others"
    if source is not None:
        return (
            "taken over, computed alone: it has no company in an accelerated model, or a hook or a"
            " write through .data may come before it"
        )
    excluded = "it is excluded" if known.EXCLUDED in vars(module) else None
    return (
        f"left alone: {excluded or forms.obstacle(module, name) or 'it has not been accelerated'}"
    )


def sightings(norm: FusedNorm) -> list[Sighting]:
    return sorted((Sighting(*seen) for seen in tuple(norm._sightings or ())), key=repr)


def _status(norm: nn.Module, callers: list[nn.Module]) -> str:
    if known.EXCLUDED in vars(norm):
        return "left alone: it is excluded"
    if not isinstance(norm, FusedNorm):
        return f"left alone: {swap.obstacle(norm) or 'it has not been accelerated'}"
    done = "swapped" if swap.is_swapped(norm) else "built by Ridgeline"
    if known.is_hooked(norm):
        obstacles: list[str | None] = ["it has hooks"]
    else:
        obstacles = [install.obstacle(caller) for caller in callers]
    obstacle = next(filter(None, obstacles), None)
    if seen := sightings(norm):
        return f"{done}, " + "; ".join(_describe(sighting, obstacle) for sighting in seen)
    if norm.activation is not None:
        return f"{done}, fused with {norm.activation}"
    if None not in obstacles:
        return f"{done}, alone: {obstacle or 'nothing in the model calls it'}"
    return f"{done}, will take in an add and an activation that follow, where that is safe"


def _describe(sighting: Sighting, standing_obstacle: str | None) -> str:
    parts = [part for part in ("add" * sighting.residual, NAMES[sighting.activation]) if part]
    text = f"fused with {' and '.join(parts)}" if parts else "alone"
    text += f" ({sighting.layout})"
    text += ("", ", takes a convolution's bias", ", takes a convolution's bias and an embedding")[
        sighting.input_bias
    ]
    if sighting.activation != NONE:
        return text
    unknown = "the code that called it is not followed, or a hook was in place"
    return f"{text}: {sighting.obstacle or standing_obstacle or unknown}"
