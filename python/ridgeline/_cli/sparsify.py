"""`ridgeline sparsify`."""

import importlib.util
import math
import os
from pathlib import Path
from pydoc_data import topics
from typing import Any

from ridgeline import sparse

import torch  # isort: skip  (after the binding, which explains a missing PyTorch)

from ridgeline._bench.timing import default_device
from ridgeline._cli import UsageError
from ridgeline._progress import with_progress
from ridgeline._sparse import files, selection
from ridgeline._sparse.ops import FLOATS

_LONGEST_WINDOW, _SHORTEST_WINDOW = 2048, 16
_HELD_OUT_SHARE = 5
_MOST_HELD_OUT = 64


def run(
    model: str,
    out: Path,
    method: str,
    calibration: Path,
    unlike: Path | None,
    dtype: str | None,
    samples: int,
) -> None:
    if samples < 1:
        raise UsageError(f"--samples must be at least 1, got {samples}")
    _check_out(out)
    text = _read_text("--calibration", calibration)
    other_text = _python_reference() if unlike is None else _read_text("--unlike", unlike)
    wanted: torch.dtype | None = getattr(torch, dtype) if dtype else None
    # transformers does a floating cast, since it knows what must stay in float32.
    cast, quantized = (wanted, None) if wanted in FLOATS else (None, wanted)
    tokenizer, network = _load(model, cast)
    _check_layers(network, model)
    tokens, other_tokens = (
        torch.tensor(tokenizer(each, verbose=False)["input_ids"], device=network.device)
        for each in (text, other_text)
    )
    context = getattr(network.config, "max_position_embeddings", None) or _LONGEST_WINDOW
    seen, held_out = _windows(tokens, context, samples, calibration)
    tests = held_out, _windows_like(held_out, other_tokens, unlike)

    before = [_perplexity(network, windows) for windows in tests]
    batches = [{"input_ids": window[None], "use_cache": False} for window in seen]
    try:
        sparse.sparsify(network, method, batches, dtype=quantized)
    except ValueError as error:
        raise UsageError(str(error)) from None
    _save(network, tokenizer, out)
    after = [_perplexity(network, windows) for windows in tests]
    print(f"Perplexity on {held_out.numel()} held-out tokens, in windows of {held_out.shape[1]},")
    print(f"and on {tests[1].numel()} tokens of {unlike or 'the Python language reference'}:")
    print(f"        {'held out':>10}  {'unlike':>10}")
    print(f"before  {before[0]:10.2f}  {before[1]:10.2f}")
    print(f"after   {after[0]:10.2f}  {after[1]:10.2f}  ({method})")
    way = (
        ""
        if _is_file_name(out)
        else ", or with from_pretrained after `import ridgeline.transformers`"
    )
    print(f"Saved {out}. Load it with ridgeline.sparse.load{way}.")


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


def _python_reference() -> str:
    """A text that is on every machine, and unlike most."""
    return " ".join(" ".join(topics.topics.values()).split())


def _read_text(option: str, path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{option} must name a UTF-8 text file: {path}: {error}") from None


def _load(name: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers: pip install 'ridgeline[sparsify]'")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        network, loading = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype or "auto", output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, RuntimeError, ValueError) as error:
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


def _windows_like(others: torch.Tensor, tokens: torch.Tensor, path: Path | None) -> torch.Tensor:
    """As many and as long as `others`, if there are tokens enough."""
    if len(tokens) < min(others.shape[1], _SHORTEST_WINDOW):
        raise UsageError(
            f"{path} has {len(tokens)} tokens, and at least {_SHORTEST_WINDOW} are needed"
        )
    length = min(others.shape[1], len(tokens))
    return tokens.unfold(0, length, length)[: len(others)]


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
        network.config.quantization_config = {
            "quant_method": files.QUANT_METHOD,
            "weights": files.OUR_NAME,
        }
        for part in (network.config, network.generation_config, tokenizer):
            part.save_pretrained(out)
    sparse.save(network, out)
