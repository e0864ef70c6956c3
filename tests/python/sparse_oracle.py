"""Random 2:4 matrices, and the product in float64."""

import pytest
import torch
from torch import nn

from ridgeline import sparse
from ridgeline.nn import SparseLinear

FLOAT8 = torch.float8_e4m3fn
FLOATS = [torch.float16, torch.bfloat16, torch.float32]
DTYPES = [*FLOATS, torch.int8, FLOAT8]
ACTIVATIONS = {
    None: lambda z: z,
    "relu": torch.relu,
    "leaky_relu": nn.functional.leaky_relu,
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
}
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# Of the sum of the products' magnitudes. float32 is three bfloat16 products on a GPU, and Hopper
# keeps 14 bits in each run of float8 sums.
_SUM_ERROR = {torch.float32: 2**-14, FLOAT8: 2**-9, torch.int8: 2**-21}
_ROUNDING = {torch.float16: 2**-11, torch.bfloat16: 2**-8, torch.float32: 2**-23, FLOAT8: 2**-4}
_SUBNORMAL = {torch.float16: 2**-25, FLOAT8: 2**-10}


def results_of(dtype):
    return list(dict.fromkeys([dtype, *FLOATS] + [torch.int32] * (dtype == torch.int8)))


def values(shape, dtype, device="cpu"):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    return torch.randn(shape, device=device).to(dtype)


def two_four(rows, columns, dtype, device="cpu"):
    """Every pattern, groups with one or no non-zero among them."""
    masks = torch.tensor([3, 5, 6, 9, 10, 12] * 3 + [0, 1, 2, 4, 8], device=device)
    chosen = masks[torch.randint(len(masks), (rows, columns // 4, 1), device=device)]
    keep = (chosen >> torch.arange(4, device=device) & 1).reshape(rows, columns)
    return torch.where(keep == 1, values((rows, columns), dtype, device).float(), 0).to(dtype)


def pruned_linear(inputs, outputs, bias=True, **where):
    layer = nn.Linear(inputs, outputs, bias, **where)
    with torch.no_grad():
        layer.weight.copy_(sparse.prune(layer.weight))
    return layer


def algorithms(weight):
    count = torch.ops.ridgeline.sparse_algorithm_count(weight._packed, weight._form)
    return [None, *range(1, count + 1)]


def same(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(a.double(), b.double())


def assert_product(found, x, dense, bias=None, scale=1.0, activation=None):
    """Each element of activation(x @ dense.T * scale + bias). Integer sums must be exact."""
    x64, w64 = x.double(), dense.double()
    offset = 0.0 if bias is None else bias.double()
    exact = ACTIVATIONS[activation](x64 @ w64.T * scale + offset)
    assert found.shape == exact.shape
    if found.dtype == torch.int32:
        assert torch.equal(found.double(), exact.round().clamp(-(2**31), 2**31 - 1))
        return
    magnitude = x64.abs() @ w64.abs().T * abs(scale) + abs(offset)
    allowed = 1.2 * _SUM_ERROR.get(dense.dtype, 2**-15) * magnitude
    if found.dtype == torch.int8:
        exact, allowed = exact.clamp(-128, 127), allowed + 0.5
    else:
        exact = exact.clamp(-448, 448) if found.dtype == FLOAT8 else exact
        allowed += _ROUNDING[found.dtype] * exact.abs() + _SUBNORMAL.get(found.dtype, 0)
    overflows = found.double().isinf() & (exact.abs() + allowed > 65504)
    wrong = ~((found.double() - exact).abs() <= allowed) & ~overflows
    assert not wrong.any(), f"{wrong.sum()} wrong, the first at {wrong.nonzero()[0].tolist()}"


def masked_dense(model, dense):
    """Gives `dense` the values of the sparse `model`."""
    dense.load_state_dict(model.state_dict(), strict=False)
    for name, layer in model.named_modules():
        if isinstance(layer, SparseLinear):
            matrix = layer.weight.to_dense().float()
            matrix = matrix if layer.weight_scale is None else matrix * layer.weight_scale
            twin = dense.get_submodule(name)
            twin.weight.data.copy_(matrix if isinstance(twin, nn.Linear) else matrix.T)
    return dense


def sparse_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, SparseLinear)]


def tiny(kind):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    if kind == "t5":
        config = transformers.T5Config(**sizes, d_ff=64, d_kv=8, num_decoder_layers=3)
        return transformers.T5ForConditionalGeneration(config).eval()
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=64)
    task = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    return task.from_config(config).eval()
