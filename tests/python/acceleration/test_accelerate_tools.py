"""Other tools see the layers that they expect."""

import copy
import pickle

import pytest
import torch
from parts import Block, Parts, sequences
from torch import nn
from torch.ao.quantization import fuse_modules
from torch.fx.experimental import optimization
from torch.nn import functional

import ridgeline
from model_checks import assert_same_results, count_fused, fusions, twins

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript"
)


def test_isinstance_of_ours_and_of_a_users_subclass():
    class Mine(ridgeline.nn.BatchNorm1d):
        pass

    plain, fast = twins(Block())
    assert type(fast.norm) is nn.BatchNorm1d
    assert isinstance(fast.norm, ridgeline.nn.BatchNorm1d)
    assert not isinstance(fast.norm, (Mine, ridgeline.nn.BatchNorm2d, ridgeline.nn.GroupNorm))
    assert not isinstance(plain.norm, ridgeline.nn.BatchNorm1d)
    assert isinstance(Mine(4), Mine)


def test_a_swapped_layer_takes_a_residual_and_an_activation(device):
    (plain, fast), x, residual = twins(Block(), device), sequences(device), sequences(device)
    torch.testing.assert_close(fast.norm(x, residual=residual), plain.norm(x) + residual)
    fast.norm.activation = "silu"
    torch.testing.assert_close(fast(x), functional.silu(plain.norm(plain.conv(x))).relu())


@pytest.mark.parametrize("kept", [torch.ones(2), nn.GELU()], ids=["tensor", "module"])
def test_other_code_keeps_something_under_the_name_activation(kept):
    plain, fast = twins(Block())
    plain.norm.activation = fast.norm.activation = kept
    assert_same_results(plain, fast, sequences())
    assert "fused with relu" in ridgeline.explain(fast)


@pytest.mark.filterwarnings("ignore")
def test_opacus_finds_batch_norm():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    layers = (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, track_running_stats=False), nn.ReLU())
    plain, fast = twins(nn.Sequential(*layers))
    assert not validator.is_valid(fast)
    plain, fast = (validator.fix(model).double() for model in (plain, fast))
    assert type(fast[1]) is nn.GroupNorm
    assert_same_results(plain, fast, sequences())


@pytest.mark.filterwarnings("ignore")
def test_opacus_gets_the_same_gradients_by_sample():
    opacus = pytest.importorskip("opacus")
    models, x = twins(nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU())), sequences()
    for model in models:
        opacus.GradSampleModule(model)(x).sin().sum().backward()
    torch.testing.assert_close(*([p.grad_sample for p in m.parameters()] for m in models))


def offload_and_remove(model, x):
    library = pytest.importorskip("accelerate")
    library.cpu_offload(model, x.device)
    output = model(x)
    library.hooks.remove_hook_from_submodules(model)
    model.to(x.device)
    return output


def offloadable():
    return nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU())


@pytest.mark.parametrize(
    "then", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), ridgeline.restore]
)
def test_offload_hooks_come_and_go(device, then):
    (plain, fast), x = twins(offloadable(), device), sequences(device)
    torch.testing.assert_close(offload_and_remove(fast, x), plain(x))
    assert_same_results(plain, then(fast), x)


def test_a_model_that_once_had_offload_hooks_is_taken(device):
    plain, x = offloadable().double().to(device), sequences(device)
    fast = copy.deepcopy(plain)
    offload_and_remove(fast, x)
    assert_same_results(plain, ridgeline.accelerate(fast), x)
    assert count_fused(fast) == (1, 1)

    linear = nn.Sequential(nn.Linear(64, 64)).to(device)
    offload_and_remove(linear, torch.ones(1, 64, device=device))
    ridgeline.sparse.sparsify(linear.bfloat16())
    assert isinstance(linear[0], ridgeline.nn.SparseLinear)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_lora_on_weight_normed_convolutions(form):
    peft, x, results = pytest.importorskip("peft"), sequences(), []
    for change in (lambda model: model, ridgeline.accelerate):
        torch.manual_seed(1)
        model = nn.Sequential(*(form(nn.Conv1d(4, 4, 1).double()) for _ in range(2)))
        config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        try:
            results.append(peft.get_peft_model(change(model), config)(x))
        except AttributeError:  # PEFT cannot build from a class that PyTorch has parametrized
            assert change is not ridgeline.accelerate
            pytest.skip("PEFT fails on the plain model")
    torch.testing.assert_close(*results)


def test_a_weight_normed_gru_can_be_copied(device):
    gru = nn.utils.parametrizations.weight_norm(nn.GRU(5, 6).double().to(device), "weight_hh_l0")
    x = sequences(device)
    with torch.no_grad():
        expected = gru(x)[0]
        ridgeline.accelerate(gru)(x)
    torch.testing.assert_close(copy.deepcopy(gru)(x)[0], expected)


def test_fx_finds_the_same_nodes():
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(nn.Conv1d(4, 4, 1), layers.GroupNormAct(4, 2), Block())
    plain, fast = ([n.target for n in torch.fx.symbolic_trace(m).graph.nodes] for m in twins(model))
    assert "1.act" in fast
    assert fast == plain


@pytest.mark.parametrize(
    "fold", [optimization.fuse, lambda model: fuse_modules(model, ["0", "1", "2"])]
)
def test_a_norm_is_folded_into_its_convolution(fold):
    plain, fast = twins(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU()).eval())
    folded, x = fold(fast), sequences()
    assert not any(isinstance(module, nn.BatchNorm1d) for module in folded.modules())
    torch.testing.assert_close(folded(x), plain(x))


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert not (getattr(function, "__module__", None) or "").startswith("ridgeline")
        result = super().__torch_function__(function, types, args, kwargs)
        return -result if function is functional.group_norm else result


def test_a_tensor_subclass_is_handed_pytorchs_function():
    plain, fast = twins(offloadable())
    x = sequences().as_subclass(Negating)
    torch.testing.assert_close(fast(x), plain(x))
    torch.testing.assert_close(ridgeline.functional.group_norm(x, 2), functional.group_norm(x, 2))


def test_pytorchs_sync_batch_norm_is_rebound_to_ours(monkeypatch):
    plain, x = nn.BatchNorm1d(4).double(), sequences()
    monkeypatch.setattr(nn, "SyncBatchNorm", ridgeline.nn.SyncBatchNorm)
    torch.testing.assert_close(nn.SyncBatchNorm(4).double()(x), plain(x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exclude", [(), ["1"]])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_child(how, exclude):
    child = nn.Sequential(nn.GroupNorm(2, 4), nn.Tanh()).double()
    child = torch.jit.script(child) if how == "script" else torch.jit.trace(child, sequences())
    model, x = nn.Sequential(Block().double(), child), sequences()
    expected = model(x)
    torch.testing.assert_close(ridgeline.accelerate(model, exclude=exclude)(x), expected)
    assert fusions(model)["0.norm"] == "relu"
    torch.testing.assert_close(ridgeline.restore(model)(x), expected)


class Residual(Parts):
    def forward(self, x):
        return functional.silu(self.norm(x) + x)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_of_an_add_and_silu():
    (plain, fast), x = twins(Residual().eval()), sequences()
    torch.testing.assert_close(torch.jit.trace(fast, sequences())(x), plain(x))


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.channels_last_3d])
def test_memory_format_converts_both_ranks(memory_format):
    model = nn.ModuleList([nn.Conv2d(4, 4, 3), nn.Conv3d(4, 4, 3), nn.GroupNorm(2, 4)])
    ridgeline.accelerate(model, memory_format=memory_format)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert model[1].weight.is_contiguous(memory_format=torch.channels_last_3d)
