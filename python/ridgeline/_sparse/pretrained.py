"""Makes transformers' models save and count their sparse layers.

Two of its methods are wrapped, and change nothing for other models. A plug-in could not do this: a
model has one only if it was loaded with it, and is not told when a part of it is pruned.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ridgeline._sparse import files, stored
from ridgeline._torch import internals
from ridgeline._torch.models import with_attribute


def _sparse_layers(model: nn.Module) -> list[Any]:
    layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    return [layer for layer in layers if "_packed" in internals.buffers(layer)]


def _parts(model: nn.Module) -> list[Any]:
    """Those that have a configuration."""
    utilities = sys.modules.get("transformers.modeling_utils")
    return [m for m in model.modules() if utilities and isinstance(m, utilities.PreTrainedModel)]


def _is_marked(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else vars(settings)
    return settings.get("quant_method") == files.QUANT_METHOD


def _saving(save: Callable[..., Any]) -> Callable[..., Any]:
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        unmark(model)
        is_anothers = getattr(model, "hf_quantizer", None) and not _is_marked(model.config)
        if is_anothers or not _sparse_layers(model):
            return save(model, *args, **kwargs)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        state = dict(call.arguments.get("state_dict") or model.state_dict())
        placeholders = {f"{p}weight": stored.placeholder() for p in stored.prefixes_in(state)}
        call.arguments["state_dict"] = state | placeholders
        with contextlib.ExitStack() as changes:
            changes.enter_context(with_attribute(model, "hf_quantizer", None))
            # Converting to a checkpoint's older names would cut and join packed tensors.
            changes.enter_context(with_attribute(model, "_weight_conversions", []))
            for part in filter(_sparse_layers, _parts(model)):
                mark = {"quant_method": files.QUANT_METHOD}
                changes.enter_context(with_attribute(part.config, "quantization_config", mark))
            return save(*call.args, **call.kwargs)

    return functools.wraps(save)(save_pretrained)


def _counting(count: Callable[..., int]) -> Callable[..., int]:
    def num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
        layers = [] if only_trainable else _sparse_layers(model)
        sparse = sum(layer.in_features * layer.out_features for layer in layers)
        return count(model, only_trainable, *args, **kwargs) + sparse

    return functools.wraps(count)(num_parameters)


@functools.cache
def _wrap(base: Any) -> None:
    base.save_pretrained = _saving(base.save_pretrained)
    base.num_parameters = _counting(base.num_parameters)


def wrap_methods() -> None:
    """For each new sparse layer, which needs it only if transformers is loaded."""
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _wrap(base)


def unmark(model: nn.Module) -> None:
    """Takes what `from_pretrained` added off the models that are dense again."""
    parts = [part for part in _parts(model) if _is_marked(part.config)]
    kept = [part.config for part in parts if _sparse_layers(part)]
    for part in parts:
        if any(part.config is config for config in kept):
            continue
        for name in ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions"):
            vars(part).pop(name, None)
        for name in ("quantization_config", "_is_quantized"):
            vars(part.config).pop(name, None)
