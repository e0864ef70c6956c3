"""Sparse products beside dense cuBLAS and cuSPARSELt, and the host time of one call."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline import sparse
from ridgeline._bench import timing
from ridgeline._bench.result import EAGER, OURS, Result, Workload
from ridgeline.nn import SparseLinear

CUSPARSELT = "cuSPARSELt"
_RESULTS = {
    torch.float32: torch.float32,
    torch.bfloat16: torch.bfloat16,
    torch.int8: torch.int32,  # the only result of PyTorch's dense int8 product
    torch.float8_e4m3fn: torch.bfloat16,
}

# The sizes of their feed-forward layers. Llama-3-8B's are measured first.
_OTHER_MODELS = {
    "Llama-2-7B": (11008, 4096),
    "Llama-2-13B": (13824, 5120),
    "Llama-3.2-1B": (8192, 2048),
    "Llama-3.2-3B": (8192, 3072),
    "Qwen2.5-7B": (18944, 3584),
}

Calls = list[Callable[[], Tensor]]


def _random(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype == torch.int8:
        return torch.randint(-127, 128, (rows, columns), dtype=dtype, device=device)
    return torch.randn(rows, columns, device=device).to(dtype)


def _padded(x: Tensor, multiple: int) -> Tensor:
    """Peers that refuse few tokens get more, and the copy is not charged to them."""
    extra = -len(x) % multiple
    return torch.cat([x, _random(extra, x.shape[1], x.dtype, x.device)]) if extra else x


def _dense_forms(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[Calls]:
    x = pairs[0][0]
    if x.dtype.itemsize > 1:
        yield [functools.partial(nn.functional.linear, x, w) for x, w in pairs]
        if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # The default goes to MKL, which is slow on processors other than Intel's.
            ops = torch.ops.mkldnn
            packed = [(x, ops._reorder_linear_weight(w, len(x))) for x, w in pairs]
            yield [
                functools.partial(ops._linear_pointwise, *xw, None, "none", [], "") for xw in packed
            ]
    elif x.dtype == torch.int8:
        yield [functools.partial(torch._int_mm, _padded(x, 32), w.T) for x, w in pairs]
        yield [functools.partial(torch._int_mm, w, _padded(x, 8).T) for x, w in pairs]
    else:
        one = torch.ones((), device=x.device)
        scaled = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        yield [functools.partial(scaled, x, w.T, one, one) for x, w in pairs]


def _cusparselt_forms(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[Calls]:
    """With the searched algorithm, and the result in each order."""
    dtype = pairs[0][0].dtype
    library: Any = torch._C._cusparselt
    operands = [(torch._cslt_compress(w), _padded(x, 16 // dtype.itemsize).T) for x, w in pairs]
    for transposed in (False, True):
        options: Any = (None, None, _RESULTS[dtype] if dtype.itemsize == 1 else None, transposed)
        found = library.mm_search(*operands[0], *options)[:3]
        yield [functools.partial(torch._cslt_sparse_mm, *ab, *options, *found) for ab in operands]


@dataclasses.dataclass(frozen=True)
class ProductWorkload:
    rows: int
    columns: int
    tokens: int
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"sparse-{timing.SHORT_NAMES[self.dtype]}-{self.rows}x{self.columns}-{self.tokens}"

    def compile_peer(self, device: torch.device) -> None:
        """Compiled code calls the same libraries."""

    def _operands(self, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        """So many that even the compressed weights, with the inputs, do not stay in a cache."""
        copies = timing.copies_to_rotate((self.rows // 2 + self.tokens, self.columns), self.dtype)
        return [
            (
                _random(self.tokens, self.columns, self.dtype, device),
                sparse.prune(_random(self.rows, self.columns, self.dtype, device)),
            )
            for _ in range(copies)
        ]

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        timing.release_memory(device)
        torch.manual_seed(0)
        pairs = self._operands(device)
        product = functools.partial(sparse.linear, out_dtype=_RESULTS[self.dtype])
        ours: Calls = [functools.partial(product, x, sparse.compress(w)) for x, w in pairs]
        x, w = pairs[0]
        timing.check_close(self.name, [(ours[0]().float(), x.float() @ w.float().T)])

        forms = {OURS: iter([ours]), EAGER: _dense_forms(pairs)}
        if device.type == "cuda" and torch.backends.cusparselt.is_available():
            forms[CUSPARSELT] = _cusparselt_forms(pairs)
        rivals = {(name, i): calls for name in forms for i, calls in enumerate(forms[name])}
        found = timing.microseconds_each(rivals, device)
        times = {
            name: {"forward": min(time for (rival, _), time in found.items() if rival == name)}
            for name in forms
        }
        setup = dataclasses.asdict(self) | {"dtype": timing.dtype_name(self.dtype)}
        return Result(self.name, "Sparse linear, µs", times, by_peer=True, setup=setup)


@dataclasses.dataclass(frozen=True)
class EagerWorkload:
    """Wall time of calls back to back, with no graph: the larger of host and device time."""

    features: int
    name: str = "sparse-eager"

    def compile_peer(self, device: torch.device) -> None:
        """Compiled code has no host time per layer."""

    @torch.no_grad()
    def measure(self, device: torch.device, with_compile: bool) -> Result:
        dense = nn.Linear(self.features, self.features, False, device, torch.bfloat16)
        dense.weight.copy_(sparse.prune(dense.weight))
        layer = SparseLinear.from_dense(dense)
        x = _random(16, self.features, torch.bfloat16, device)
        calls: dict[tuple[str, str], Callable[[], Tensor]] = {
            (OURS, "layer"): functools.partial(layer, x),
            (OURS, "function"): functools.partial(sparse.linear, x, layer.weight),
            (EAGER, "layer"): functools.partial(dense, x),
            (EAGER, "function"): functools.partial(nn.functional.linear, x, dense.weight),
        }
        repeats = 50 if device.type == "cuda" else 1

        def repeat(call: Callable[[], Tensor]) -> None:
            for _ in range(repeats):
                call()

        work = {key: functools.partial(repeat, call) for key, call in calls.items()}
        times: dict[str, dict[str, float]] = {OURS: {}, EAGER: {}}
        for (name, phase), seconds in timing.seconds_in_turns(work, 5, device).items():
            times[name][phase] = seconds / repeats * 1e6
        table = "Eager sparse linear at 16 tokens, layer / function, µs"
        return Result(self.name, table, times, setup={"features": self.features})


def workloads(device: torch.device) -> list[Workload]:
    if device.type == "cuda":
        weights = [(4096, 4096), (14336, 4096), (4096, 14336)]
        weights += [sizes for pair in _OTHER_MODELS.values() for sizes in (pair, pair[::-1])]
        tokens = [1, 16, 128, 1024, 8192]
        dtypes = [torch.bfloat16, torch.int8]
        if torch.cuda.get_device_capability(device) >= (8, 9):
            dtypes.append(torch.float8_e4m3fn)
    else:
        weights, tokens, dtypes = [(8192, 4096)], [1, 16, 512], [*timing.CPU_DTYPES, torch.int8]
    products = [
        ProductWorkload(*weight, count, dtype)
        for dtype, weight, count in itertools.product(dtypes, weights, tokens)
    ]
    return [*products, EagerWorkload(4096 if device.type == "cuda" else 1024)]
