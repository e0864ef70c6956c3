"""Keeps a dense layer's pruned weights at zero while it trains.

Their gradients are masked, so that clipping and an optimiser's state see only the kept weights.
Some optimisers mix a matrix's elements all the same, so they are also zeroed after each step.

Pickled models name this file's classes and functions, which must stay here.
"""

import functools
import sys
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ridgeline._torch import internals

_patterns: weakref.WeakSet["Pattern"] = weakref.WeakSet()


def _pruned(bitmask: Tensor, columns: int) -> Tensor:
    bits = torch.arange(8, dtype=torch.uint8, device=bitmask.device)
    return (bitmask[..., None] >> bits & 1).flatten(1)[:, :columns] == 0


class _MaskGradient(torch.autograd.Function):
    """A product with the mask would be kept for backward, which FSDP could not shard."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, bitmask: Tensor) -> Tensor:
        return matrix.view_as(matrix)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.masked_fill(_pruned(ctx.saved_tensors[0], grad.shape[1]), 0), None


class Pattern:
    """Stored on the layer as its `forward`, so the layer keeps its class and its state."""

    def __init__(self, layer: Any, bitmask: Tensor) -> None:
        self.layer, self.bitmask = layer, bitmask
        _watch()
        _patterns.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.layer, self.bitmask)

    def __call__(self, input: Tensor) -> Tensor:
        matrix = self._transposed_if_conv1d(self.layer.weight)
        matrix = _MaskGradient.apply(matrix, self._bitmask_on(matrix.device))
        return nn.functional.linear(input, matrix, self.layer.bias)

    def pruned(self, weight: Tensor) -> Tensor:
        """True where a tensor shaped like the layer's weight must be zero."""
        columns = self._transposed_if_conv1d(weight).shape[1]
        return self._transposed_if_conv1d(_pruned(self._bitmask_on(weight.device), columns))

    def _transposed_if_conv1d(self, matrix: Tensor) -> Tensor:
        return matrix if isinstance(self.layer, nn.Linear) else matrix.T

    def _bitmask_on(self, device: torch.device) -> Tensor:
        """It is no buffer, since DistributedDataParallel would broadcast it in each step."""
        self.bitmask = self.bitmask.to(device)
        return self.bitmask


def of(layer: nn.Module) -> Pattern | None:
    found = vars(layer).get("forward")
    return found if isinstance(found, Pattern) else None


def keep(layer: nn.Module, bitmask: Tensor) -> None:
    replicate = functools.partial(_replicate, layer)
    vars(layer).update({"forward": Pattern(layer, bitmask), internals.REPLICATE: replicate})


def release(layer: nn.Module) -> None:
    _patterns.discard(vars(layer).pop("forward"))
    del vars(layer)[internals.REPLICATE]


def _replicate(layer: Any) -> nn.Module:
    """DataParallel's own copy would go on calling the original."""
    replica: nn.Module = getattr(type(layer), internals.REPLICATE)(layer)
    keep(replica, layer.forward.bitmask)
    return replica


@functools.cache
def _watch() -> None:
    register_optimizer_step_post_hook(_zero_pruned_weights)
    nn.modules.module.register_module_module_registration_hook(_notice_adapter)


@torch.no_grad()
def _zero_pruned_weights(optimiser: torch.optim.Optimizer, *_: object) -> None:
    if not _patterns:
        return
    stepped = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
    for pattern in list(_patterns):
        weight = internals.parameters(pattern.layer).get("weight")
        if weight is None or id(weight) not in stepped:
            continue
        pruned = pattern.pruned(weight)
        if hasattr(weight, "placements"):  # this rank has only its shard
            pruned = sys.modules["torch.distributed.tensor"].distribute_tensor(
                pruned.contiguous(), weight.device_mesh, weight.placements, src_data_rank=None
            )
        weight.masked_fill_(pruned, 0)


def _notice_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and child is not None and of(child) is not None:
        tell_adapter(parent, child)


def tell_adapter(wrapper: Any, layer: nn.Module) -> None:
    """For PEFT's wrapper of a layer that is dense now."""
    if hasattr(wrapper, "fan_in_fan_out"):
        wrapper.fan_in_fan_out = not isinstance(layer, nn.Linear)
    if (pattern := of(layer)) is None:
        return
    choose = functools.partial(_choose_variant, wrapper, pattern.bitmask)
    vars(wrapper)["resolve_lora_variant"] = choose
    # The mask would change an adapter that has been trained.
    for adapter, factor in getattr(wrapper, "lora_B", {}).items():
        if adapter not in wrapper.lora_variant and not factor.weight.any():
            wrapper.lora_variant[adapter] = MaskedLora(pattern.bitmask)


def _choose_variant(wrapper: Any, bitmask: Tensor, **options: Any) -> Any:
    """PEFT asks this for each adapter that it adds."""
    return type(wrapper).resolve_lora_variant(wrapper, **options) or MaskedLora(bitmask)


class MaskedLora:
    """A variant of LoRA for PEFT. Its update has the layer's pattern, so merging keeps it 2:4."""

    def __init__(self, bitmask: Tensor) -> None:
        self.bitmask = bitmask
        warnings.warn(
            "LoRA's update keeps the 2:4 pattern here. Ship the merged model: a saved adapter is"
            " right only on a model from ridgeline.sparse.densify(..., keep_pattern=True).",
            stacklevel=1,
        )

    def init(self, *_: object, **__: object) -> None:
        """It adds no parameters."""

    def forward(
        self, wrapper: Any, active_adapter: str, x: Tensor, result: Tensor, **_: object
    ) -> Tensor:
        bias = wrapper.lora_B[active_adapter].bias
        bias = None if bias is None else bias * wrapper.scaling[active_adapter]
        x = wrapper.lora_dropout[active_adapter](x)
        return result + nn.functional.linear(x, self._matrix(wrapper, active_adapter), bias)

    def merge_safe(self, wrapper: Any, adapter: str, weight: Tensor) -> Tensor:
        return weight + self._update(wrapper, adapter).to(weight.dtype)

    def merge_unsafe(self, wrapper: Any, adapter: str, weight: Tensor) -> None:
        weight.data += self._update(wrapper, adapter)

    def unmerge(self, wrapper: Any, adapter: str, weight: Tensor) -> Tensor:
        return weight.data - self._update(wrapper, adapter).to(weight.dtype)

    def _matrix(self, wrapper: Any, adapter: str) -> Tensor:
        factors = wrapper.lora_B[adapter].weight, wrapper.lora_A[adapter].weight
        matrix: Tensor = torch.mm(*factors) * wrapper.scaling[adapter]
        self.bitmask = self.bitmask.to(matrix.device)
        return matrix.masked_fill(_pruned(self.bitmask, matrix.shape[1]), 0)

    def _update(self, wrapper: Any, adapter: str) -> Tensor:
        matrix = self._matrix(wrapper, adapter).detach()
        return matrix.T if wrapper.fan_in_fan_out else matrix
