"""`ridgeline sparsify` on a pretrained GPT-2."""

import copy
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ridgeline.transformers  # noqa: F401
from ridgeline import sparse
from ridgeline._cli import main
from ridgeline._cli.sparsify import _windows
from sparse_oracle import masked_dense

GPT2 = "distilbert/distilgpt2"
PROMPT = "The built-in function"
GENERATE = f"""
import sys, torch, transformers, ridgeline
with torch.device("meta"):
    config = transformers.AutoConfig.from_pretrained(sys.argv[1])
    model = transformers.AutoModelForCausalLM.from_config(config)
ridgeline.sparse.load(model, sys.argv[1]).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
tokens = model.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens=8)
torch.save((tokenizer.decode(tokens[0]), tokens, model(tokens).logits), sys.argv[2])
"""


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(topics["execmodel"].split()[:1200]), encoding="utf-8")
    return path


@pytest.mark.slow
def test_gpt2_is_pruned_saved_and_generates_in_a_new_process(text, tmp_path, capsys):
    out = tmp_path / "new" / "gpt2"
    assert main(["sparsify", GPT2, str(out), "--calibration", str(text)]) == 0
    printed = capsys.readouterr()
    assert "Pruned 24 of 25" in printed.err
    before, after = map(float, re.findall(r"(?:before|after) +([\d.]+)", printed.out))
    assert 10 < before < 100
    assert before < after

    subprocess.run([sys.executable, "-c", GENERATE, out, tmp_path / "result.pt"], check=True)
    generated, tokens, logits = torch.load(tmp_path / "result.pt")
    assert generated.startswith(PROMPT)
    assert len(generated) > len(PROMPT)
    dense, model = (transformers.AutoModelForCausalLM.from_pretrained(GPT2) for _ in range(2))
    expected = masked_dense(sparse.load(model, out), dense)(tokens).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def small_model(config, folder):
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return str(folder)


def test_each_method_saves_its_own_weights(text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ridgeline._cli.sparsify.default_device", lambda: torch.device("cpu"))
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2)
    model = small_model(config, tmp_path / "dense")
    dense = transformers.AutoModelForCausalLM.from_pretrained(model)
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8"))
    seen, _ = _windows(torch.tensor(tokens["input_ids"]), 1024, 128, text)
    for method in ("magnitude", "wanda", "sparsegpt"):
        options = ["--method", method, "--calibration", str(text)]
        assert main(["sparsify", model, str(tmp_path / method), *options]) == 0
        found = sparse.load(copy.deepcopy(dense), tmp_path / method)
        expected = sparse.sparsify(copy.deepcopy(dense), method, seen.split(1))
        assert torch.equal(found(seen[:1, :64]).logits, expected(seen[:1, :64]).logits)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / method)
    assert torch.equal(found(seen[:1, :64]).logits, expected(seen[:1, :64]).logits)
    assert re.search(r"unlike\nbefore( +[\d.]+){2}\nafter( +[\d.]+){2}", capsys.readouterr().out)


def test_a_cast_saves_the_model_that_a_user_loads(text, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50257, num_hidden_layers=1, **sizes)
    model, out = small_model(config, tmp_path / "dense"), tmp_path / "out"
    options = ["--calibration", str(text), "--samples", "1", "--dtype", "bfloat16"]
    assert main(["sparsify", model, str(out), *options]) == 0
    logits = []
    for device in ("cpu", "meta"):  # which takes the rotary frequencies from the file
        with torch.device(device):
            empty = transformers.AutoModelForCausalLM.from_config(config.from_pretrained(out))
        logits.append(sparse.load(empty, out)(torch.arange(300)[None]).logits)
    assert logits[0].dtype == torch.bfloat16
    assert torch.equal(*logits)


def test_a_cast_spares_what_the_model_keeps_in_float32(text, tmp_path):
    config = transformers.RwkvConfig(vocab_size=50257, hidden_size=16, num_hidden_layers=2)
    model, out = small_model(config, tmp_path / "dense"), tmp_path / "out"
    options = ["--calibration", str(text), "--method", "magnitude", "--dtype", "float16"]
    assert main(["sparsify", model, str(out), *options]) == 0
    stored = load_file(out / "sparse.safetensors")
    assert stored["rwkv.blocks.0.attention.time_decay"].dtype == torch.float32
    assert stored["rwkv.blocks.0.attention.key.compressed"].dtype == torch.float16


def test_a_model_with_nothing_to_prune_is_refused(text, tmp_path, capsys):
    config = transformers.FalconConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    model, out = small_model(config, tmp_path / "dense"), tmp_path / "out"
    assert main(["sparsify", model, str(out), "--calibration", str(text)]) == 2
    assert "can be pruned: a FalconLinear" in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(("count", "samples"), [(80, 128), (5000, 3), (10**6, 128)])
def test_perplexity_uses_no_token_of_the_calibration(count, samples, text):
    seen, held_out = _windows(torch.arange(count), 1024, samples, text)
    assert 0 < len(seen) <= samples
    assert len(seen.unique()) == seen.numel()
    assert seen.max() < held_out.min()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": "."}, "OUT must be new or an empty folder"),
        ({"out": "text.txt/inside"}, "OUT cannot be written"),
        ({"text": "missing.txt"}, "UTF-8 text file: missing.txt"),
        ({"text": "latin.txt"}, "UTF-8 text file: latin.txt"),
        ({"text": "short.txt"}, "at least 80 are needed"),
        ({"unlike": "missing.txt"}, "--unlike must name a UTF-8 text file"),
        ({"unlike": "short.txt"}, "at least 16 are needed"),
        ({"model": "./empty"}, "cannot load ./empty"),
        ({"samples": "0"}, "--samples must be at least 1"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(
    change, message, text, monkeypatch, capsys
):
    folder = text.parent
    monkeypatch.chdir(folder)
    (folder / "latin.txt").write_bytes("café".encode("latin-1"))
    (folder / "short.txt").write_text("Too short.")
    (folder / "empty").mkdir()
    given = {
        "model": GPT2,
        "out": "out",
        "text": "text.txt",
        "unlike": "text.txt",
        "samples": "1",
    } | change
    options = [
        "--calibration",
        given["text"],
        "--unlike",
        given["unlike"],
        "--samples",
        given["samples"],
    ]
    assert main(["sparsify", given["model"], given["out"], *options]) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "out").exists()
