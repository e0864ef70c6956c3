"""The sparse linear layer."""

import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ridgeline._sparse import pretrained, stored
from ridgeline._sparse.operands import layer_linear
from ridgeline._sparse.ops import EIGHT_BIT, FLOATS, check_weight_dtype
from ridgeline._sparse.plain import quantize_rows
from ridgeline._sparse.weight import SparseWeight, cast, compress, from_bitmask, to_bitmask


def dense_types() -> tuple[type[nn.Module], ...]:
    """A model can hold a Conv1D only once transformers has been imported."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return (nn.Linear,) if utilities is None else (nn.Linear, utilities.Conv1D)


def dense_matrix(layer: Any) -> Tensor:
    """A row per output feature. Conv1D stores the transpose."""
    return layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T


def _usable_in_training(tensor: Tensor) -> Tensor:
    """A model may be pruned or loaded in inference mode, whose tensors autograd refuses."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


class SparseLinear(nn.Linear):
    """A linear layer with a frozen 2:4 weight. Gradients reach the input and the bias.

    A new layer holds zeros, to load a `state_dict` into: `from_dense` is the usual way to one. With
    an 8-bit dtype the weight has a scale per output feature, and each call quantises its tokens.
    """

    __module__ = "ridgeline.nn"  # the name that pickles keep

    weight_scale: Tensor | None
    _was_conv1d = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype = torch.get_default_dtype() if dtype is None else dtype
        check_weight_dtype("SparseLinear", "dtype", dtype)
        if min(in_features, out_features) < 0 or in_features % 4:
            raise ValueError(
                "SparseLinear: in_features must be a multiple of 4, and no size negative, got"
                f" {in_features} and {out_features}"
            )
        zero = torch.zeros((), device=device, dtype=dtype)
        quantized = dtype in EIGHT_BIT
        offsets = torch.zeros(out_features, device=device, dtype=None if quantized else dtype)
        self._build(
            compress(zero.expand(out_features, in_features)),
            zero.new_ones(out_features, 1, dtype=torch.float32) if quantized else None,
            nn.Parameter(offsets) if bias else None,
        )

    @classmethod
    def from_dense(cls, linear: nn.Module, dtype: torch.dtype | None = None) -> Self:
        """A copy of an `nn.Linear` or a transformers `Conv1D` whose weight is 2:4 already.

        A floating `dtype` casts it, and int8 or float8_e4m3fn quantises it.
        """
        if not isinstance(linear, dense_types()) or isinstance(linear, SparseLinear):
            raise TypeError(
                "SparseLinear.from_dense: linear must be a dense nn.Linear or Conv1D, got"
                f" {type(linear).__name__}"
            )
        bias: Any = linear.bias
        matrix = dense_matrix(linear)
        dtype = matrix.dtype if dtype is None else dtype
        check_weight_dtype("SparseLinear.from_dense", "dtype", dtype)
        if matrix.dtype == torch.float64:
            matrix = matrix.float()
        if isinstance(bias, Tensor):
            copy = bias.detach().to(dtype if dtype in FLOATS else matrix.dtype, copy=True)
            bias = nn.Parameter(copy, bias.requires_grad)
        layer = cls._in_place_of(linear, *pack(matrix, dtype))
        layer.register_parameter("bias", bias)
        return layer.train(linear.training)

    @classmethod
    def _in_place_of(cls, dense: nn.Module, weight: SparseWeight, scale: Tensor | None) -> Self:
        """It shares the dense layer's bias."""
        layer = cls.__new__(cls)
        layer._build(weight, scale, dense.bias)
        layer._was_conv1d = not isinstance(dense, nn.Linear)
        return layer

    def _build(self, weight: SparseWeight, scale: Tensor | None, bias: Any) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        pretrained.wrap_methods()
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias)
        self.register_buffer("_packed", _usable_in_training(weight._packed), persistent=False)
        self.register_buffer("weight_scale", None if scale is None else _usable_in_training(scale))
        self._form = weight._form

    @property
    def weight(self) -> SparseWeight:  # type: ignore[override]
        buffers: Any = self._buffers
        return SparseWeight(buffers["_packed"], self._form, buffers["weight_scale"])

    def forward(self, input: Tensor) -> Tensor:
        buffers: Any = self._buffers
        return layer_linear(
            input, buffers["_packed"], self._form, self.bias, buffers["weight_scale"]
        )

    def reset_parameters(self) -> None:
        """Zeros, as in a new layer."""
        weight = self.weight
        fresh = SparseLinear(
            self.in_features, self.out_features, False, weight.device, weight.dtype
        )
        self._hold(fresh.weight, fresh.weight_scale)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dtype={self.weight.dtype}, sparsity=2:4"

    def _hold(self, weight: SparseWeight, scale: Tensor | None, in_place: bool = True) -> None:
        """In place where it can be, so that a captured graph sees the new weight."""
        in_place = in_place and weight._form == self._form and not self.weight._packed.is_meta
        for name, tensor in (("_packed", weight._packed), ("weight_scale", scale)):
            held = self._buffers[name]
            in_held = in_place and held is not None and tensor is not None
            self._buffers[name] = held.copy_(tensor) if in_held else tensor  # type: ignore[arg-type,union-attr]
        self._form = weight._form

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`fn` may move, cast or share a tensor. Probes tell what it would do to the weight."""
        weight, scale = self.weight, self.weight_scale
        if weight.dtype in FLOATS:
            dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
            if dtype not in FLOATS:
                raise ValueError(
                    f"SparseLinear can be cast to float16, bfloat16 or float32, got {dtype}. To"
                    " quantise, give from_dense or sparsify a dtype"
                )
            weight = cast(weight, dtype)
        probe = fn(weight._packed[:0].clone())

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if probe.dtype != torch.uint8:  # `model.type` casts integers too
                return tensor.to(probe.device)
            return fn(tensor.view(torch.uint8)).view(tensor.dtype)

        weight = SparseWeight(keeping_dtype(weight._packed), weight._form)
        scale = None if scale is None else keeping_dtype(scale)
        self._buffers.update(_packed=None, weight_scale=None)
        try:
            return super()._apply(fn, recurse)
        finally:
            self._hold(weight, scale, in_place=False)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: part for key, part in stored.write(self.weight).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + key for key in stored.KEYS]
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        if len(rest) == len(state_dict):
            missing_keys.extend(keys)
        else:
            if stored.has_placeholder(rest, prefix):
                del rest[prefix + "weight"]
            assign = local_metadata.get("assign_to_params_buffers", False)
            try:
                weight, scale = self._read(state_dict, prefix, assign)
            except ValueError as error:
                error_msgs.append(str(error))
                return
            self._hold(weight, self.weight_scale, in_place=not assign)
            if scale is not None:
                rest[prefix + "weight_scale"] = scale
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _read(
        self, state: dict[str, Any], prefix: str, assign: bool
    ) -> tuple[SparseWeight, Tensor | None]:
        own = self.weight
        weight, scale = stored.read(state, prefix, (self.out_features, self.in_features))
        if weight.dtype != own.dtype and (weight.dtype in EIGHT_BIT or own.dtype in EIGHT_BIT):
            raise ValueError(f"{prefix}compressed must be {own.dtype}, got {weight.dtype}")
        return (weight if assign else cast(weight, own.dtype).to(own.device)), scale

    def __getstate__(self) -> dict[str, Any]:
        """The packed bytes go in as a SparseWeight, which pickles in the public layout."""
        state: dict[str, Any] = super().__getstate__()
        del state["_form"]
        return state | {"_buffers": self._buffers | {"_packed": self.weight}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pretrained.wrap_methods()
        weight = state["_buffers"]["_packed"]
        buffers = state["_buffers"] | {"_packed": weight._packed}
        super().__setstate__(state | {"_buffers": buffers, "_form": weight._form})


def pack(matrix: Tensor, dtype: torch.dtype) -> tuple[SparseWeight, Tensor | None]:
    """Compresses first: rounding could make a matrix that is not 2:4 pass for one."""
    weight = compress(matrix)
    if dtype in FLOATS:
        return cast(weight, dtype), None
    values, bitmask = to_bitmask(weight)
    quantized, scale = quantize_rows(values, dtype)
    if not (scale.is_meta or scale.isfinite().all()):
        raise ValueError("SparseLinear.from_dense: a weight with Inf or NaN cannot be quantised")
    return from_bitmask(quantized, bitmask), scale
