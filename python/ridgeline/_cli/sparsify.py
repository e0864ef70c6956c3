"""`ridgeline sparsify`."""

import importlib.util
import math
import os
from pathlib import Path
from typing import Any

from ridgeline import sparse

import torch  # isort: skip  (after the binding, which explains a missing PyTorch)

from ridgeline._bench.timing import default_device
from ridgeline._cli import UsageError
from ridgeline._progress import with_progress
from ridgeline._sparse import selection
from ridgeline._sparse.ops import FLOATS

_LONGEST_WINDOW, _SHORTEST_WINDOW = 2048, 16
_HELD_OUT_SHARE = 5
_MOST_HELD_OUT = 64


def run(
    model: str, out: Path, method: str, calibration: Path, dtype: str | None, samples: int
) -> None:
    if samples < 1:
        raise UsageError(f"--samples must be at least 1, got {samples}")
    _check_out(out)
    text = _read_text(calibration)
    wanted: torch.dtype | None = getattr(torch, dtype) if dtype else None
    # transformers does a floating cast, since it knows what must stay in float32.
    cast, quantized = (wanted, None) if wanted in FLOATS else (None, wanted)
    tokenizer, network = _load(model, cast)
    _check_layers(network, model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    context = getattr(network.config, "max_position_embeddings", None) or _LONGEST_WINDOW
    seen, held_out = _windows(tokens.to(network.device), context, samples, calibration)

    before = _perplexity(network, held_out)
    batches = [{"input_ids": window[None], "use_cache": False} for window in seen]
    try:
        sparse.sparsify(network, method, batches, dtype=quantized)
    except ValueError as error:
        raise UsageError(str(error)) from None
    _save(network, tokenizer, out)
    after = _perplexity(network, held_out)
    print(f"Perplexity on {held_out.numel()} held-out tokens, in windows of {held_out.shape[1]}:")
    print(f"before  {before:10.2f}")
    print(f"after   {after:10.2f}  ({method})")
    print(f"Saved {out}. Load it with ridgeline.sparse.load.")


def _is_file_name(out: Path) -> bool:
    return out.suffix == ".safetensors"


def _check_out(out: Path) -> None:
    """Before the run, which takes minutes. OUT could be the only copy of a dense model."""
    if out.exists() and (not out.is_dir() or _is_file_name(out) or any(out.iterdir())):
        raise UsageError(f"OUT must be new or an empty folder, got {out}")
    nearest = next(
        folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists()
    )
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"OUT cannot be written: {nearest} is no folder that you can write in")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"--calibration must name a UTF-8 text file: {path}: {error}") from None


def _load(name: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers: pip install 'ridgeline[sparsify]'")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        network, loading = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype or "auto", output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {name} as a causal language model: {error}") from None
    if loading["missing_keys"]:  # transformers would go on with random values
        raise UsageError(f"{name} has no dense {min(loading['missing_keys'])}")
    return tokenizer, network.to(default_device()).eval()


def _check_layers(network: Any, name: str) -> None:
    layers, skipped = selection.select(network, set())
    if not layers:
        reasons = "; ".join(dict.fromkeys(skipped.values())) or "none is linear"
        raise UsageError(f"no layer of {name} can be pruned: {reasons}")


def _windows(
    tokens: torch.Tensor, context: int, samples: int, path: Path
) -> tuple[torch.Tensor, torch.Tensor]:
    """For calibration, spread over the text's first four fifths; for perplexity, from its end."""
    length = min(context, _LONGEST_WINDOW, len(tokens) // _HELD_OUT_SHARE)
    if length < min(context, _SHORTEST_WINDOW):
        needed = _SHORTEST_WINDOW * _HELD_OUT_SHARE
        raise UsageError(f"{path} has {len(tokens)} tokens, and at least {needed} are needed")
    windows = tokens.unfold(0, length, length)
    held = min(len(windows) // _HELD_OUT_SHARE, _MOST_HELD_OUT)
    rest = len(windows) - held
    count = min(samples, rest)
    return windows[[i * rest // count for i in range(count)]], windows[rest:]


@torch.no_grad()
def _perplexity(network: Any, windows: torch.Tensor) -> float:
    total = 0.0
    for window in with_progress(list(windows), lambda window: "perplexity"):
        logits = network(input_ids=window[None], use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1].float(), window[1:]).item()
    return math.exp(total / len(windows))


def _save(network: Any, tokenizer: Any, out: Path) -> None:
    (out.parent if _is_file_name(out) else out).mkdir(parents=True, exist_ok=True)
    if not _is_file_name(out):
        network.config.dtype = network.dtype
        for part in (network.config, network.generation_config, tokenizer):
            part.save_pretrained(out)
    sparse.save(network, out)
