"""`matmul` and `linear` against float64, for every algorithm."""

import concurrent.futures

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ridgeline import compat, sparse
from sparse_oracle import (
    ACTIVATIONS,
    DTYPES,
    FLOAT8,
    algorithms,
    assert_product,
    every_dtype,
    results_of,
    same,
    two_four,
    values,
)

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "offset": lambda x: torch.cat([x[..., :1], x], -1)[..., x[..., :1].shape[-1] :],
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "broadcast": lambda x: x[:1].expand_as(x),
}
sizes = st.sampled_from([0, 1, 2, 3, 7, 8, 9, 16, 17, 63, 64, 65, 129, 210, 257, 300])


@pytest.fixture
def device(isa_device):
    return isa_device


@settings(max_examples=150)
@given(st.data(), st.sampled_from(DTYPES), sizes, sizes, sizes, st.booleans(), st.booleans())
def test_matmul(device, data, dtype, m, groups, n, has_bias, transposed):
    dense = two_four(m, 4 * groups, dtype, device)
    x = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](values((n, 4 * groups), dtype, device))
    out_dtype = data.draw(st.sampled_from(results_of(dtype)))
    bias = torch.randn(m, device=device) if has_bias else None
    per_row = torch.randint(-8, 9, (m,), device=device) / 1024
    alpha = data.draw(st.sampled_from([None, 2**-9, torch.tensor([-0.25], device=device), per_row]))
    a = sparse.compress(dense)
    for alg_id in algorithms(a):
        found = sparse.matmul(a, x.T, bias, alpha, out_dtype, transposed, alg_id)
        assert found.dtype == out_dtype
        assert found.is_contiguous()
        scale = 1.0 if alpha is None else alpha
        assert_product(found if transposed else found.T, x, dense, bias, scale)


@settings(max_examples=150)
@given(
    st.data(),
    st.sampled_from(DTYPES),
    st.lists(st.integers(1, 5), max_size=3),
    sizes,
    sizes,
    st.sampled_from(list(ACTIVATIONS)),
)
def test_linear(device, data, dtype, leading, m, groups, activation):
    dense, x = two_four(m, 4 * groups, dtype, device), values((*leading, 4 * groups), dtype, device)
    if leading:
        x = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](x)
    out_dtype = data.draw(st.sampled_from([d for d in results_of(dtype) if d != torch.int32]))
    bias = torch.randn(2 * m, device=device).bfloat16()[::2]
    per_row = torch.rand(m, 1, device=device) / (4096 if dtype == torch.int8 else 1)
    per_token = torch.rand((*leading, 2), device=device)[..., :1]
    found = sparse.linear(
        x,
        sparse.compress(dense),
        bias,
        weight_scale=per_row,
        input_scale=per_token,
        activation=activation,
        out_dtype=out_dtype,
    )
    assert_product(found, x, dense, bias, per_row.double()[:, 0] * per_token, activation)


def test_scales_may_be_numbers(device):
    dense, x = two_four(5, 8, torch.float32, device), values((3, 8), torch.float32, device)
    found = sparse.linear(x, sparse.compress(dense), weight_scale=3, input_scale=0.5)
    assert_product(found, x, dense, scale=1.5)


def test_float32_takes_every_pattern_beyond_tf32(device):
    dense = torch.tensor([1 + 2**-12, 1, 0, 0], device=device).repeat(8, 4)
    a = sparse.compress(dense)
    for alg_id in algorithms(a):
        found = sparse.matmul(a, torch.ones(16, 2, device=device), alg_id=alg_id)
        assert (found == 8 + 2**-10).all()


def test_int32_sums_are_exact_beyond_float32(device):
    dense = torch.tensor([127, 0, 0, -128], dtype=torch.int8, device=device).repeat(3, 2049)
    b = torch.tensor([127, 9, 9, -128], dtype=torch.int8, device=device).repeat(5, 2049)
    bias = torch.tensor([2**24 + 1, 0, 2**31 - 1], dtype=torch.int32, device=device)
    total = 2049 * (127**2 + 128**2)
    for operand in (b.T, b.T.contiguous()):
        found = sparse.matmul(sparse.compress(dense), operand, bias, out_dtype=torch.int32)
        assert found[:, 4].tolist() == [total + 2**24 + 1, total, 2**31 - 1]


def passed_through(numbers, dtype):
    """Stores `numbers` as the results of a product in `dtype`."""
    one = torch.tensor([[1, 0, 0, 0]], device=numbers.device).to(dtype)
    x = one.expand(len(numbers), 4)
    return sparse.linear(x, sparse.compress(one), input_scale=numbers)[:, 0]


def test_int8_results_round_half_to_even_and_saturate(device):
    numbers = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 1e9, -128.5, -1e9], device=device)
    assert passed_through(numbers, torch.int8).tolist() == [0, 2, 2, 0, -2, 127, 127, -128, -128]


def test_every_float8_is_read_and_every_tie_is_rounded_to_even(device):
    every = torch.arange(256, dtype=torch.uint8, device=device).view(FLOAT8)
    x = torch.nn.functional.pad(every.view(torch.uint8)[:, None], (0, 3)).view(FLOAT8)
    weight = sparse.compress(torch.eye(1, 4, device=device).to(FLOAT8))
    read = sparse.linear(x, weight, out_dtype=torch.float32)[:, 0]
    torch.testing.assert_close(read, every.float(), rtol=0, atol=0, equal_nan=True)

    finite = every[:127].float()
    ties = (finite[1:] + finite[:-1]) / 2
    large = ties.new_tensor([464, 465, 1e30])
    numbers = torch.cat(
        [finite, ties, ties.nextafter(finite[1:]), ties.nextafter(finite[:-1]), large]
    )
    numbers = torch.cat([numbers, -numbers])
    assert same(passed_through(numbers, FLOAT8), numbers.clamp(-448, 448).to(FLOAT8))


def test_float8_sums_of_one_sign_stay_accurate(device):
    dense = two_four(64, 16384, FLOAT8, device).float().abs().to(FLOAT8)
    x = torch.rand(24, 16384, device=device).to(FLOAT8)
    a = sparse.compress(dense)
    for alg_id in algorithms(a):
        found = sparse.matmul(a, x.T, None, None, torch.float32, True, alg_id)
        assert_product(found, x, dense)


def test_nan_spreads_to_its_own_token_only(device):
    dense = torch.tensor([1.0, 1, 0, 0], device=device).repeat(4, 2).half()
    x = torch.ones(3, 8, dtype=torch.float16, device=device)
    x[1, 0] = x[2, 2] = torch.nan  # the second is opposite a dropped weight
    found = sparse.linear(x, sparse.compress(dense), activation="relu")
    assert found[1].isnan().all()
    assert (found[::2] == 4).all()


@every_dtype
def test_search_and_the_cusparselt_calls(dtype, device):
    dense, x = two_four(70, 136, dtype, device), values((9, 136), dtype, device)
    a, compressed = sparse.compress(dense), compat._cslt_compress(dense)
    assert compressed.dtype == dtype
    arguments = (x.T, torch.randn(70, device=device), 0.5, torch.float32, True)
    best = [sparse.search(a, *arguments), compat._cslt_sparse_mm_search(compressed, *arguments)]
    assert set(best) <= set(algorithms(a)[1:])
    for alg_id in (0, *best):
        found = compat._cslt_sparse_mm(compressed.cpu().to(device), *arguments, alg_id)
        assert_product(found, x, dense, *arguments[1:3])
    assert torch.equal(compat._cslt_sparse_mm(compressed, *arguments, alg_id, 1, -1), found)


@every_dtype
@pytest.mark.parametrize("rows", [1, 63, 64, 200])
def test_a_cusparselt_matrix_refuses_every_other_k(dtype, rows):
    widths = [compat._cslt_compress(two_four(rows, k, dtype)).shape[1] for k in range(0, 400, 4)]
    assert len(set(widths)) == len(widths)
    with pytest.raises(ValueError, match="as many columns as dense_B has rows"):
        compat._cslt_sparse_mm(
            compat._cslt_compress(two_four(rows, 8, dtype)), values((12, 2), dtype)
        )


def test_threads_give_the_same_bits(device):
    weight = sparse.compress(two_four(300, 512, torch.bfloat16, device))
    x = values((40, 512), torch.bfloat16, device)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: sparse.linear(x, weight), range(16)))
    assert all(same(result, sparse.linear(x, weight)) for result in results)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize(
    "sizes", [(16900, 8196, 13), (4100, 14336, 130), (4096, 8192, 2100), (4100, 520, 1500)], ids=str
)
def test_the_whole_chip_with_long_rows(dtype, sizes):
    """Some faults show only while many warpgroups compete for the tensor cores.

    The last two sizes end in a short wave, whose tiles are halved.
    """
    m, k, n = sizes
    dense, x = two_four(m, k, dtype, "cuda"), values((n, k), dtype, "cuda")
    a, out_dtype = sparse.compress(dense), torch.int32 if dtype == torch.int8 else torch.float32
    for alg_id in algorithms(a):
        first, again = (sparse.matmul(a, x.T, None, None, out_dtype, True, alg_id) for _ in "12")
        assert_product(first, x, dense)
        assert torch.equal(first, again)


@pytest.mark.gpu
def test_results_past_element_2_to_the_31():
    dense, x = two_four(2**15, 64, torch.int8, "cuda"), values((2**16 + 9, 64), torch.int8, "cuda")
    found = sparse.linear(x, sparse.compress(dense), weight_scale=2**-10)
    assert_product(found[-20:], x[-20:], dense, scale=2**-10)


@pytest.mark.gpu
def test_each_product_of_a_chain_sees_the_one_before():
    """A kernel sets itself up while the one ahead of it still runs."""
    order = torch.randperm(2048, device="cuda")
    weight = sparse.compress(torch.eye(2048, dtype=torch.bfloat16, device="cuda")[order])
    found = expected = values((16, 2048), torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    sparse.linear(found, weight)
    start = found
    with torch.cuda.graph(graph):
        for _ in range(50):
            found = sparse.linear(found, weight)
    graph.replay()
    for _ in range(50):
        expected = expected[:, order]
    assert torch.equal(found, expected)
    assert not torch.equal(found, start)
