"""Tensors at odd addresses, as a checkpoint that is mapped into memory can have them."""

import mmap

import pytest
import torch

from ridgeline import compat, functional, sparse


def misaligned(tensor):
    moved = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return moved.view(tensor.shape).copy_(tensor)


def batch_norm(x, v, g):
    mean, var = v.detach()[0], g.detach().abs_()
    return [functional.batch_norm(x, mean, var, v[1].clone(), x[0], training=True), mean, var]


def weight_norm_in_place(x, v, g):
    compat.weight_norm_fwd(x.detach(), g.detach(), v, v[0], 0)
    return [x, g]


@pytest.mark.parametrize(
    "op",
    [
        batch_norm,
        weight_norm_in_place,
        lambda x, v, g: [functional.group_norm(x, 2, g, g, residual=v, activation="relu")],
        lambda x, v, g: functional.weight_norm_many([x, v], [g, g], [0, 1]),
        lambda x, v, g: [sparse.linear(x, sparse.compress(sparse.prune(v)), g, weight_scale=g)],
    ],
)
def test_results_and_gradients_are_the_same(op):
    given = [torch.randn(8, 8), torch.randn(8, 8), torch.randn(8)]

    def run(place):
        leaves = [place(tensor).requires_grad_() for tensor in given]
        results = op(*leaves)
        return results, torch.autograd.grad(results[0].sin().sum(), leaves, allow_unused=True)

    torch.testing.assert_close(run(misaligned), run(torch.clone))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_evaluation_does_not_write_to_a_read_only_file(tmp_path):
    path, x = tmp_path / "ones", torch.randn(3, 4)
    path.write_bytes(b"-" + torch.ones(4).numpy().tobytes())
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    ones = torch.frombuffer(mapped, dtype=torch.float32, offset=1)
    torch.testing.assert_close(functional.batch_norm(x, ones, ones, eps=0), x - 1)
