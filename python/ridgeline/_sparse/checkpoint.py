"""Saves a sparse model, and loads one into a model that may be dense or on the meta device."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._sparse import files, selection, stored
from ridgeline._sparse.layer import SparseLinear, dense_matrix
from ridgeline._sparse.ops import FLOATS
from ridgeline._sparse.weight import SparseWeight, cast
from ridgeline._torch import internals
from ridgeline._torch.models import Model, check_model

# Buffers that `state_dict` leaves out go in under this prefix: a meta model has no other source.
BUFFER = "ridgeline_buffer:"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a safetensors file, atomically. In a folder, it is `sparse.safetensors`."""
    check_model("save", model)
    model = internals.uncompiled(model)
    tensors = model.state_dict() | dict(_unsaved_buffers(model))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"save: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.is_meta:
            raise ValueError(f"save: {name} is on the meta device, and has no values")
    if os.fspath(path).endswith(os.sep):
        Path(path).mkdir(exist_ok=True)
    files.write(tensors, Path(path))


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Loads a file or folder that `save` or compressed-tensors 0.14 wrote, in place.

    Dense layers that are sparse in the file are swapped. Tensors keep their device and dtype; those
    on the meta device take the file's dtype, on the CPU. All is checked before anything is changed.
    """
    check_model("load", model)
    if (inner := internals.uncompiled(model)) is not model:
        loaded: Any = load(inner, path)
        return model if loaded is inner else loaded
    tensors = files.read(Path(path))
    try:
        prefixes = stored.prefixes_in(tensors)
        layers = [_read_layer(model, tensors, prefix) for prefix in prefixes]
        targets = _match_rest(model, tensors, prefixes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

    _materialise(model, {target: tensors[key] for key, target in targets.items() if target.is_meta})
    swapper = selection.Swapper(model)
    for layer in layers:
        layer.put_in(swapper)
    result: Model = swapper.model
    state = {key: tensors[key] for key in targets if not key.startswith(BUFFER)}
    result.load_state_dict(state, strict=False)
    return result


def _unsaved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for owner, module in model.named_modules():
        for name in sorted(internals.unsaved_buffers(module)):
            buffer = internals.buffers(module).get(name)
            if buffer is not None and not (isinstance(module, SparseLinear) and name == "_packed"):
                yield BUFFER + f"{owner}.{name}".lstrip("."), buffer


@dataclasses.dataclass
class _Layer:
    old: Any
    weight: SparseWeight
    scale: Tensor | None

    def put_in(self, swapper: selection.Swapper) -> None:
        if isinstance(self.old, SparseLinear):
            self.old._hold(self.weight, self.scale)
        else:
            swapper.swap(self.old, SparseLinear._in_place_of(self.old, self.weight, self.scale))


def _read_layer(model: nn.Module, tensors: dict[str, Tensor], prefix: str) -> _Layer:
    """Takes the layer's weight out of `tensors`. Its bias stays."""
    name = prefix.removesuffix(".")
    try:
        old = model.get_submodule(name)
    except AttributeError:
        raise ValueError(f"the model has no layer {name!r}") from None
    if not isinstance(old, SparseLinear):
        selection.check_replaceable(old, name)
    own = old.weight if isinstance(old, SparseLinear) else dense_matrix(old)
    weight, scale = stored.read(tensors, prefix, (own.shape[0], own.shape[1]))

    for key in stored.KEYS:
        del tensors[prefix + key]
    if stored.has_placeholder(tensors, prefix):
        del tensors[prefix + "weight"]
    if scale is not None:
        del tensors[prefix + "weight_scale"]
        tensors.pop(prefix + "input_scale", None)  # each call finds its own, per token
        zero_point = tensors.pop(prefix + "weight_zero_point", None)
        tensors.pop(prefix + "input_zero_point", None)
        if zero_point is not None:
            _check_zero(prefix + "weight_zero_point", zero_point)
    if own.device.type == "meta":
        return _Layer(old, weight, scale)
    if scale is None:
        return _Layer(old, cast(weight.to(own.device), _float_dtype(old, weight)), None)
    return _Layer(old, weight.to(own.device), scale.to(own.device))


def _check_zero(key: str, zero_point: Tensor) -> None:
    stored.check_castable(key, zero_point, torch.float32)
    if zero_point.float().any():
        raise ValueError(f"{key} must be zero: quantisation is symmetric")


def _float_dtype(layer: Any, stored_weight: SparseWeight) -> torch.dtype:
    known = (layer.weight.dtype, getattr(layer.bias, "dtype", None), stored_weight.dtype)
    return next(dtype for dtype in known if dtype in FLOATS)


def _match_rest(
    model: nn.Module, tensors: dict[str, Tensor], prefixes: list[str]
) -> dict[str, Tensor]:
    """The model's tensors that the rest of the file fills, by key."""
    replaced = {p + key for p in prefixes for key in ("weight", "weight_scale", *stored.KEYS)}
    state = model.state_dict(keep_vars=True)
    wanted = {key: tensor for key, tensor in state.items() if key not in replaced}
    wanted |= {key: buffer for key, buffer in _unsaved_buffers(model) if buffer.is_meta}
    unexpected = (key for key in tensors if key not in wanted and not key.startswith(BUFFER))
    _refuse("the model has no", unexpected)

    targets = {key: tensor for key, tensor in wanted.items() if key in tensors}
    # Tied tensors may be there once, or under each name.
    first_keys = {id(tensor): key for key, tensor in reversed(targets.items())}
    missing = [key for key, tensor in wanted.items() if id(tensor) not in first_keys]
    _refuse("the file has no", (key for key in missing if not key.startswith(BUFFER)))
    _refuse(
        "build the model off the meta device, since the file has no values for",
        (key.removeprefix(BUFFER) for key in missing),
    )
    for key, target in targets.items():
        found = tensors[key]
        if found.shape != target.shape or _kind_of(found) != _kind_of(target):
            raise ValueError(
                f"{key} is {tuple(found.shape)} {found.dtype}, but the model's is"
                f" {tuple(target.shape)} {target.dtype}"
            )
        stored.check_castable(key, found, target.dtype)
        first = first_keys[id(target)]
        if tensors[first] is not found and not torch.equal(tensors[first], found):
            raise ValueError(f"{first} and {key} differ, but the model ties them")
    return targets


def _kind_of(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()


def _refuse(fault: str, keys: Iterable[str]) -> None:
    if listed := list(keys):
        more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
        raise ValueError(f"{fault} {', '.join(listed[:3])}{more}")


def _materialise(model: nn.Module, sources: dict[Tensor, Tensor]) -> None:
    """Replaces meta tensors, and keeps their ties. A copy outlives any change to the file."""
    made = {
        meta: nn.Parameter(source.clone(), meta.requires_grad)
        if isinstance(meta, nn.Parameter)
        else source.clone()
        for meta, source in sources.items()
    }
    tables: list[Any] = [
        table for m in model.modules() for table in (internals.parameters(m), internals.buffers(m))
    ]
    for table in tables:
        table.update({name: made[old] for name, old in table.items() if old in made})
