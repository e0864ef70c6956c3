"""The plug-in through which transformers loads sparse models.

Pickled models name `SparseConfig` and `SparseQuantizer`, which must stay here.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from ridgeline._sparse import checkpoint, files, selection, stored
from ridgeline._sparse.layer import SparseLinear, dense_matrix
from ridgeline._sparse.ops import EIGHT_BIT, form_of, packed_bytes
from ridgeline._sparse.training import densify
from ridgeline._sparse.weight import SparseWeight, cast

_DTYPES = {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}


class SparseConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, weights: str | None = None, **_: object) -> None:
        self.quant_method = files.QUANT_METHOD
        self.weights = weights
        """The file's name, if it is not transformers' own."""


class _Unread(SparseLinear):
    """Has a sparse layer's size, for `device_map`, while transformers loads all but its weight."""

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """Something harmless for a model's initialisation to write to."""
        return torch.empty(self.out_features, self.in_features, device="meta")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)

    @classmethod
    def like(cls, dense: Any, dtype: torch.dtype) -> "_Unread":
        sizes = dense_matrix(dense).shape
        packed = torch.empty(packed_bytes(dtype, *sizes), dtype=torch.uint8, device="meta")
        scale = packed.new_empty(sizes[0], 1, dtype=torch.float32) if dtype in EIGHT_BIT else None
        return cls._in_place_of(dense, SparseWeight(packed, form_of(dtype, *sizes)), scale)

    def read(self, tensors: dict[str, Tensor], prefix: str) -> None:
        own = super().weight
        tensors = {key: tensor.to(own.device) for key, tensor in tensors.items()}
        weight, _ = stored.read(tensors, prefix, (self.out_features, self.in_features))
        self.__class__ = SparseLinear  # type: ignore[assignment]
        self._hold(cast(weight, own.dtype), self.weight_scale, in_place=False)


def _layer_named(model: Any, name: str) -> Any:
    """A checkpoint may be that of the model with another head, or with none."""
    base = f"{model.base_model_prefix}."
    for candidate in (name, name.removeprefix(base), base + name):
        try:
            return model.get_submodule(candidate)
        except AttributeError:
            continue
    return None


class SparseQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = True  # with adapters
    is_compileable = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def update_tp_plan(self, config: Any) -> Any:
        """The one call that comes before `from_pretrained` looks for the files."""
        if self.quantization_config.weights is not None:
            config.transformers_weights = self.quantization_config.weights
        return config

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: object
    ) -> None:
        if not checkpoint_files:
            raise ValueError("from_pretrained needs a sparse model's files, and no state_dict")
        self._index = files.Index(map(Path, checkpoint_files))
        self._layers: dict[str, _Unread] = {}
        swapper = selection.Swapper(model)
        for prefix in stored.prefixes_in(self._index.dtypes):
            dense = _layer_named(model, prefix.removesuffix("."))
            if dense is None or isinstance(dense, _Unread):
                continue
            selection.check_replaceable(dense, prefix.removesuffix("."))
            dtype = _DTYPES.get(self._index.dtypes.get(prefix + "compressed", ""))
            self._layers[prefix] = _Unread.like(dense, dtype or dense.weight.dtype)
            swapper.swap(dense, self._layers[prefix])
        self._shapes = {name: tensor.shape for name, tensor in model.named_parameters()}

        ours = (prefix + key for prefix in self._layers for key in ("weight", *stored.KEYS))
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            checkpoint.BUFFER,
            *(f"^{re.escape(key)}$" for key in ours),
        }
        # The other tensors are ordinary ones, which transformers should cast as usual.
        self.pre_quantized = False

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        index, layers, shapes = self._index, self._layers, self._shapes
        del self._index, self._layers, self._shapes
        # With any plug-in, transformers leaves this check out.
        for name, parameter in model.named_parameters():
            if parameter.shape != shapes.get(name, parameter.shape):
                raise ValueError(
                    f"{name} is {tuple(parameter.shape)} in the checkpoint, but the model's is"
                    f" {tuple(shapes[name])}. A sparse model cannot ignore mismatched sizes"
                )
        for prefix, layer in layers.items():
            keys = [prefix + key for key in (*stored.KEYS, "weight_scale")]
            try:
                layer.read(index.read(keys), prefix)
            except ValueError as error:
                raise ValueError(f"{model.name_or_path}: {error}") from None

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        return densify(model)


def register() -> None:
    if files.QUANT_METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(files.QUANT_METHOD)(SparseConfig)
        auto.register_quantizer(files.QUANT_METHOD)(SparseQuantizer)
