"""`save_pretrained` and `from_pretrained`."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.quantizers import auto

import ridgeline.transformers  # noqa: F401
from profiles import python, write
from ridgeline import sparse
from sparse_oracle import FLOAT8, same, sparse_names, tiny

TOKENS = torch.arange(9)[None]


def logits(model):
    tokens = TOKENS.to(model.device)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **more).logits


@pytest.fixture
def saved(tmp_path):
    model = sparse.sparsify(tiny("gpt2"))
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("shard", ["9KB", "1GB"])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("gpt2", torch.bfloat16), ("llama", torch.int8), ("t5", FLOAT8), ("bert", torch.float16)],
    ids=str,
)
def test_round_trip(kind, dtype, shard, device, tmp_path):
    dense = tiny(kind).to(device)
    model = sparse.sparsify(copy.deepcopy(dense), dtype=dtype)
    model.save_pretrained(tmp_path / "first", max_shard_size=shard)
    loaded, report = type(model).from_pretrained(
        tmp_path / "first", device_map=device, output_loading_info=True
    )
    assert not any(report.values())
    assert same(logits(loaded), logits(model))
    assert repr(loaded) == repr(model)
    assert loaded.num_parameters() == model.num_parameters() == dense.num_parameters()

    loaded.save_pretrained(tmp_path / "second")
    assert same(logits(type(model).from_pretrained(tmp_path / "second").to(device)), logits(model))
    assert same(logits(sparse.load(dense.to(model.dtype), tmp_path / "first")), logits(model))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_without_the_import_it_fails(kind, tmp_path, monkeypatch):
    sparse.sparsify(tiny(kind)).save_pretrained(tmp_path)
    for table in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        monkeypatch.delitem(table, "ridgeline")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_of_which_only_a_part_was_pruned(tmp_path):
    model = tiny("llama")
    sparse.sparsify(model.model.layers[1])
    model.save_pretrained(tmp_path)
    assert same(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_a_given_state_is_saved_and_the_file_is_a_state_dict(tmp_path):
    model, other = (sparse.sparsify(tiny("llama")) for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert same(logits(model), logits(other))


def test_a_folder_with_two_checkpoints_is_refused(saved, tmp_path):
    sparse.save(saved, tmp_path)
    with pytest.raises(ValueError, match="Remove the older"):
        sparse.load(saved, tmp_path)


def test_a_released_folder_opens():
    folder = Path(__file__).parents[1] / "samples/pretrained-1"
    expected = safetensors.torch.load_file(folder / "logits.safetensors")["logits"]
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), expected)


def test_another_head_and_dtype(saved, tmp_path):
    base = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = saved.transformer.to(torch.bfloat16)
    assert same(base(TOKENS).last_hidden_state, expected(TOKENS).last_hidden_state)
    base.save_pretrained(tmp_path / "base")
    assert sparse_names(AutoModelForCausalLM.from_pretrained(tmp_path / "base")) == sparse_names(
        saved
    )


def test_a_model_spread_over_devices(saved, device, tmp_path):
    blocks = {"transformer.h.0": device, "transformer.h.1": "cpu", "transformer.h.2": "disk"}
    rest = ["lm_head", *(f"transformer.{name}" for name in ("wte", "wpe", "drop", "ln_f"))]
    places = blocks | dict.fromkeys(rest, device)
    for device_map in (places, "auto"):
        loaded = AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map=device_map, offload_folder=tmp_path / "offloaded"
        )
        assert same(logits(loaded), logits(saved.to(loaded.device)))


def test_copies_save_too(saved, tmp_path):
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    for index, twin in enumerate((copy.deepcopy(saved), pickle.loads(pickle.dumps(loaded)))):
        twin.save_pretrained(tmp_path / str(index))
        assert same(logits(type(twin).from_pretrained(tmp_path / str(index))), logits(saved))


def test_a_densified_model_is_an_ordinary_one(saved, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tmp_path).dequantize()
    assert sparse.densify(saved) is saved
    for index, each in enumerate((model, saved)):
        each.half().save_pretrained(tmp_path / str(index))
        assert "quantization_config" not in (tmp_path / str(index) / "config.json").read_text()
        assert same(
            logits(AutoModelForCausalLM.from_pretrained(tmp_path / str(index))), logits(each)
        )


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("h.1.mlp.c_fc.bitmask", torch.zeros_like, "c_fc.bitmask"),
        ("h.1.mlp.c_fc.compressed", lambda t: None, "c_fc.compressed is missing"),
        ("h.1.mlp.c_fc.compressed", lambda t: t[1:], "must have the shape"),
        ("h.1.mlp.c_fc.bias", lambda t: t[1:], "in the checkpoint, but the model's is"),
    ],
)
def test_a_damaged_file_is_refused(saved, tmp_path, key, damage, message):
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    if (damaged := damage(tensors.pop(f"transformer.{key}"))) is not None:
        tensors[f"transformer.{key}"] = damaged
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


SHIP = """\
    import json, transformers, ridgeline.transformers
    from ridgeline import sparse

    model = transformers.AutoModelForCausalLM.from_pretrained("sparse")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sparse")
    batch = tokenizer("Ridgeline keeps two weights of each four, and skips the others.")
    batch["labels"] = batch["input_ids"]

    pruned = model.transformer.h[0].mlp.c_fc.weight.to_dense() == 0
    sparse.densify(model, keep_pattern=True)
    options = transformers.TrainingArguments(
        "run", max_steps=8, learning_rate=3e-4, save_strategy="no", use_cpu=True
    )
    transformers.Trainer(model, options, train_dataset=[batch]).train()
    sparse.sparsify(model).save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
    generate = transformers.pipeline("text-generation", "tuned", device="cpu")
    assert generate.model.transformer.h[0].mlp.c_fc.weight.to_dense()[pruned].count_nonzero() == 0
    print(json.dumps(generate("Ridgeline keeps", max_new_tokens=5, do_sample=False)))
    """


def test_a_pretrained_model_is_shipped_tuned_and_shipped_again(tmp_path):
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, n_layer=2)
    sparse.sparsify(model).save_pretrained(tmp_path / "sparse")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "sparse")
    printed = python(write(tmp_path / "ship.py", SHIP), cwd=tmp_path).stdout.splitlines()[-1]
    assert json.loads(printed)[0]["generated_text"] == "Ridgeline keeps two weights of each four"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_loading_takes_little_more_memory_than_the_model(dtype, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=8, **sizes)
    with torch.device("cuda"):
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    sparse.sparsify(dense, dtype=dtype).save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
    assert torch.cuda.max_memory_allocated() - before <= 1.2 * model.get_memory_footprint()
