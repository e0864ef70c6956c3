"""Decoding one token with a model of Llama-3-8B's shapes and random weights."""

import contextlib
import dataclasses
import functools
import io

import torch
from torch import Tensor, nn
from torch.nn import functional

from ridgeline import sparse
from ridgeline._bench import timing
from ridgeline._bench.result import EAGER, OURS, Result

_HEAD, _HEADS_A_KEY, _CONTEXT = 128, 4, 512


class _Block(nn.Module):
    """Projections that share an input are one matrix, as in serving engines."""

    keys: Tensor
    values: Tensor
    turns: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        shared, inner = width // _HEADS_A_KEY, width * 7 // 2
        self.parts = [width // _HEAD, shared // _HEAD, shared // _HEAD]
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.mix = linear(width, width + 2 * shared), linear(width, width)
        self.gate_up, self.down = linear(width, 2 * inner), linear(inner, width)
        for cache in ("keys", "values"):
            self.register_buffer(cache, torch.randn(1, shared // _HEAD, _CONTEXT, _HEAD))
        angles = (_CONTEXT - 1) * 500_000 ** -torch.linspace(0, 1, _HEAD // 2 + 1)[:-1]
        turns = [angles.cos().repeat(2), torch.cat([-angles.sin(), angles.sin()])]
        self.register_buffer("turns", torch.stack(turns))

    def _rotated(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.turns[0], heads.roll(_HEAD // 2, -1), self.turns[1])

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).view(1, -1, 1, _HEAD).split(self.parts, 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = self._rotated(k), v
        seen = functional.scaled_dot_product_attention(
            self._rotated(q), self.keys, self.values, enable_gqa=True
        )
        x = x + self.mix(seen.reshape(x.shape))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class _Decoder(nn.Module):
    def __init__(self, width: int, blocks: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width).bfloat16()
        self.blocks = nn.Sequential(*(_Block(width).bfloat16() for _ in range(blocks)))
        self.norm = nn.RMSNorm(width).bfloat16()
        self.lm_head = nn.Linear(width, vocabulary, bias=False).bfloat16()

    def forward(self, token: Tensor) -> Tensor:
        return self.lm_head(self.norm(self.blocks(self.embedding(token)))).argmax(-1)


def _megabytes(model: nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


@dataclasses.dataclass(frozen=True)
class DecodingWorkload:
    name: str
    dtype: torch.dtype | None

    def compile_peer(self, device: torch.device) -> None:
        """Both sides replay a CUDA graph of the eager model."""

    @torch.no_grad()
    def measure(self, device: torch.device, with_compile: bool) -> Result:
        timing.release_memory(device)
        torch.manual_seed(0)
        sizes = (4096, 32, 128_256) if device.type == "cuda" else (512, 2, 4000)
        with device:
            model = _Decoder(*sizes)
        decode = functools.partial(model, torch.zeros(1, dtype=torch.int64, device=device))

        def time_and_size() -> tuple[float, float]:
            return timing.microseconds_each({0: [decode]}, device)[0] / 1e3, _megabytes(model)

        dense = time_and_size()
        with contextlib.redirect_stderr(io.StringIO()):  # the suite has its own progress bar
            sparse.sparsify(model, dtype=self.dtype)
        found = {OURS: time_and_size(), EAGER: dense}
        return Result(
            self.name,
            "Decoding beside dense bfloat16, ms a token",
            {name: {"token": milliseconds} for name, (milliseconds, _) in found.items()},
            extras={
                "tokens a second": {name: 1e3 / ms for name, (ms, _) in found.items()},
                "weights and cache, MB": {name: size for name, (_, size) in found.items()},
            },
            setup=dict(zip(("width", "blocks", "vocabulary"), sizes, strict=True)),
        )


WORKLOADS = [
    DecodingWorkload("sparse-decode-bf16", None),
    DecodingWorkload("sparse-decode-int8", torch.int8),
]
