"""A weight in the public `sparse-24-bitmask` layout, as `state_dict`s and checkpoints hold it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ridgeline._sparse.ops import EIGHT_BIT, check_weight_dtype
from ridgeline._sparse.weight import SparseWeight, from_bitmask, to_bitmask

KEYS = ("compressed", "bitmask", "shape")


def write(weight: SparseWeight) -> dict[str, Tensor]:
    shape = torch.tensor(weight.shape, device="cpu").reshape(2, 1)
    return dict(zip(KEYS, (*to_bitmask(weight), shape), strict=True))


def prefixes_in(tensors: Collection[str]) -> list[str]:
    """A tensor of the model's own may have one of these names, but hardly two."""
    suffixed = (key for key in tensors if key.rpartition(".")[2] in KEYS)
    prefixes = dict.fromkeys(key[: key.rfind(".") + 1] for key in suffixed)
    return [p for p in prefixes if sum(p + key in tensors for key in KEYS) > 1]


def placeholder() -> Tensor:
    """For the key `weight`. Its shape stops a reader that would otherwise make the weight up."""
    return torch.full((1,), torch.nan, device="cpu")


def has_placeholder(state: Mapping[str, Tensor], prefix: str) -> bool:
    return getattr(state.get(prefix + "weight"), "shape", None) == placeholder().shape


def check_castable(key: str, tensor: Tensor, dtype: torch.dtype) -> None:
    try:
        tensor.reshape(-1)[:1].to(dtype)
    except RuntimeError:
        raise ValueError(f"{key} is {tensor.dtype}, which cannot be cast to {dtype}") from None


def read(
    state: Mapping[str, Tensor], prefix: str, shape: tuple[int, int]
) -> tuple[SparseWeight, Tensor | None]:
    """The weight of a layer of this shape, and its scales if it has eight bits.

    Each size is compared with the layer's before any memory is taken.
    """
    rows, columns = shape
    wanted = zip(KEYS, ((rows, columns // 2), (rows, (columns + 7) // 8), (2, 1)), strict=True)
    values, bitmask, stated = (_tensor(state, prefix + key, sizes) for key, sizes in wanted)
    if not stated.is_meta and tuple(stated.flatten().tolist()) != shape:
        raise ValueError(f"{prefix}shape must hold {shape}, got {tuple(stated.flatten().tolist())}")
    check_weight_dtype(f"{prefix}compressed", "the dtype", values.dtype)
    if bitmask.is_meta != values.is_meta:
        raise ValueError(f"{prefix}bitmask must be on {values.device}, got {bitmask.device}")
    try:
        weight = from_bitmask(values, bitmask.to(values.device))
    except ValueError as error:
        raise ValueError(prefix + str(error).partition(": ")[2]) from None
    if weight.dtype not in EIGHT_BIT:
        return weight, None

    key = f"{prefix}weight_scale"
    scale = _tensor(state, key, (rows, 1), (rows,), (1, 1), (1,), ())
    if not scale.is_floating_point() or not (scale.is_meta or scale.float().isfinite().all()):
        raise ValueError(f"{key} must hold finite floating-point numbers")
    return weight, scale.detach().float().reshape(-1, 1).expand(rows, 1).clone()


def _tensor(state: Mapping[str, Tensor], key: str, *shapes: tuple[int, ...]) -> Tensor:
    tensor = state.get(key)
    if not isinstance(tensor, Tensor):
        raise ValueError(f"the tensor {key} is missing")
    if tensor.shape not in shapes:
        raise ValueError(f"{key} must have the shape {shapes[0]}, got {tuple(tensor.shape)}")
    check_castable(key, tensor, torch.float32)
    return tensor
