"""Layer and RMS norm under autograd, torch.func, autocast, the compiler and CUDA graphs."""

import copy
import io

import pytest
import torch
from torch import nn
from torch._dynamo import compiled_autograd
from torch.nn import functional

import ridgeline
from norm_oracle import assert_matches, laid_out
from ridgeline._row_norm import route
from ridgeline._row_norm.options import Options
from row_oracle import KINDS, PARAMETERS, RowCase, activated, row_norm

F64 = torch.float64
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=["c++", "python"])
def runtime(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(route, "native", None)


def everything(kind, dtype=F64, **changes):
    shapes = {"scale": (2, 1, 4), "shift": (2, 1, 4), "add": dtype, "return_sum": True}
    rest = {"parameters": PARAMETERS, "activation": "silu", "weight_offset": 1.0}
    return RowCase(kind, (2, 3, 4), dtype, **shapes | rest | changes)


def as_functions(case, device):
    """Ours and the formula, of the same positional operands, and those."""
    given = case.operands(device)

    def exact(*operands):
        named = dict(zip(given, operands, strict=True))
        z, total = case.formula({name: t.detach() for name, t in named.items()}, named)
        return (activated(z, case.activation), total)[: 1 + case.return_sum]

    def ours(*operands):
        return tuple(case.run(dict(zip(given, operands, strict=True))))

    return ours, exact, tuple(tensor.requires_grad_() for tensor in given.values())


@pytest.mark.usefixtures("runtime")
@every_kind
@pytest.mark.parametrize("changes", [{}, {"return_sum": False}, {"add": None, "return_sum": False}])
def test_derivatives_of_the_first_three_orders(device, kind, changes):
    ours, exact, operands = as_functions(everything(kind, **changes), device)
    assert torch.autograd.gradcheck(
        ours, operands, check_batched_grad=True, check_forward_ad=True, fast_mode=True
    )

    def derivatives(function):
        found, values = [], function(*operands)
        for _ in range(3):
            loss = sum(value.sin().sum() for value in values)
            found.append(values := torch.autograd.grad(loss, operands, create_graph=True))
        return found

    torch.testing.assert_close(derivatives(ours), derivatives(exact))


@pytest.mark.usefixtures("runtime")
def test_each_result_may_go_unused_and_the_output_may_be_overwritten(device):
    ours, exact, operands = as_functions(everything("layer"), device)
    for used in range(2):
        found, expected = (
            torch.autograd.grad(f(*operands)[used].mul(2).sum(), operands, materialize_grads=True)
            for f in (ours, exact)
        )
        torch.testing.assert_close(found, expected)
    found = torch.autograd.grad(ours(*operands)[0].mul_(2).sum(), operands)
    torch.testing.assert_close(found, torch.autograd.grad(2 * exact(*operands)[0].sum(), operands))


@pytest.mark.usefixtures("runtime")
def test_a_sum_of_constants_needs_no_gradient(device):
    x, weight = torch.randn(2, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    output, total = row_norm("rms", x, 8, weight=weight, add=x, return_sum=True)
    assert (output.requires_grad, total.requires_grad) == (True, False)


@every_kind
def test_torch_func(device, kind):
    ours, exact, operands = as_functions(
        everything(kind, dim=1, scale=(2, 3, 1), shift=None), device
    )
    batch = torch.randn(5, *operands[0].shape, dtype=F64, device=device)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        found, expected = (
            torch.func.vmap(transform(lambda x, f=f: f(x, *operands[1:])[0]))(batch)
            for f in (ours, exact)
        )
        torch.testing.assert_close(found, expected)


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_defaults_are_pytorchs_under_autocast_too(device, kind, dtype):
    x, weight = torch.randn(4, 16, device=device).mul(1e-3).to(dtype), torch.rand(16, device=device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = (
            getattr(module, f"{kind}_norm")(x, (16,), weight)
            for module in (ridgeline.functional, functional)
        )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(torch.float16, F64), (F64, torch.bfloat16)])
def test_out_dtype_may_cross_float64(device, dtype, out_dtype):
    x = torch.randn(3, 8, device=device).to(dtype)
    found = row_norm("layer", x, 8, out_dtype=out_dtype)
    assert found.dtype == out_dtype
    narrowest = torch.float32 if out_dtype == F64 else out_dtype
    assert_matches(found.to(narrowest), functional.layer_norm(x.double(), (8,)))


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_opcheck(device, layout, contiguous):
    x = laid_out(torch.randn(3, 8, 5, device=device), layout).bfloat16().requires_grad_()
    weight = torch.rand(8, device=device, requires_grad=True)
    add = torch.randn_like(x, dtype=torch.float32, requires_grad=True)
    options = Options(0, 1, 1, 1e-5, out_dtype=2, contiguous=contiguous, returns_sum=True)
    arguments = (x, weight, None, weight, add, None, None, *options, True)
    torch.library.opcheck(torch.ops.ridgeline.row_norm.default, arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_graph(device, dynamic):
    torch.compiler.reset()
    case = everything("layer", torch.float32, scale=(2, 1, 1))
    ours, _, operands = as_functions(case, device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    results = []
    for function in (torch.compile(ours, fullgraph=True, dynamic=dynamic, backend=backend), ours):
        outputs = function(*operands)
        results.append((outputs, torch.autograd.grad(outputs, operands, outputs)))
    torch.testing.assert_close(*results)


def test_compiled_autograd_and_export(device):
    torch.compiler.reset()
    layer, x = (
        ridgeline.nn.LayerNorm(8, activation="gelu").to(device),
        torch.randn(2, 3, 8, device=device),
    )
    expected = torch.autograd.grad(sum(layer(*x)).sin().sum(), layer.weight)
    loss = sum(layer(*x)).sin().sum()
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close((layer.weight.grad,), expected)
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [None, 1])
def test_a_step_in_a_cuda_graph(dim):
    case = RowCase("layer", (4, 64, 64), torch.bfloat16, dim, parameters=PARAMETERS)
    ours, _, operands = as_functions(case, "cuda")

    def step():
        [output] = ours(*operands)
        return output.detach(), *torch.autograd.grad(output, operands, output.detach())

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            replayed = step()
        operands[0].detach().normal_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_layers(device, name):
    stock = getattr(nn, name)(6, device=device)
    nn.init.normal_(stock.weight)
    layer = getattr(ridgeline.nn, name)(
        6, device=device, dim=1, weight_offset=1.0, activation="silu"
    )
    assert isinstance(layer, type(stock))
    assert not layer.weight.any()
    assert repr(layer).endswith("dim=1, weight_offset=1.0, activation='silu')")
    layer.load_state_dict(stock.state_dict() | {"weight": stock.weight - 1})

    x, add = torch.randn(2, 3, 6, 5, device=device)
    expected = functional.silu(stock((x + add).mT).mT)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    traced = torch.fx.symbolic_trace(nn.Sequential(layer))
    for each in (layer, copy.deepcopy(layer), torch.load(file, weights_only=False)):
        torch.testing.assert_close(each(x, add), (expected, x + add))
    torch.testing.assert_close(traced(x + add), expected)
    assert ridgeline.explain(layer).endswith("built by Ridgeline")


ONES = torch.ones(2, 3, 4)
BAD_ARGUMENTS = [
    ({"input": [1.0]}, TypeError, "input must be a Tensor"),
    ({"input": ONES.long()}, ValueError, "input must be float16"),
    ({"input": ONES.to_sparse()}, TypeError, "input must be a dense"),
    ({"normalized_shape": 3}, ValueError, "normalized_shape must be that of the last axes"),
    ({"normalized_shape": ()}, ValueError, "normalized_shape"),
    ({"normalized_shape": (3, 4), "dim": 1}, ValueError, "normalized_shape must be that of axis 1"),
    ({"dim": 3}, ValueError, "dim must be an axis"),
    ({"dim": 1.0}, TypeError, "dim must be an int"),
    ({"weight": torch.ones(3)}, ValueError, "weight must have the shape"),
    ({"weight": 2.0}, TypeError, "weight must be a Tensor"),
    ({"bias": torch.ones(4).double()}, ValueError, "bias must be float16, bfloat16 or float32"),
    ({"input_bias": torch.ones(2, 4)}, ValueError, "input_bias must have the shape"),
    ({"add": ONES[0]}, ValueError, "add must have the shape"),
    ({"add": ONES.double()}, ValueError, "add must be float16, bfloat16 or float32"),
    ({"scale": torch.ones(2, 4)}, ValueError, "scale must broadcast"),
    ({"shift": 1.0}, TypeError, "shift must be a Tensor"),
    ({"eps": -1.0}, ValueError, "eps must not be negative"),
    ({"weight_offset": "1"}, TypeError, "weight_offset must be a number"),
    ({"activation": "tanh"}, ValueError, "activation must be one of"),
    ({"out_dtype": torch.int8}, ValueError, "out_dtype must be"),
]


@every_kind
@pytest.mark.parametrize(("changes", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments_are_named(kind, changes, error, message):
    arguments = {"input": ONES, "normalized_shape": 4} | changes
    function = getattr(ridgeline.functional, f"{kind}_norm")
    with pytest.raises(error, match=message):
        function(**arguments)
    with pytest.raises(error, match=message):
        torch.func.grad(lambda _: function(**arguments).sum())(ONES)
