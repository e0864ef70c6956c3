"""From a sparse model back to a dense one, which can be trained."""

from typing import Any

import torch
from torch import nn

from ridgeline._sparse import pattern, pretrained, selection
from ridgeline._sparse.layer import SparseLinear
from ridgeline._sparse.ops import FLOATS
from ridgeline._sparse.weight import to_bitmask
from ridgeline._torch.models import Model, check_model


def densify(model: Model, *, keep_pattern: bool = False) -> Model:
    """Puts ordinary layers of the original classes in place of the sparse ones.

    With `keep_pattern`, their pruned weights stay zero under any optimiser, until `sparsify(model)`
    packs them again. It works in place, and returns the model.
    """
    check_model("densify", model)
    if not isinstance(keep_pattern, bool):
        raise TypeError(f"densify: keep_pattern must be a bool, got {keep_pattern!r}")
    names = [name for name, module in model.named_modules() if isinstance(module, SparseLinear)]
    for name in names:
        layer = model.get_submodule(name)
        if selection.has_hooks(layer):
            raise ValueError(
                f"densify: the layer {name!r} has hooks, which would be lost. Remove them, or load"
                " the model without offloading"
            )
    has_adapters = any(hasattr(module, "peft_config") for module in model.modules())
    dtype = next((p.dtype for p in model.parameters() if p.dtype in FLOATS), torch.float32)

    kept = [module for module in model.modules() if pattern.of(module)]
    if keep_pattern and not (names or kept):
        raise ValueError(
            "densify: the model has no sparse layer to keep the pattern of. Call sparsify first"
        )
    for module in () if keep_pattern else kept:
        pattern.release(module)

    swapper = selection.Swapper(model)
    for name in names:
        sparse: Any = model.get_submodule(name)
        dense = _dense_twin(sparse, dtype, trains=not has_adapters)
        if keep_pattern:
            pattern.keep(dense, to_bitmask(sparse.weight)[1])
        for parent in swapper.parents(sparse):
            if getattr(parent, "base_layer", None) is sparse:
                pattern.tell_adapter(parent, dense)
        swapper.swap(sparse, dense)
    result: Model = swapper.model
    pretrained.unmark(result)
    return result


@torch.inference_mode(False)
def _dense_twin(layer: SparseLinear, model_dtype: torch.dtype, trains: bool) -> nn.Module:
    matrix = layer.weight.to_dense()
    if layer.weight_scale is not None:
        dtype = model_dtype if layer.bias is None else layer.bias.dtype
        matrix = (matrix.float() * layer.weight_scale).to(dtype)
    dense: Any
    with torch.device("meta"):
        if layer._was_conv1d:
            from transformers.pytorch_utils import Conv1D

            dense = Conv1D(layer.out_features, layer.in_features)
            matrix = matrix.T.contiguous()
        else:
            dense = nn.Linear(layer.in_features, layer.out_features)
    dense.weight, dense.bias = nn.Parameter(matrix, trains), layer.bias
    return dense
