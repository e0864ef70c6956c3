"""SparseLinear as a module."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from ridgeline.nn import SparseLinear
from sparse_oracle import FLOAT8, FLOATS, assert_product, every_dtype, pruned_linear, same, values

eight_bit = pytest.mark.parametrize("dtype", [torch.int8, FLOAT8], ids=str)


def layer_and_input(dtype, device="cpu"):
    layer = SparseLinear.from_dense(pruned_linear(20, 12, device=device), dtype)
    return layer, values((3, 20), layer.bias.dtype, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("leading", [(), (1,), (0,), (2, 3), (2, 1, 3)], ids=str)
def test_any_rank_through_two_layers(dtype, leading, device):
    x = values((*leading, 16), dtype, device)
    for sizes in ((16, 24), (24, 5)):
        dense = pruned_linear(*sizes, device=device, dtype=dtype)
        y = SparseLinear.from_dense(dense)(x)
        assert_product(y, x, dense.weight, dense.bias)
        x = y


@eight_bit
@pytest.mark.parametrize("given", FLOATS, ids=str)
def test_quantises_each_row_and_each_token_by_its_own_peak(dtype, given, isa_device):
    device = isa_device
    dense = pruned_linear(64, 12, device=device, dtype=given)
    dense.weight.data *= torch.logspace(-2, 1, 12, device=device)[:, None]
    dense.weight.data[3] = 0
    x = (torch.randn(6, 64) * torch.tensor([0, 1e-3, 0.1, 1, 10, 100])[:, None]).to(device, given)

    def quantised(matrix):
        top = torch.tensor(127.0 if dtype == torch.int8 else 448.0, device=device)
        scale = matrix.float().abs().amax(1, keepdim=True).clamp_min(1e-30) / top
        scaled = matrix.float() / scale
        return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scale.double()

    (weight, per_row), (tokens, per_token) = quantised(dense.weight.detach()), quantised(x)
    layer = SparseLinear.from_dense(dense, dtype)
    assert same(layer.weight.to_dense(), weight)
    assert layer(x).dtype == given
    assert_product(layer(x), tokens, weight, dense.bias, per_token * per_row.T)


@eight_bit
def test_quantising_does_not_hide_nan(dtype, isa_device):
    layer, x = layer_and_input(dtype, isa_device)
    x[1, 7] = torch.nan
    assert layer(x).isnan().sum(1).tolist() == [0, 12, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_autocast(dtype, device):
    layer, _ = layer_and_input(dtype, device)
    x = torch.randn(3, 20, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        found, from_narrow = layer(x), layer(x.bfloat16())
    assert found.dtype == from_narrow.dtype == torch.bfloat16
    assert same(found, layer(x.to(layer.bias.dtype)).bfloat16())
    assert torch.autograd.grad(found.sum(), x)[0].dtype == torch.float32


def test_state_dict_holds_the_public_layout():
    dense = nn.Linear(12, 1, bias=False)
    dense.weight.data = torch.tensor([[1.0, 0, 0, 2, 0, 3, 4, 0, 0, 0, 5, 6]])
    state = SparseLinear.from_dense(dense).state_dict()
    assert {key: (value.tolist(), value.dtype) for key, value in state.items()} == {
        "compressed": ([[1, 2, 3, 4, 5, 6]], torch.float32),
        "bitmask": ([[0b0110_1001, 0b1100]], torch.uint8),
        "shape": ([[1], [12]], torch.int64),
    }


@every_dtype
def test_copies_are_whole_and_independent(dtype, device):
    layer, x = layer_and_input(dtype, device)
    file = io.BytesIO()
    torch.save(layer, file)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    copies.append(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False).to(device))
    for where in ("cpu", device, "meta"):
        fresh = SparseLinear(20, 12, device=where, dtype=dtype)
        fresh.load_state_dict(copy.deepcopy(layer.state_dict()), assign=where == "meta")
        copies.append(fresh.to(device))
    expected = layer(x)
    layer.reset_parameters()
    assert not layer(x).any()
    assert all(same(each(x), expected) for each in copies)


def test_a_pickle_does_not_depend_on_the_packing():
    layer, _ = layer_and_input(torch.float16)
    pickled = pickle.dumps(layer)
    assert layer.weight._packed.numpy().tobytes() not in pickled
    assert b"_form" not in pickled
    assert b"ridgeline._" not in pickled


def test_loading_casts_in_place():
    layer, x = layer_and_input(torch.float32)
    narrow = SparseLinear(20, 12, dtype=torch.bfloat16)
    address = narrow.weight._packed.data_ptr()
    narrow.load_state_dict(layer.state_dict())
    assert narrow.weight._packed.data_ptr() == address
    assert same(narrow(x.bfloat16()), layer.bfloat16()(x.bfloat16()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bitmask": torch.full((12, 3), 7, dtype=torch.uint8)}, "two bits in each four"),
        ({"bitmask": None}, "bitmask is missing"),
        ({"shape": torch.tensor([[12], [24]])}, r"shape must hold \(12, 20\)"),
        ({"compressed": torch.zeros(12, 12).char()}, r"compressed must have the shape \(12, 10\)"),
        ({"compressed": torch.zeros(12, 10)}, "compressed must be torch.int8"),
        ({"weight_scale": torch.ones(12, 5)}, "weight_scale must have the shape"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, message):
    layer, x = layer_and_input(torch.int8)
    state = layer_and_input(torch.int8)[0].state_dict() | change
    expected = layer(x)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert same(layer(x), expected)


def test_a_dense_state_dict_does_not_fit():
    result = SparseLinear(8, 4).load_state_dict(nn.Linear(8, 4).state_dict(), strict=False)
    assert result == (["compressed", "bitmask", "shape"], ["weight"])


CASTS = [lambda m: m.half(), lambda m: m.to(torch.float16), lambda m: m.type(torch.float16)]


@pytest.mark.parametrize("cast", CASTS)
def test_a_cast_repacks(cast, device):
    dense = pruned_linear(20, 12)
    layer = cast(SparseLinear.from_dense(dense).to(device))
    x = values((3, 20), torch.float16, device)
    assert same(layer.weight.to_dense(), cast(dense).to(device).weight)
    assert_product(layer(x), x, dense.weight, dense.bias)


@eight_bit
@pytest.mark.parametrize("cast", CASTS)
def test_a_cast_leaves_quantised_weights_and_their_scales(dtype, cast, device):
    layer, x = layer_and_input(dtype)
    weight, scale = layer.weight.to_dense(), layer.weight_scale.clone()
    cast(layer.to(device))
    assert same(layer.weight.to_dense().cpu(), weight)
    assert same(layer.weight_scale.cpu(), scale)
    assert layer.bias.dtype == layer(x.to(device).half()).dtype == torch.float16


@pytest.mark.parametrize("target", [torch.float64, FLOAT8], ids=str)
def test_a_refused_cast_changes_nothing(target):
    layer, x = layer_and_input(torch.float32)
    expected = layer(x)
    with pytest.raises(ValueError, match="can be cast to float16, bfloat16 or float32"):
        layer.to(target)
    assert same(layer(x), expected)


@every_dtype
def test_meta_and_back(dtype):
    layer, x = layer_and_input(dtype)
    empty = copy.deepcopy(layer).to("meta")
    assert empty(x.to("meta")).shape == (3, 12)
    assert empty.state_dict().keys() == layer.state_dict().keys()
    empty.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert same(empty.share_memory()(x), layer(x))
    assert all(buffer.is_shared() for buffer in empty.buffers())


def test_an_adapter_trains_before_a_frozen_layer(device):
    frozen = SparseLinear.from_dense(pruned_linear(8, 8, device=device).requires_grad_(False))
    adapter, target = (nn.Linear(8, 8, device=device) for _ in range(2))
    optimiser, x = torch.optim.Adam(adapter.parameters(), 0.05), torch.randn(64, 8, device=device)
    wanted, losses = frozen(target(x)).detach(), []
    for _ in range(100):
        optimiser.zero_grad()
        losses.append((frozen(adapter(x)) - wanted).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 100
    assert frozen.bias.grad is None


@pytest.mark.gpu
@every_dtype
def test_a_cuda_graph_sees_new_inputs_and_weights(dtype):
    (layer, x), (other, y) = (layer_and_input(dtype, "cuda") for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            found = layer(x)
    layer.load_state_dict(other.state_dict())
    x.copy_(y)
    graph.replay()
    assert same(found, other(y))


@every_dtype
def test_a_model_can_pass_the_weight_to_linear_itself(dtype, device):
    layer, x = layer_and_input(dtype, device)

    def own_call(x):
        return nn.functional.linear(x, layer.weight, bias=layer.bias)

    assert same(own_call(x), layer(x))
    assert same(torch.compile(own_call, backend="aot_eager")(x), layer(x))


def test_other_uses_of_the_weight_are_errors():
    layer, x = layer_and_input(torch.float32)
    with pytest.raises(AttributeError, match="data"):
        layer.weight.data = torch.zeros(12, 20)
    for use in (lambda w: w.T, lambda w: w @ x.T, lambda w: x @ w):
        with pytest.raises((AttributeError, TypeError), match="to_dense"):
            use(layer.weight)
