"""The plug-in through which transformers saves and loads sparse models.

Pickled models name `SparseConfig`, `SparseQuantizer` and `count_parameters`, which must stay here.
"""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from ridgeline._sparse import checkpoint, files, selection, stored
from ridgeline._sparse.layer import SparseLinear, dense_matrix
from ridgeline._sparse.ops import EIGHT_BIT, form_of, packed_bytes
from ridgeline._sparse.weight import SparseWeight, cast

METHOD = "ridgeline"
_DTYPES = {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}


class SparseConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, weights: str | None = None, **_: object) -> None:
        self.quant_method = METHOD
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

    def get_state_dict_and_metadata(self, model: Any, *_: object, **__: object) -> tuple[Any, Any]:
        """`save_pretrained` calls this before it writes the configuration."""
        model.config.quantization_config = SparseConfig()
        model._weight_conversions = []  # they would cut and join packed tensors as dense ones
        state = model.state_dict()
        for prefix in checkpoint.sparse_prefixes(state):
            state[prefix + "weight"] = stored.placeholder()
        return state, files.metadata()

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
        for prefix in checkpoint.sparse_prefixes(self._index.dtypes):
            dense = _layer_named(model, prefix.removesuffix("."))
            if dense is None or isinstance(dense, _Unread):
                continue
            if reason := selection.why_irreplaceable(dense):
                raise ValueError(f"the layer {prefix[:-1]!r} cannot be made sparse: {reason}")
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
                    f" {tuple(shapes[name])}"
                )
        for prefix, layer in layers.items():
            keys = [prefix + key for key in (*stored.KEYS, "weight_scale")]
            try:
                layer.read(index.read(keys), prefix)
            except ValueError as error:
                raise ValueError(f"{model.name_or_path}: {error}") from None
        mark(model)

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        from ridgeline._sparse.training import densify

        return densify(model)


def register() -> None:
    if METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(METHOD)(SparseConfig)
        auto.register_quantizer(METHOD)(SparseQuantizer)


def count_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    """`num_parameters`, with each sparse weight counted as the dense one was."""
    layers = [] if only_trainable else [m for m in model.modules() if isinstance(m, SparseLinear)]
    others: int = type(model).num_parameters(model, only_trainable, *args, **kwargs)
    return others + sum(layer.weight.shape.numel() for layer in layers)


def mark(model: nn.Module) -> None:
    """Makes each of transformers' models in it save and count as sparse or dense, as it now is."""
    for part in model.modules():
        if not isinstance(part, PreTrainedModel):
            continue
        own = vars(part)
        if any(isinstance(module, SparseLinear) for module in part.modules()):
            own.setdefault("hf_quantizer", SparseQuantizer(SparseConfig()))
            own["num_parameters"] = functools.partial(count_parameters, part)
        else:
            _unmark(part)


def _unmark(model: Any) -> None:
    own, settings = vars(model), vars(model.config)
    own.pop("num_parameters", None)
    found = settings.get("quantization_config")
    if dict(found or {}).get("quant_method") == METHOD:
        del settings["quantization_config"]
    if isinstance(own.get("hf_quantizer"), SparseQuantizer):
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            own.pop(name, None)
        settings.pop("_is_quantized", None)
