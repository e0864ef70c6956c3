"""Pruning, compressing, and what a SparseWeight can do."""

import copy
import io
import pickle

import pytest
import torch

from ridgeline import sparse
from sparse_oracle import FLOAT8, every_dtype, same, two_four, values


@every_dtype
def test_prune_keeps_the_two_largest_and_ties_keep_the_first(dtype, device):
    weight = values((67, 132), dtype, device).float().mul(2).round().clamp(-128, 127).to(dtype)
    groups = weight.double().reshape(67, -1, 4)
    order = groups.abs().argsort(dim=-1, descending=True, stable=True)
    expected = groups.scatter(-1, order[..., 2:], 0).reshape(67, -1).to(dtype)
    assert same(sparse.prune(weight), expected)
    assert same(sparse.prune(weight.T.contiguous().T), expected)


def test_prune_ranks_the_least_integer_and_infinity_first(device):
    integers = torch.tensor([[127, 126, -128, 5]], dtype=torch.int8, device=device)
    assert sparse.prune(integers).tolist() == [[127, 0, -128, 0]]
    floats = torch.tensor([[1, 2, 3, -torch.inf]], device=device)
    assert sparse.prune(floats).tolist() == [[0, 0, 3, -torch.inf]]


@every_dtype
@pytest.mark.parametrize("shape", [(3, 4), (8, 16), (130, 260), (0, 8), (5, 0)], ids=str)
def test_compress_round_trips_exactly(dtype, shape, device):
    dense = two_four(*shape, dtype, device)
    for given in (dense, dense.T.contiguous().T):
        weight = sparse.compress(given)
        assert (weight.shape, weight.dtype, weight.device) == (shape, dtype, dense.device)
        assert same(weight.to_dense(), dense)


def test_negative_zero_is_zero(device):
    dense = torch.tensor([[-0.0, 1, -0.0, 2]], device=device)
    assert same(sparse.compress(dense).to_dense(), dense)


@pytest.mark.parametrize(
    ("dtype", "share"),
    [(torch.bfloat16, 9 / 16), (torch.int8, 10 / 16), (FLOAT8, 10 / 16), (torch.float32, 17 / 32)],
)
def test_size(dtype, share):
    dense = two_four(128, 256, dtype)
    assert sparse.compress(dense).nbytes == share * dense.nbytes


def reloaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@every_dtype
def test_copies(dtype, device):
    dense = two_four(9, 20, dtype, device)
    weight = sparse.compress(dense)
    copies = [weight.clone(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))]
    copies += [reloaded(weight, weights_only=True), reloaded(weight, map_location="cpu")]
    assert copies[-1].device.type == "cpu"
    moved = weight.to("cpu").to(device).to_dense()
    weight._packed.zero_()
    assert same(moved, dense)
    assert all(same(each.to_dense().cpu(), dense.cpu()) for each in copies)


def test_other_functions_say_what_to_do():
    weight = sparse.compress(two_four(4, 4, torch.float32))
    with pytest.raises(TypeError, match="to_dense"):
        torch.matmul(torch.ones(4), weight)
    with pytest.raises(TypeError, match="takes a device"):
        weight.to(torch.float16)
