"""The norms' formula in float64, and a harness that compares one call with it."""

import dataclasses
import math

import torch

from ridgeline import functional

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
KINDS = ["instance", "batch", "group"]
LAYOUTS = ["first", "last", "chwn"]
ACTIVATIONS = {
    None: lambda z: z,
    "relu": torch.relu,
    "leaky_relu": lambda z: torch.where(z <= 0, SLOPE * z, z),
    "silu": lambda z: z / (1 + torch.exp(-z)),
    "gelu": lambda z: 0.5 * z * (1 + torch.erf(z / math.sqrt(2))),
    "relu6": lambda z: torch.where(z <= 0, 0, torch.where(z >= 6, 6, z)),
    "hardswish": lambda z: torch.where(z <= -3, 0, torch.where(z >= 3, z, z * (z + 3) / 6)),
}
KINKS = {"relu6": (0, 6), "hardswish": (-3, 3)}
SLOPE = 0.2


def laid_out(tensor, layout):
    """The same values. `layout` is a name, or the axes from the slowest to the fastest."""
    axes = list(range(tensor.dim()))
    named = {"first": axes, "last": [0, *axes[2:], 1], "chwn": [*axes[1:], 0]}
    order = named[layout] if isinstance(layout, str) else layout
    like = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_permuted(tensor.shape, order, **like).copy_(tensor)


def placed(tensor, order, steps, offset):
    """The same values in `order`, with gaps and an offset, among NaNs that must not be read."""
    padded = [size * step for size, step in zip(tensor.shape, steps, strict=True)]
    strides = torch.empty_permuted(padded, order, device="meta").stride()
    memory = tensor.new_full((math.prod(padded) + offset + 16,), math.nan)
    strides = [stride * step for stride, step in zip(strides, steps, strict=True)]
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor).detach()


def moments(x, kind, groups=1):
    """Mean and biased variance, as (samples, channels)."""
    n, c = x.shape[:2]
    if kind == "batch":
        values = x.transpose(0, 1).reshape(1, c, -1)
    else:
        values = x.reshape(n, groups if kind == "group" else c, -1)
    mean = values.mean(2)
    var = (values - mean[..., None]).square().mean(2)
    return tuple(t.repeat_interleave(c // values.shape[1], 1) for t in (mean, var))


def by_channel(tensor, x):
    """One value, (C,) or (N, C), ready to broadcast against x."""
    return tensor.double().reshape(*tensor.shape, *[1] * (x.dim() - 2))


def formula(x, kind, groups=1, weight=None, bias=None, residual=None, frozen=None, eps=1e-5):
    """The activation's input."""

    def spread(t):
        return by_channel(t, x)

    x = x.double()
    mean, var = frozen or moments(x, kind, groups)
    z = (x - spread(mean)) / torch.sqrt(spread(var) + eps)
    z = z if weight is None else z * spread(weight)
    z = z if bias is None else z + spread(bias)
    return z if residual is None else z + residual.double()


def norm(x, kind, groups=1, weight=None, bias=None, running=(None, None), training=True, **rest):
    if kind == "group":
        return functional.group_norm(x, groups, weight, bias, **rest)
    op = functional.batch_norm if kind == "batch" else functional.instance_norm
    return op(x, *running, weight, bias, training, **rest)


def assert_matches(found, expected, what="", terms=1.0):
    """Each element is within one rounding to its dtype, plus the error of the arithmetic.

    The latter grows with the values that went into it: `terms` where they exceed the results.
    """
    assert found.shape == expected.shape, what
    exact = found.dtype == torch.float64
    scale = max(terms, expected.abs().max().item() if expected.numel() else 0)
    torch.testing.assert_close(
        found.double(),
        expected,
        rtol=torch.finfo(found.dtype).eps,
        atol=(1e-12 if exact else 1e-5) * scale,
        msg=lambda message: f"{what}: {message}",
    )


@dataclasses.dataclass
class Case:
    kind: str
    shape: tuple
    dtype: torch.dtype = torch.float32
    groups: int = 1
    activation: str | None = None
    residual: bool = False
    training: bool = True
    parameters: tuple = ("shared", "shared")  # each None, "shared" or "per sample"
    parameter_dtype: torch.dtype = torch.float32
    wanted: tuple = ("input", "weight", "bias", "residual", "input_bias", "negative_slope")
    input_bias: str | None = None  # or "shared" or "per sample"
    slopes: tuple | None = None  # the shape of a PReLU's, with the activation "leaky_relu"

    def check(self, device, arrange=lambda name, tensor: tensor):
        """Output, gradients and running statistics. `arrange` may give a tensor other strides."""
        n, c = self.shape[:2]

        def draw(name, shape, dtype, mean=0.0):
            return arrange(name, (torch.randn(shape, device=device) + mean).to(dtype))

        given = {"input": draw("input", self.shape, self.dtype, 3.0)}
        forms = (*self.parameters, self.input_bias)
        for name, form in zip(("weight", "bias", "input_bias"), forms, strict=True):
            if form is not None:
                mean = (
                    3.0 if name == "weight" and self.activation in KINKS else 0.0
                )  # to reach them
                shape = (n, c) if form == "per sample" else (c,)
                given[name] = draw(name, shape, self.parameter_dtype, mean)
        if self.slopes is not None:
            given["negative_slope"] = draw("slope", self.slopes, self.parameter_dtype)
        if self.residual:
            given["residual"] = draw("residual", self.shape, self.dtype)
        running = (None, None)
        if self.kind != "group":
            variance = (torch.rand(c, device=device) + 0.5).to(self.parameter_dtype)
            running = draw("mean", (c,), self.parameter_dtype, 3.0), arrange("var", variance)
        before = [None if t is None else t.double().clone() for t in running]

        wanted = [name for name in self.wanted if name in given]
        exact = {name: t.double().clone().requires_grad_() for name, t in given.items()}
        for name in wanted:
            given[name].requires_grad_()
        x, x64 = given["input"], exact["input"]
        others, others64 = ({k: v for k, v in d.items() if k != "input"} for d in (given, exact))
        others = {"activation": self.activation, "negative_slope": SLOPE} | others
        y = norm(x, self.kind, self.groups, running=running, training=self.training, **others)
        slope = others64.pop("negative_slope", None)
        if self.input_bias is not None:
            x64 = x64 + by_channel(others64.pop("input_bias"), x)
        z = formula(
            x64, self.kind, self.groups, frozen=None if self.training else before, **others64
        )
        y64 = ACTIVATIONS[self.activation](z)
        if slope is not None:
            y64 = torch.where(z <= 0, z * by_channel(slope, x), z)
        assert y.dtype == self.dtype
        assert y.stride() == torch.empty_like(x).stride()
        # Few values can lie close together by chance, which magnifies every rounding.
        var = moments(x64.detach(), self.kind, self.groups)[1] if self.training else before[1]
        gain = (var.min().item() + 1e-5) ** -0.5
        assert_matches(y.detach(), y64.detach(), f"output of {self}", gain)
        self._check_running(x64.detach(), running, before)
        if not wanted:
            return

        # Where z is within rounding of a kink, either side is right.
        dy = torch.randn(self.shape, device=device)
        for kink in KINKS.get(self.activation, [0]):
            dy *= (z.detach() - kink).abs() > 1e-4 * max(gain, 1)
        dy = arrange("grad", dy.to(self.dtype))
        found = torch.autograd.grad(y, [given[name] for name in wanted], dy)
        expected = torch.autograd.grad(y64, [exact[name] for name in wanted], dy.double())
        for name, ours, theirs in zip(wanted, found, expected, strict=True):
            assert ours.dtype == given[name].dtype
            if name == "input":
                assert ours.stride() == y.stride()
            terms = gain * (gain if name in ("input", "residual") else math.sqrt(x.numel() / c))
            terms *= gain if name == "input_bias" else 1  # a sum of the input's gradients
            assert_matches(ours, theirs, f"{name} gradient of {self}", max(terms, 1))

    def _check_running(self, x, running, before):
        if self.kind == "group":
            return
        expected = before
        if self.training:
            mean, var = moments(x, self.kind)
            count = x.numel() / mean.numel()
            batch = (mean.mean(0), var.mean(0) * count / (count - 1))
            expected = [0.9 * old + 0.1 * new for old, new in zip(before, batch, strict=True)]
        for ours, theirs in zip(running, expected, strict=True):
            assert_matches(ours, theirs, f"running statistics of {self}")


def in_layout(layout):
    large = ("input", "residual", "grad")
    return lambda name, tensor: laid_out(tensor, layout) if name in large else tensor
