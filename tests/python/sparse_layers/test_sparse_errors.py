"""Bad arguments to the sparse functions."""

import re
import subprocess
import sys

import pytest
import torch

from ridgeline import compat, sparse
from ridgeline.nn import SparseLinear
from sparse_oracle import FLOAT8, FLOATS, every_dtype, pruned_linear, two_four


@every_dtype
def test_compress_names_the_first_crowded_group(dtype, device):
    dense = two_four(200, 64, dtype, device).float()
    dense[131, 20:23] = dense[170, :4] = 1
    with pytest.raises(ValueError, match="row 131, column 20"):
        sparse.compress(dense.to(dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, FLOAT8], ids=str)
def test_prune_refuses_nan(dtype, device):
    dense = torch.ones(4, 8, device=device)
    dense[2, 5] = torch.nan
    with pytest.raises(ValueError, match="NaN at row 2, column 5"):
        sparse.prune(dense.to(dtype))


@pytest.mark.parametrize("function", [sparse.prune, sparse.compress, compat._cslt_compress])
@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (torch.zeros(4, 6), ValueError, "multiple of 4 columns, got 6"),
        (torch.zeros(8), ValueError, "must be a matrix"),
        (torch.zeros(4, 8).double(), ValueError, "float64"),
        (torch.zeros(4, 8).int(), ValueError, "int32"),
        ([[0, 0, 0, 0]], TypeError, "must be a tensor"),
    ],
)
def test_bad_matrices(function, weight, error, message):
    with pytest.raises(error, match=message):
        function(weight)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.zeros(6, 8)}, TypeError, "a must be a SparseWeight"),
        ({"b": torch.zeros(12, 3)}, ValueError, r"b must have the shape \(8, n\)"),
        ({"b": torch.zeros(8)}, ValueError, r"b must have the shape \(8, n\)"),
        ({"b": torch.zeros(8, 3).half()}, ValueError, "b must be float32"),
        ({"b": None}, TypeError, "b must be a Tensor"),
        ({"bias": torch.zeros(3)}, ValueError, "bias must have the length 6"),
        ({"bias": torch.zeros(2, 3)}, ValueError, "bias must have the length 6"),
        ({"bias": 1.0}, TypeError, "bias"),
        ({"alpha": torch.zeros(3)}, ValueError, "alpha must have one value or the length 6"),
        ({"alpha": "2"}, TypeError, "alpha must be a number or a tensor"),
        ({"out_dtype": torch.int8}, ValueError, "the result must be"),
        ({"out_dtype": torch.float64}, ValueError, "out_dtype"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype"),
        ({"alg_id": -1}, ValueError, "alg_id must be from 0 to"),
        ({"alg_id": 1000}, ValueError, "alg_id must be from 0 to"),
        ({"alg_id": 2**32 + 1}, ValueError, "alg_id"),
        ({"alg_id": "1"}, TypeError, "alg_id"),
    ],
)
def test_matmul(change, error, message, device):
    arguments = {"a": sparse.compress(two_four(6, 8, torch.float32)), "b": torch.zeros(8, 3)}
    moved = {k: v.to(device) if hasattr(v, "to") else v for k, v in (arguments | change).items()}
    with pytest.raises(error, match=message):
        sparse.matmul(**moved)


@pytest.mark.parametrize("route", ["eager", "grad", "vmap"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(3, 12)}, r"shape \(\.\.\., 8\)"),
        ({"x": torch.zeros(())}, r"shape \(\.\.\., 8\)"),
        ({"x": torch.zeros(3, 8).half()}, "must be float32"),
        ({"x": torch.zeros(3, 8).double()}, "float64"),
        ({"bias": torch.zeros(1)}, "bias must have the length 6"),
        ({"weight_scale": torch.zeros(3)}, "weight_scale must have"),
        ({"input_scale": torch.zeros(6)}, "input_scale must have"),
        ({"activation": "tanh"}, "activation must be one of"),
    ],
)
def test_linear(route, change, message):
    weight = sparse.compress(two_four(6, 8, torch.float32))
    arguments = {"x": torch.zeros(3, 8), "weight": weight} | change
    x = arguments.pop("x").clone().requires_grad_(route == "grad")

    def call(x):
        return sparse.linear(x, **arguments)

    with pytest.raises(ValueError, match=message):
        torch.vmap(call)(x[None]) if route == "vmap" else call(x)


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("moved", ["x", "weight", "bias"])
def test_operands_on_another_device(moved, other):
    weight = sparse.compress(two_four(6, 8, torch.float32))
    arguments = {"x": torch.zeros(3, 8), "weight": weight, "bias": torch.zeros(6)}
    arguments[moved] = arguments[moved].to(other)
    with pytest.raises(ValueError, match="must be on"):
        sparse.linear(**arguments)


def test_layers():
    with pytest.raises(ValueError, match="multiple of 4"):
        SparseLinear(6, 4)
    with pytest.raises(ValueError, match="float64"):
        SparseLinear(8, 4, dtype=torch.float64)
    with pytest.raises(TypeError, match=r"nn\.Linear or Conv1D"):
        SparseLinear.from_dense(torch.nn.Conv1d(4, 4, 1))
    with pytest.raises(ValueError, match="must be pruned to 2:4"):
        SparseLinear.from_dense(torch.nn.Linear(8, 4), torch.int8)
    infinite = pruned_linear(8, 4)
    infinite.weight.data[0] = torch.tensor([torch.inf] + [0] * 7)
    with pytest.raises(ValueError, match="Inf or NaN cannot be quantised"):
        SparseLinear.from_dense(infinite, torch.int8)


@pytest.mark.gpu
def test_before_sm_80_a_product_is_refused_and_the_layer_still_serves_on_the_cpu():
    info = subprocess.check_output([sys.executable, "-m", "ridgeline", "info"], text=True)
    layer, x = SparseLinear.from_dense(pruned_linear(8, 4)), torch.randn(3, 8)
    expected = layer(x)
    if re.search("cuda:0: .*no sparse layers", info):
        with pytest.raises(RuntimeError, match="sparse layers need sm_80"):
            layer.cuda()(x.cuda())
    else:
        torch.testing.assert_close(layer.cuda()(x.cuda()).cpu(), expected, rtol=1e-3, atol=1e-3)
    assert torch.equal(layer.cpu()(x), expected)
