"""From a dense model to a sparse one."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ridgeline._progress import with_progress
from ridgeline._sparse import pattern, selection
from ridgeline._sparse.calibration import Replay, Stage, as_batches
from ridgeline._sparse.fitting import fitted
from ridgeline._sparse.layer import SparseLinear, dense_matrix, pack
from ridgeline._sparse.ops import EIGHT_BIT, FLOATS, check_weight_dtype
from ridgeline._sparse.pruning import METHODS
from ridgeline._torch import internals
from ridgeline._torch.models import Model, check_model, excluded_modules


def sparsify(
    model: Model,
    method: str = "magnitude",
    calibration: Any = None,
    *,
    dtype: torch.dtype | None = None,
    exclude: Iterable[str] = (),
) -> Model:
    """Prunes the model's linear layers to 2:4 and swaps them for SparseLinear, in place.

    `method` is "magnitude", "wanda", "sparsegpt" or "reconstruct". All but the first need
    `calibration`: batches, each a tensor, a tuple of arguments or a dict of keyword arguments. A
    weight that is 2:4 already is packed as it is. An 8-bit `dtype` quantises the sparse layers, and
    a wider one casts the whole model. Tied weights, the output head and the modules named in
    `exclude` stay dense. What was skipped is reported on standard error.
    """
    check_model("sparsify", model)
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"sparsify: method must be one of {list(METHODS)}, got {method!r}")
    if method != "magnitude" and calibration is None:
        raise ValueError(f"sparsify: the method {method!r} needs calibration")
    if dtype is not None:
        check_weight_dtype("sparsify", "dtype", dtype)
    excluded = excluded_modules("sparsify", model, exclude)
    names, skipped = selection.select(model, excluded)
    for name in names:
        matrix = dense_matrix(model.get_submodule(name))
        if matrix.is_meta or not matrix.isfinite().all():
            fault = "is on the meta device" if matrix.is_meta else "has Inf or NaN"
            raise ValueError(f"sparsify: the weight of {name!r} {fault}")
    if method == "reconstruct" and any(p.is_inference() for p in model.parameters()):
        raise ValueError('sparsify: "reconstruct" needs a model built outside inference mode')

    if calibration is None:
        read = [name for name in names if selection.multiplied_by_parent(model, name)]
        skipped |= dict.fromkeys(read, "the model multiplies by its weight itself")
        names = [name for name in names if name not in skipped]
    replay, stages = None, [Stage(name, [name]) for name in names]
    # Magnitude too gains from a survey: a layer that is never called has its weight read instead.
    if calibration is not None and names:
        replay = Replay(model, as_batches(calibration, next(model.parameters()).device))
        stages = replay.survey(names)
    pruned = {name for stage in stages for name in stage.layers}
    skipped |= {name: "calibration never calls it" for name in names if name not in pruned}

    swapper = selection.Swapper(model)
    for stage in with_progress(stages, lambda stage: f"pruning {stage.name}"):
        _prune_stage(swapper, stage, method, replay, dtype)
    result: Model = swapper.model
    if dtype in FLOATS:
        _cast(result, dtype)
    elif dtype is not None:
        _quantize_earlier_layers(result, dtype, excluded)
    _report(len(pruned), skipped)
    return result


def _prune_stage(
    swapper: selection.Swapper,
    stage: Stage,
    method: str,
    replay: Replay | None,
    dtype: torch.dtype | None,
) -> None:
    layers = {name: swapper.model.get_submodule(name) for name in stage.layers}
    matrices = {name: dense_matrix(layer) for name, layer in layers.items()}
    pruners = {name: METHODS[method](m) for name, m in matrices.items() if not _is_two_four(m)}
    if any(pattern.of(layers[name]) for name in pruners):
        warnings.warn(
            "sparsify: a layer has lost the pattern that densify kept, as when DoRA or an earlier"
            " adapter is merged. It is pruned again, which changes the model's results.",
            stacklevel=3,
        )
    if replay is not None and method != "magnitude":
        replay.show(stage, {name: pruner.watch for name, pruner in pruners.items()})
    pruned = {name: pruners.pop(name).pruned() for name in list(pruners)}
    if replay is not None and method == "reconstruct" and pruned:
        pruned = fitted(replay, stage, pruned)
    matrices |= pruned
    del pruned
    for name, layer in layers.items():
        matrix = matrices.pop(name)
        weight, scale = pack(matrix, dtype if dtype in EIGHT_BIT else matrix.dtype)
        swapper.swap(layer, SparseLinear._in_place_of(layer, weight, scale))


def _is_two_four(matrix: torch.Tensor) -> bool:
    return bool(((matrix != 0).unflatten(1, (-1, 4)).sum(-1, dtype=torch.uint8) <= 2).all())


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """A table wider than all the parameters, such as rotary frequencies, is so on purpose."""
    widest = max((parameter.element_size() for parameter in model.parameters()), default=8)
    tables = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and buffer.element_size() > widest
    ]
    model.to(dtype)
    for module, name, buffer in tables:
        internals.buffers(module)[name] = buffer


def _quantize_earlier_layers(
    model: nn.Module, dtype: torch.dtype, excluded: set[nn.Module]
) -> None:
    for layer in model.modules():
        if (
            isinstance(layer, SparseLinear)
            and layer.weight.dtype in FLOATS
            and layer not in excluded
        ):
            layer._hold(*pack(layer.weight.to_dense(), dtype))


def _report(pruned: int, skipped: dict[str, str]) -> None:
    print(f"Pruned {pruned} of {pruned + len(skipped)} linear layers to 2:4.", file=sys.stderr)
    for reason in dict.fromkeys(skipped.values()):
        names = ", ".join(name or "the model" for name, why in skipped.items() if why == reason)
        print(f"Skipped ({reason}): {names}", file=sys.stderr)
