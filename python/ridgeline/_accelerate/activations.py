"""Recognises the modules and functions that are an activation which the kernels have."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ridgeline._activation import GELU, HARDSWISH, LEAKY_RELU, PRELU, RELU, RELU6, SILU, Activation

_RELU, _SILU, _GELU = Activation(RELU), Activation(SILU), Activation(GELU)
_RELU6, _HARDSWISH = Activation(RELU6), Activation(HARDSWISH)


# Each of these has the arguments that follow the input in the functions that it stands for.
def _relu(inplace: Any = False) -> Activation:
    return _RELU


def _silu(inplace: Any = False) -> Activation:
    return _SILU


def _relu6(inplace: Any = False) -> Activation:
    return _RELU6


def _hardswish(inplace: Any = False) -> Activation:
    return _HARDSWISH


def _gelu(approximate: Any = "none") -> Activation | None:
    return _GELU if approximate == "none" else None


def _leaky_relu(negative_slope: Any = 0.01, inplace: Any = False) -> Activation | None:
    is_number = isinstance(negative_slope, (float, int))
    return Activation(LEAKY_RELU, negative_slope) if is_number else None


def _prelu(weight: Any) -> Activation | None:
    return Activation(PRELU, 0.0, weight) if type(weight) in (Tensor, nn.Parameter) else None


def _hardtanh(min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False) -> Activation | None:
    numbers = isinstance(min_val, (float, int)) and isinstance(max_val, (float, int))
    return _RELU6 if numbers and min_val == 0 and max_val == 6 else None


# Taken now, so that a later patch to any of them is noticed. Working in place changes nothing: no
# one else holds a pending result.
_FUNCTIONS: tuple[tuple[Any, Callable[..., Activation | None]], ...] = (
    (functional.relu, _relu),
    (functional.silu, _silu),
    (functional.gelu, _gelu),
    (functional.leaky_relu, _leaky_relu),
    (functional.leaky_relu_, _leaky_relu),
    (torch.relu, _relu),
    (torch.relu_, _relu),
    (functional.relu6, _relu6),
    (functional.hardswish, _hardswish),
    (functional.hardtanh, _hardtanh),
    (functional.hardtanh_, _hardtanh),
    (functional.prelu, _prelu),
)
METHODS = {"relu": _RELU, "relu_": _RELU}


def of_function(function: Any, /, *args: Any, **kwargs: Any) -> Activation | None:
    """What `function(x, *args, **kwargs)` is, if it can be fused."""
    for known, describe in _FUNCTIONS:
        if function is known:
            try:
                return describe(*args, **kwargs)
            except TypeError:  # the function itself will say what is wrong
                return None
    return None


Describe = Callable[[Any], Activation | None]


def _calling(name: str, describe: Describe) -> Describe:
    """For a module whose `forward` calls the function of that name."""
    stock = getattr(functional, name)
    return lambda module: describe(module) if getattr(functional, name) is stock else None


MODULES: dict[type, Describe] = {
    nn.ReLU: _calling("relu", lambda _: _RELU),
    nn.SiLU: _calling("silu", lambda _: _SILU),
    nn.GELU: _calling("gelu", lambda module: _gelu(module.approximate)),
    nn.LeakyReLU: _calling("leaky_relu", lambda module: _leaky_relu(module.negative_slope)),
    nn.PReLU: _calling("prelu", lambda module: _prelu(module.weight)),
    nn.Hardswish: _calling("hardswish", lambda _: _HARDSWISH),
    nn.Hardtanh: _calling("hardtanh", lambda module: _hardtanh(module.min_val, module.max_val)),
}
MODULES[nn.ReLU6] = MODULES[nn.Hardtanh]
FOREIGN: dict[str, Describe] = {
    "act": lambda module: _GELU if of_function(module.act) is _GELU else None,
    "silu": MODULES[nn.SiLU],
    "gelu": _calling("gelu", lambda _: _GELU),
    "prelu": MODULES[nn.PReLU],
}
