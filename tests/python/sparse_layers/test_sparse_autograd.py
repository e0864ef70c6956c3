"""Gradients of the sparse products, and the compilers and transforms."""

import io

import pytest
import torch
from torch import nn

from ridgeline import compat, sparse
from ridgeline.nn import SparseLinear
from sparse_oracle import ACTIVATIONS, FLOAT8, pruned_linear, same, two_four, values


def operands(device, dtype=torch.float32):
    """Input, bias, weight_scale and input_scale."""
    shapes = {(2, 3, 16): dtype, (10,): dtype, (10, 1): torch.float32, (2, 3): torch.float32}
    return [values(*each, device).requires_grad_() for each in shapes.items()]


def functions(dense, activation):
    weight = sparse.compress(dense)

    def ours(x, bias, per_row, per_token):
        scales = {"weight_scale": per_row, "input_scale": per_token}
        return sparse.linear(x, weight, bias, **scales, activation=activation)

    def formula(x, bias, per_row, per_token):
        z = x.double() @ dense.double().T * per_row[:, 0] * per_token[..., None] + bias
        return ACTIVATIONS[activation](z)

    return ours, formula


def assert_all_close(found, expected, tolerance=2e-4):
    for ours, theirs in zip(found, expected, strict=True):
        scale = theirs.abs().max().item()
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 2e-2)])
def test_first_derivatives(activation, dtype, tolerance, device):
    inputs, grad = operands(device, dtype), values((2, 3, 10), dtype, device)
    found, expected = (
        torch.autograd.grad(function(*inputs), inputs, grad)
        for function in functions(two_four(10, 16, dtype, device), activation)
    )
    assert_all_close(found, expected, tolerance)


def test_second_derivatives(device):
    inputs = operands(device)

    def of_penalty(function):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    assert_all_close(*map(of_penalty, functions(two_four(10, 16, torch.float32, device), "gelu")))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_torch_func(transform, device):
    inputs = operands(device)
    pair = functions(two_four(10, 16, torch.float32, device), "silu")
    assert_all_close(*(transform(function, argnums=(0, 1, 2, 3))(*inputs) for function in pair))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, FLOAT8], ids=str)
def test_vmap_of_a_layer(dtype, device):
    layer = SparseLinear.from_dense(pruned_linear(16, 8, device=device), dtype)
    x = torch.randn(3, 2, 16, device=device)
    assert_all_close([torch.vmap(layer)(x)], [layer(x)], 2e-3 if dtype == FLOAT8 else 2e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_has_gradients(transposed, device):
    dense = two_four(10, 16, torch.float32, device)
    inputs = [torch.randn(s, device=device, requires_grad=True) for s in ((16, 3), (10,), (1,))]
    b, bias, alpha = inputs
    found = sparse.matmul(sparse.compress(dense), b, bias, alpha, transpose_result=transposed)
    assert found.is_contiguous()
    expected = alpha * (dense.double() @ b.double()) + bias[:, None]
    losses = ((found.T if transposed else found).sin().sum(), expected.sin().sum())
    assert_all_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


def test_a_layer_saves_no_activation():
    layer, saved = SparseLinear.from_dense(pruned_linear(16, 8)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        layer(torch.randn(5, 16, requires_grad=True))
    assert saved
    assert (5, 16) not in saved


@pytest.mark.parametrize("dtype", [torch.int8, FLOAT8], ids=str)
def test_gradients_pass_straight_through_quantisation(dtype, device):
    layer = SparseLinear.from_dense(pruned_linear(16, 8, device=device), dtype)
    x, grad = (
        torch.randn(5, 16, device=device, requires_grad=True),
        torch.randn(5, 8, device=device),
    )
    found = torch.autograd.grad(layer(x), (x, layer.bias), grad)
    dense = layer.weight.to_dense().double() * layer.weight_scale
    assert_all_close(found, (grad.double() @ dense, grad.sum(0)))


def two_layers(device, dtype=None):
    layers = [pruned_linear(*sizes, device=device) for sizes in ((16, 24), (24, 8))]
    first, second = (SparseLinear.from_dense(layer, dtype) for layer in layers)
    return nn.Sequential(first, nn.Tanh(), second)


@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
def test_compile_with_dynamic_shapes(dtype, device):
    torch.compiler.reset()
    model = two_layers(device, dtype)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for call, tokens in enumerate((5, 9)):
        x = torch.randn(2, tokens, 16, device=device, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            outputs = compiled(x), model(x)
        leaves = (x, *model.parameters())
        assert_all_close(*([y, *torch.autograd.grad(y.square().sum(), leaves)] for y in outputs))


def test_compile_of_the_functions(device):
    torch.compiler.reset()

    def products(a, compressed, b):
        fused = sparse.linear(b.T, a, activation="gelu", weight_scale=2.0)
        return fused, sparse.matmul(a, b, alpha=0.5), compat._cslt_sparse_mm(compressed, b)

    compiled = torch.compile(products, fullgraph=True, backend="aot_eager")
    for rows, columns in ((10, 16), (70, 72)):
        dense = two_four(rows, columns, torch.float16, device)
        b = values((columns, 3), torch.float16, device)
        arguments = (sparse.compress(dense), compat._cslt_compress(dense), b)
        assert all(map(same, compiled(*arguments), products(*arguments)))


def test_opcheck(device):
    dense = two_four(10, 16, torch.float32, device)
    weight, ops = sparse.compress(dense), torch.ops.ridgeline
    x, bias, per_row, per_token = operands(device)
    packed = (weight._packed, weight._form)
    scalars = (weight._form, 0.5, 3, False, 2, 0)
    for op, arguments in {
        ops.sparse_linear: (x, weight._packed, bias, per_row, per_token, *scalars),
        ops.sparse_matmul: (weight._packed, dense.T, None, None, weight._form, 1.0, 0, True, 0),
        ops.sparse_prune: (dense.T.contiguous().T,),
        ops.sparse_compress: (dense,),
        ops.sparse_to_dense: packed,
        ops.sparse_to_bitmask: packed,
        ops.sparse_from_bitmask: ops.sparse_to_bitmask(*packed),
    }.items():
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_checks_the_packing_version(strict, device):
    model, x = two_layers(device), torch.randn(3, 16, device=device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert same(program(x), model(x))

    node = next(node for node in program.graph.nodes if "sparse_linear" in str(node.target))
    node.update_arg(5, [0, *node.args[5][1:]])
    program.recompile()
    with pytest.raises((ValueError, RuntimeError), match="packed by another release"):
        program(x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_tracing_keeps_the_kernel():
    model, x = two_layers("cpu"), torch.randn(3, 16)
    traced = torch.jit.trace(model, x)
    assert "ridgeline::sparse_linear" in str(traced.inlined_graph)
    assert same(traced(x[:2]), model(x[:2]))
