"""Layer and RMS norm's formula in float64, and a harness that compares one call with it."""

import dataclasses
import math

import torch

from norm_oracle import ACTIVATIONS, KINKS, assert_matches
from ridgeline import functional

KINDS = ["layer", "rms"]
PARAMETERS = ("weight", "bias", "input_bias")
LARGE = ("input", "add", "grad", "grad_sum")
EPS = 1e-5


def row_norm(kind, x, shape, **rest):
    return getattr(functional, f"{kind}_norm")(x, shape, **({"eps": EPS} | rest))


def standardised(x, kind, axes, eps=EPS):
    x = x - x.mean(axes, keepdim=True) if kind == "layer" else x
    return x / torch.sqrt(x.square().mean(axes, keepdim=True) + eps)


def activated(z, name):
    return torch.where(z <= 0, 0.01 * z, z) if name == "leaky_relu" else ACTIVATIONS[name](z)


@dataclasses.dataclass
class RowCase:
    kind: str
    shape: tuple
    dtype: torch.dtype = torch.float32
    dim: int | None = None
    axis_count: int = 1
    parameters: tuple = ("weight", "bias")
    parameter_dtype: torch.dtype | None = None
    add: torch.dtype | None = None
    return_sum: bool = False
    scale: tuple | None = None  # its shape
    shift: tuple | None = None
    weight_offset: float = 0.0
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    frozen: tuple = ()  # those that get no gradient
    mean: float = 1.0

    @property
    def axes(self):
        rank = len(self.shape)
        return list(range(rank - self.axis_count, rank)) if self.dim is None else [self.dim % rank]

    def operands(self, device, arrange=lambda name, tensor: tensor):
        small = self.parameter_dtype or self.dtype
        forms = {"input": (self.shape, self.dtype), "add": (self.add and self.shape, self.add)}
        forms |= dict.fromkeys(self.parameters, ([self.shape[a] for a in self.axes], small))
        forms |= {"scale": (self.scale, small), "shift": (self.shift, small)}
        means = {"input": self.mean, "weight": 3.0 if self.activation in KINKS else 0.0}
        return {
            name: arrange(name, (torch.randn(shape, device=device) + means.get(name, 0)).to(dtype))
            for name, (shape, dtype) in forms.items()
            if shape is not None
        }

    def run(self, given):
        options = ("dim", "return_sum", "weight_offset", "activation", "out_dtype")
        rest = {name: getattr(self, name) for name in options} | given
        result = row_norm(self.kind, rest.pop("input"), [self.shape[a] for a in self.axes], **rest)
        return list(result) if self.return_sum else [result]

    def formula(self, given, exact):
        """The activation's input, and the sum."""

        def spread(parameter):
            return parameter.reshape(*parameter.shape, *[1] * (len(self.shape) - 1 - self.axes[-1]))

        def total(terms, dtype):
            x = terms["input"].to(dtype)
            x = x + terms["add"] if "add" in terms else x
            return x + spread(terms["input_bias"]) if "input_bias" in terms else x

        x = total(exact, torch.float64)
        if self.add or self.return_sum:  # the sum is then rounded, as a separate add's would be
            rounded = total(given, torch.promote_types(self.dtype, torch.float32))
            x = x + (rounded.to(self.sum_dtype) - x).detach()
        z = standardised(x, self.kind, self.axes)
        z = z * (spread(exact["weight"]) + self.weight_offset) if "weight" in exact else z
        z = z + spread(exact["bias"]) if "bias" in exact else z
        return z * (1 + exact.get("scale", 0)) + exact.get("shift", 0), x

    @property
    def sum_dtype(self):
        return torch.promote_types(self.dtype, self.add or self.dtype)

    def check(self, device, arrange=lambda name, tensor: tensor):
        """Outputs and gradients. `arrange` may give a tensor other strides."""
        given = self.operands(device, arrange)
        exact = {name: t.double().clone().requires_grad_() for name, t in given.items()}
        wanted = [name for name in given if name not in self.frozen]
        for name in wanted:
            given[name].requires_grad_()
        found = self.run(given)
        z, x = self.formula(given, exact)
        expected = [activated(z, self.activation), x][: len(found)]

        # Few values can lie close together by chance, which magnifies every rounding.
        spread = x - x.mean(self.axes, keepdim=True) if self.kind == "layer" else x
        gain = max((spread.square().mean(self.axes).min().item() + EPS) ** -0.5, 1)
        dtypes = (self.out_dtype or self.sum_dtype, self.sum_dtype)
        for ours, theirs, dtype in zip(found, expected, dtypes, strict=False):
            assert ours.dtype == dtype
            assert ours.stride() == torch.empty_like(given["input"]).stride()
            assert_matches(ours.detach(), theirs.detach(), f"output of {self}", gain * self.mean)
        if not wanted:
            return

        # Where z is within rounding of a kink, either side is right.
        grads = [torch.randn(self.shape, device=device) for _ in found]
        for kink in KINKS.get(self.activation, [0]):
            grads[0] *= (z.detach() - kink).abs() > 1e-4 * gain
        used = [i for i, output in enumerate(found) if output.requires_grad]
        grads = [arrange(LARGE[2 + i], grads[i].to(found[i].dtype)) for i in used]
        found = torch.autograd.grad([found[i] for i in used], [given[n] for n in wanted], grads)
        expected = torch.autograd.grad(
            [expected[i] for i in used], [exact[n] for n in wanted], [g.double() for g in grads]
        )
        for name, ours, theirs in zip(wanted, found, expected, strict=True):
            assert ours.dtype == given[name].dtype
            terms = gain * gain * self.mean * math.sqrt(x.numel() / ours.numel())
            assert_matches(ours, theirs, f"{name} gradient of {self}", terms)
