"""From a dense model to a sparse one."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from ridgeline import sparse
from sparse_oracle import FLOAT8, masked_dense, same, sparse_names, tiny

METHODS = ["magnitude", "wanda", "sparsegpt"]


def correlated(tokens, features, device="cpu"):
    mixing = torch.randn(features, features) * torch.logspace(-1, 0, features)[:, None]
    return (torch.randn(tokens, features) @ mixing * torch.rand(features)).to(device)


def test_wanda_weighs_by_the_norm_of_each_input_feature(device):
    dense, x = nn.Linear(32, 6, device=device), correlated(40, 32, device)
    scores = (dense.weight.abs() * x.norm(dim=0)).reshape(6, -1, 4)
    expected = dense.weight.reshape(6, -1, 4).scatter(-1, scores.argsort()[..., :2], 0)
    layer = sparse.sparsify(dense, "wanda", x.split(7))
    assert same(layer.weight.to_dense(), expected.reshape(6, 32))


def optimal_brain_surgeon(weight, x):
    """SparseGPT by its definition: a new inverse for each column, over the columns left."""
    weight, hessian = weight.double().clone(), x.double().T @ x.double()
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    firsts = [hessian[c:, c:].inverse()[0] for c in range(len(hessian))]
    for c, first in enumerate(firsts):
        if c % 4 == 0:
            costs = weight[:, c : c + 4] ** 2 / torch.stack([f[0] for f in firsts[c : c + 4]])
            dropped = costs.argsort().argsort() < 2
        weight[:, c:] -= (weight[:, c] * dropped[:, c % 4] / first[0])[:, None] * first
    return weight


def test_sparsegpt_matches_its_definition_across_blocks(device):
    dense, x = nn.Linear(140, 5, device=device), correlated(400, 140, device)
    expected = optimal_brain_surgeon(dense.weight.detach(), x)
    found = sparse.sparsify(dense, "sparsegpt", x.split(64)).weight.to_dense()
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4)


def test_each_method_beats_the_one_before():
    dense, x = nn.Linear(64, 64), correlated(500, 64)
    errors = [(sparse.sparsify(dense, method, x)(x) - dense(x)).norm() for method in METHODS]
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("method", METHODS[1:])
def test_inputs_of_zero_leave_the_choice_to_magnitude(method):
    dense = nn.Linear(16, 4)
    layer = sparse.sparsify(dense, method, torch.zeros(3, 16))
    assert same(layer.weight.to_dense(), sparse.prune(dense.weight))


class Blocks(nn.Module):
    """`wiring` says how the blocks' outputs travel."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(6))
        self.last = nn.Linear(8, 8)

    def forward(self, x):
        for block in list(self.blocks)[:: -1 if self.wiring == "backwards" else 1]:
            x = x + block(x) if self.wiring == "residual" else block(x)
            if self.wiring == "in place":
                x *= 3
        return self.last(self.blocks[3](x) if self.wiring == "twice" else x)


@pytest.mark.parametrize("wiring", ["chain", "backwards", "residual", "in place", "twice"])
def test_each_layer_is_calibrated_behind_the_pruned_ones(wiring):
    model, batches = Blocks(wiring), list(torch.randn(3, 20, 8))
    expected = copy.deepcopy(model)
    layers = [block[0] for block in expected.blocks][:: -1 if wiring == "backwards" else 1]
    for layer in [*layers, expected.last]:
        inputs = []
        with layer.register_forward_pre_hook(lambda _, args, to=inputs: to.append(args[0].clone())):
            for batch in batches:
                expected(batch)
        layer.weight.data = optimal_brain_surgeon(layer.weight.data, torch.cat(inputs)).float()
    found = masked_dense(sparse.sparsify(model, "sparsegpt", batches), Blocks(wiring))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_a_chain_of_blocks_takes_time_in_proportion_to_its_length():
    model, calls = Blocks("chain"), []
    model.blocks[0][1].register_forward_hook(lambda *_: calls.append(1))
    sparse.sparsify(model, "wanda", list(torch.randn(50, 2, 8)))
    assert len(calls) <= 3 * 50 + 7  # survey, own stage, next stage; then one check a stage


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.tied = nn.Embedding(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.embedding.weight
        self.plain, self.conv = nn.Linear(8, 8), Conv1D(6, 8)
        self.again, self.odd = self.plain, nn.Linear(6, 8)
        self.attention, self.kept = nn.MultiheadAttention(8, 2), nn.Sequential(nn.Linear(8, 8))
        self.hooked, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)
        self.hooked.register_forward_hook(lambda module, args, y: 2 * y)
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, tokens):
        x = self.odd(self.conv(self.again(self.plain(input=self.tied(self.embedding(tokens))))))
        return self.head(self.norm(self.hooked(self.kept(self.attention(x, x, x)[0]))))


def test_what_is_skipped_is_reported(capsys):
    model = Mixed()
    bias = model.plain.bias
    assert sparse.sparsify(model, "wanda", {"tokens": torch.arange(8)}, exclude=["kept"]) is model
    assert sparse_names(model) == ["plain", "conv"]
    assert model.again is model.plain
    assert model.plain.bias is bias
    assert all(module.training for module in model.modules())
    assert model.norm.num_batches_tracked == 0
    report = capsys.readouterr().err
    assert "Pruned 2 of 9" in report
    for reason, name in {
        "tied": "tied",
        "multiple of 4": "odd",
        "Linear or Conv1D": "attention.out_proj",
        "excluded": "kept.0",
        "hooks": "hooked",
        "never calls it": "unused",
        "output head": "head",
    }.items():
        assert f"{reason}): {name}\n" in report


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"method": "random"}, ValueError, "method must be one of"),
        ({"method": "wanda"}, ValueError, "needs calibration"),
        ({"method": "wanda", "calibration": []}, ValueError, "calibration is empty"),
        ({"method": "wanda", "calibration": "text"}, TypeError, "the model's inputs"),
        (
            {"method": "wanda", "calibration": [torch.ones(8), torch.ones(7)]},
            RuntimeError,
            "shapes",
        ),
        ({"method": "wanda", "calibration": [torch.ones(8), torch.ones(8) / 0]}, ValueError, "NaN"),
        ({"dtype": torch.float64}, ValueError, "dtype must be"),
        ({"exclude": ["nothing"]}, ValueError, "exclude must name modules"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = Blocks("chain")
    with pytest.raises(error, match=message):
        sparse.sparsify(model, **arguments)
    assert not sparse_names(model)
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


def test_a_nan_in_the_last_layer_changes_nothing():
    model = Blocks("chain")
    model.last.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="'last' has Inf or NaN"):
        sparse.sparsify(model)
    assert not sparse_names(model)


def test_sixteen_bit_weights_take_nine_sixteenths(device):
    model = nn.Sequential(*(nn.Linear(256, 256, False, device) for _ in range(3)))
    sparse.sparsify(model, dtype=torch.bfloat16)
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert held == 3 * 256 * 256 * 2 * 9 / 16


@pytest.mark.parametrize(("kind", "count"), [("gpt2", 12), ("llama", 21), ("bert", 19), ("t5", 48)])
def test_transformers_match_their_masked_dense_model(kind, count, device):
    dense, tokens = tiny(kind).to(device), torch.randint(50, (4, 2, 9), device=device)
    keys = ["input_ids"] + ["decoder_input_ids"] * (kind == "t5")
    batches = [dict.fromkeys(keys, batch) for batch in tokens]
    model = sparse.sparsify(copy.deepcopy(dense), "sparsegpt", batches)
    assert len(sparse_names(model)) == count
    assert type(model.get_output_embeddings()) is nn.Linear
    expected = masked_dense(model, dense)(**batches[0]).logits
    torch.testing.assert_close(model(**batches[0]).logits, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("dtype", [torch.int8, FLOAT8], ids=str)
def test_an_eight_bit_dtype_quantises_only_the_pruned_layers(dtype, device):
    dense, tokens = tiny("llama").to(device), torch.randint(50, (2, 9), device=device)
    model = sparse.sparsify(copy.deepcopy(dense), "wanda", tokens, dtype=dtype)
    assert {model.get_submodule(name).weight.dtype for name in sparse_names(model)} == {dtype}
    found, expected = model(tokens).logits, masked_dense(model, dense)(tokens).logits
    assert found.dtype == torch.float32
    assert 0 < (found - expected).abs().max() < 0.03 * expected.abs().max()


@pytest.mark.parametrize("method", [*METHODS[:2], "reconstruct"])
def test_pytorchs_encoder_leaves_its_fused_path(method):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 3).eval()
    x = torch.randn(2, 5, 16)
    inputs = {"src": x, "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    model = sparse.sparsify(copy.deepcopy(dense), method, inputs)
    assert len(sparse_names(model)) == 6
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs)[0], masked_dense(model, dense)(**inputs)[0])


@pytest.mark.parametrize("name", ["fc", "output"])
def test_the_head_of_a_wrapped_model_stays_dense(name):
    inner = nn.ModuleDict({"body": nn.Linear(8, 8), name: nn.Linear(8, 4)})
    assert sparse_names(sparse.sparsify(nn.ModuleDict({"net": inner}))) == ["net.body"]


def test_a_cast_leaves_rotary_frequencies_in_float32():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    frequencies = model.model.rotary_emb.inv_freq.clone()
    sparse.sparsify(model, dtype=torch.float16)
    assert same(model.model.rotary_emb.inv_freq, frequencies)
    assert model(torch.arange(8)[None]).logits.dtype == torch.float16


def test_calibration_spares_a_layer_whose_weight_the_model_reads():
    config = transformers.MambaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
    dense, tokens = transformers.MambaForCausalLM(config).eval(), torch.arange(8)[None]
    model = sparse.sparsify(copy.deepcopy(dense), "magnitude", [tokens])
    assert sparse_names(model)
    torch.testing.assert_close(model(tokens).logits, masked_dense(model, dense)(tokens).logits)


@pytest.mark.parametrize("training", [False, True])
def test_without_calibration_the_source_shows_such_a_layer(training, capsys):
    config = transformers.MambaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
    dense, tokens = transformers.MambaForCausalLM(config).train(training), torch.arange(8)[None]
    model = sparse.sparsify(copy.deepcopy(dense))
    assert "its weight itself): backbone.layers.0.mixer.dt_proj\n" in capsys.readouterr().err
    assert len(sparse_names(model)) == 3
    found, expected = (m(tokens, use_cache=False) for m in (model, masked_dense(model, dense)))
    torch.testing.assert_close(found.logits, expected.logits)


@pytest.mark.parametrize("method", [*METHODS, "reconstruct"])
def test_a_weight_that_is_two_four_is_packed_as_it_is(method, device):
    dense = nn.Linear(16, 8, device=device, dtype=torch.float16)
    dense.weight.data = sparse.prune(dense.weight * (torch.rand(8, 16, device=device) < 0.7))
    layer = sparse.sparsify(dense, method, correlated(40, 16, device).half().split(8))
    assert same(layer.weight.to_dense(), dense.weight.detach())


@pytest.mark.parametrize("wiring", ["chain", "backwards", "residual", "in place", "twice"])
def test_reconstruct_comes_closer_than_sparsegpt(wiring):
    dense, (*batches, unseen) = Blocks(wiring), correlated(21 * 64, 8).split(64)
    models = [
        sparse.sparsify(copy.deepcopy(dense), m, batches) for m in ("sparsegpt", "reconstruct")
    ]
    worse, better = ((model(unseen) - dense(unseen)).norm() for model in models)
    assert better < worse
    assert all(p.grad is None and p.requires_grad for p in models[1].parameters())


@pytest.mark.parametrize(
    ("kind", "dtype"), [("gpt2", torch.float32), ("llama", torch.float16), ("t5", torch.float32)]
)
def test_reconstruct_on_transformers(kind, dtype, device):
    dense, tokens = tiny(kind).to(device, dtype), torch.randint(50, (8, 8, 16), device=device)
    keys = ["input_ids"] + ["decoder_input_ids"] * (kind == "t5")
    *batches, unseen = (dict.fromkeys(keys, batch) for batch in tokens)
    errors = []
    for method in ("sparsegpt", "reconstruct"):
        model = copy.deepcopy(dense)
        with torch.inference_mode():
            sparse.sparsify(model, method, batches)
        errors.append((model(**unseen).logits - dense(**unseen).logits).float().norm())
    assert errors[1] < errors[0]


def test_a_second_call_quantises():
    dense, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(3, 8)
    model = sparse.sparsify(copy.deepcopy(dense))
    sparse.sparsify(model, dtype=torch.int8, exclude=["1"])
    assert [layer.weight.dtype for layer in model] == [torch.int8, torch.float32]
    assert same(model[0](x), sparse.sparsify(dense, dtype=torch.int8)[0](x))


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_a_model_pruned_in_inference_mode_can_train(dtype):
    model = nn.Sequential(nn.Linear(8, 8))
    with torch.inference_mode():
        sparse.sparsify(model, dtype=dtype)
    model(torch.randn(3, 8)).sum().backward()
    assert same(model[0].bias.grad, torch.full((8,), 3.0))
