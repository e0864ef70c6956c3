"""Back to dense layers, and training them with the pattern kept."""

import copy
import pickle

import peft
import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.pytorch_utils import Conv1D

from ranks import run_on_ranks
from ridgeline import sparse
from sparse_oracle import every_dtype, masked_dense, same, sparse_names, tiny

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:LoRA's update keeps")

TOKENS = torch.arange(9)[None]


def net():
    return nn.Sequential(nn.Linear(12, 8), nn.Tanh(), Conv1D(20, 8), nn.Identity())


def trainable(device="cpu"):
    return sparse.densify(sparse.sparsify(net().to(device)), keep_pattern=True)


def train(model, optimiser, x):
    for _ in range(3):
        optimiser.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimiser.step()


@every_dtype
def test_the_original_classes_come_back(dtype, device, tmp_path):
    dense = net().to(device)
    model = sparse.sparsify(copy.deepcopy(dense), dtype=dtype).eval()
    dense = masked_dense(model, dense).to(model[0].bias.dtype)
    sparse.save(model, tmp_path)
    for each in (sparse.load(copy.deepcopy(dense).eval(), tmp_path), model):
        assert list(map(type, sparse.densify(each))) == list(map(type, dense))
        torch.testing.assert_close(each.state_dict(), dense.state_dict(), rtol=0, atol=0)
        assert all(p.requires_grad for p in each.parameters())
        assert not each[0].training


def test_bad_arguments_change_nothing():
    model = sparse.sparsify(net())
    with pytest.raises(TypeError, match="keep_pattern must be a bool"):
        sparse.densify(model, keep_pattern="no")
    model[2].register_forward_hook(print)
    with pytest.raises(ValueError, match="'2' has hooks"):
        sparse.densify(model)
    assert sparse_names(model) == ["0", "2"]


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.Muon])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.compile(backend="aot_eager", fullgraph=True) or model,
    ],
    ids=["same", "copy", "pickle", "compiled"],
)
def test_pruned_weights_stay_zero_and_the_others_learn(optimiser, prepare, device):
    model, x = prepare(trainable(device)), torch.randn(6, 12, device=device)
    weights = [layer.weight for layer in model[::2]]
    before = [weight.detach().clone() for weight in weights]
    train(model, optimiser(weights, lr=0.1), x)
    for weight, old in zip(weights, before, strict=True):
        assert torch.equal(weight == old, old == 0)
        assert torch.equal(weight.grad == 0, old == 0)
    sparse.sparsify(model)
    assert same(model[0].weight.to_dense(), weights[0].detach())
    assert same(model[2].weight.to_dense(), weights[1].detach().T)


def test_a_kept_weight_that_is_zero_can_learn():
    dense = nn.Linear(4, 1)
    dense.weight.data = torch.tensor([[1.0, 0, 1e-4, 0]])
    layer = sparse.densify(sparse.sparsify(dense, dtype=torch.int8), keep_pattern=True)
    assert layer.weight[0, 2] == 0
    train(layer, torch.optim.SGD(layer.parameters()), torch.ones(4))
    assert (layer.weight != 0).tolist() == [[True, False, True, False]]


def test_layers_that_were_left_dense_stay_so():
    model = sparse.densify(sparse.sparsify(net(), exclude=["0"]), keep_pattern=True)
    assert sparse_names(sparse.sparsify(model)) == ["2"]


def test_a_replica_runs_its_own_weights():
    layer = trainable()[0]
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * layer.weight, 2 * layer.bias
    torch.testing.assert_close(replica(torch.ones(12)), 2 * layer(torch.ones(12)))


def test_the_pattern_can_be_let_go_and_needs_sparse_layers():
    model = sparse.densify(trainable())
    train(model, torch.optim.AdamW(model.parameters()), torch.randn(6, 12))
    assert model[0].weight.all()
    with pytest.raises(ValueError, match="Call sparsify first"):
        sparse.densify(model, keep_pattern=True)


def with_adapters(model, **options):
    config = peft.LoraConfig(r=2, target_modules="all-linear", **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("keep_pattern", [False, True])
@pytest.mark.parametrize("adapters_first", [False, True])
def test_adapters_merge_after_densify(kind, keep_pattern, adapters_first):
    model = sparse.sparsify(tiny(kind))
    if adapters_first:
        model = with_adapters(model)
        with pytest.raises(AttributeError, match="densify"):
            copy.deepcopy(model).merge_and_unload()
    sparse.densify(model, keep_pattern=keep_pattern)
    model = model if adapters_first else with_adapters(model)
    assert all(("lora" in name) == p.requires_grad for name, p in model.named_parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(model.parameters(), 0.1).step()
    expected = model.eval()(TOKENS).logits
    merged = model.merge_and_unload()
    merged = sparse.sparsify(merged) if keep_pattern else merged
    assert bool(sparse_names(merged)) == keep_pattern
    torch.testing.assert_close(merged(TOKENS).logits, expected, rtol=0, atol=1e-4)


def test_a_saved_adapter_keeps_the_pattern_when_it_is_merged_at_once(tmp_path):
    base = sparse.densify(sparse.sparsify(tiny("llama")), keep_pattern=True)
    with pytest.warns(UserWarning, match="Ship the merged model"):
        model = with_adapters(copy.deepcopy(base), init_lora_weights=False).eval()
    model.save_pretrained(tmp_path)
    merged = sparse.sparsify(peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload())
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)


def test_a_trained_adapter_is_not_changed_and_pruning_it_warns():
    model = with_adapters(sparse.sparsify(tiny("llama")), init_lora_weights=False).eval()
    expected = model(TOKENS).logits
    merged = sparse.densify(model, keep_pattern=True).merge_and_unload()
    torch.testing.assert_close(merged(TOKENS).logits, expected, rtol=0, atol=1e-4)
    with pytest.warns(UserWarning, match="lost the pattern"):
        sparse.sparsify(merged)


def test_dora_needs_densify_and_says_so():
    model = sparse.sparsify(tiny("llama"))
    with pytest.raises(TypeError, match="densify"):
        with_adapters(copy.deepcopy(model), use_dora=True)
    model = with_adapters(sparse.densify(model), use_dora=True, init_lora_weights=False).eval()
    expected = model(TOKENS).logits
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected, rtol=0, atol=1e-4)


class Mixing(torch.optim.SGD):
    """Like Muon, it moves weights whose gradient is zero."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad + 0.01


def sharded_and_replicated(device):
    alone, x = trainable(), torch.randn(2, 3, 12)
    replicated, sharded = (
        nn.parallel.DistributedDataParallel(copy.deepcopy(alone)),
        copy.deepcopy(alone),
    )
    for part in (sharded[0], sharded):
        fully_shard(part, mesh=init_device_mesh(device, (2,)))
    train(alone, Mixing(alone.parameters()), x)
    assert alone[0].weight.count_nonzero() == alone[0].weight.numel() / 2
    for model in (replicated, sharded):
        train(model, Mixing(model.parameters()), x[distributed.get_rank()])
        whole = [p.full_tensor() if model is sharded else p for p in model.parameters()]
        torch.testing.assert_close(whole, list(alone.parameters()))


def test_on_two_ranks(tmp_path):
    run_on_ranks(2, "gloo", "cpu", tmp_path, [sharded_and_replicated])
