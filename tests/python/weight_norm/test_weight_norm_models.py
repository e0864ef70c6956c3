"""Normalised layers, and what `accelerate` does with PyTorch's."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import ridgeline
from model_checks import assert_same_results
from weight_norm_models import (
    FORMS,
    Net,
    every_form,
    halve_weight,
    pair,
    sample,
    weight_gradients,
    write_through_data,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")


@pytest.mark.gpu
@every_form
def test_data_parallel(form):
    plain, fast = (nn.DataParallel(model, [0, 0]) for model in pair(form, "cuda"))
    assert_same_results(plain, fast, sample("cuda"))


@pytest.mark.parametrize("saved_by", list(FORMS))
@every_form
def test_either_checkpoint_loads(form, saved_by):
    source = Net(saved_by).double()
    write_through_data(source)
    _, fast = pair(form)
    fast.load_state_dict(source.state_dict())
    x = sample()
    torch.testing.assert_close(fast(x), source(x))


@every_form
def test_removal(form):
    plain, fast = pair(form)
    x = sample()
    if form == "parametrization":
        parametrize.remove_parametrizations(fast.first, "weight")
    else:
        nn.utils.remove_weight_norm(fast.first)
    with torch.no_grad():
        ridgeline.nn.remove_weight_norm(fast.second)
    for layer in (fast.first, fast.second):
        assert type(layer) is nn.Conv1d
        assert layer.weight.requires_grad
        assert sorted(dict(layer.named_parameters())) == ["bias", "weight"]
    torch.testing.assert_close(fast(x), plain(x))
    assert b"ridgeline" not in pickle.dumps(ridgeline.nn.fold_weight_norms(fast).second)
    torch.testing.assert_close(fast(x), plain(x))


def test_folding_a_copy_spares_the_original():
    model = Net("parametrization").double()
    x = sample()
    torch.testing.assert_close(ridgeline.nn.fold_weight_norms(copy.deepcopy(model))(x), model(x))


@pytest.mark.parametrize("form", ["hook", "parametrization"])
def test_restore_and_exclude(form):
    plain, fast = pair(form)
    ridgeline.accelerate(fast, exclude=["second"])
    assert "left alone: it is excluded" in ridgeline.explain(fast)
    assert_same_results(plain, fast, sample())
    ridgeline.restore(fast)
    for ours, theirs in zip(fast.modules(), plain.modules(), strict=True):
        assert (type(ours).__name__, vars(ours).keys()) == (
            type(theirs).__name__,
            vars(theirs).keys(),
        )
        assert type(ours).__module__ == type(theirs).__module__
    assert_same_results(plain, fast, sample())


@pytest.mark.parametrize("form", ["hook", "parametrization"])
def test_more_parametrizations_afterwards(form):
    plain, fast = pair(form)
    for model in (plain, fast):
        parametrize.register_parametrization(
            model.second, "bias" if form == "hook" else "weight", nn.Tanh()
        )
    assert_same_results(plain, fast, sample())
    assert_same_results(plain, ridgeline.restore(fast), sample())


@every_form
def test_put_back_after_pytorch_removed_it(form):
    plain, fast = pair("parametrization")
    for model in (plain, fast):
        parametrize.remove_parametrizations(model.second, "weight")
        FORMS[form](model.second)
    x = sample()
    for change in (ridgeline.restore, ridgeline.accelerate):
        assert_same_results(plain, change(fast), x)
    assert ridgeline.explain(fast).count("computed together") == 4


def test_pruning_beside_the_weight_and_of_it():
    plain, fast = pair("parametrization")
    for model in (plain, fast):
        parametrize.register_parametrization(model.first, "bias", nn.Tanh())
        prune.l1_unstructured(model.second, "bias", 0.5)
    assert_same_results(plain, fast, sample())

    model = Net("hook")
    prune.l1_unstructured(model.third, "weight_v", 0.5)
    with pytest.raises(ValueError, match="weight_v must be a plain parameter"):
        ridgeline.nn.fold_weight_norms(model)
    assert "first.weight_v" in model.state_dict()


def test_restored_copy_loads_old_checkpoints():
    source = Net("hook")
    write_through_data(source)
    model = ridgeline.restore(copy.deepcopy(pair("parametrization")[1]))
    model.load_state_dict(source.state_dict())
    x = sample()
    torch.testing.assert_close(model(x), source(x))


def test_complex_weights_are_left_alone():
    layer = FORMS["parametrization"](nn.Linear(4, 4, dtype=torch.cfloat), dim=None)
    assert "left alone: it is torch.complex64" in ridgeline.explain(ridgeline.accelerate(layer))


def test_compiles_with_a_hook_added_afterwards():
    torch.compiler.reset()
    plain, fast = pair("hook")
    for model in (plain, fast):
        model.second.register_forward_pre_hook(halve_weight)
    x = sample()
    torch.testing.assert_close(
        torch.compile(fast, backend="aot_eager", fullgraph=True)(x), plain(x)
    )


@every_form
def test_recurrent_layer_with_two_weights(form):
    def build(apply):
        torch.manual_seed(0)
        return apply(apply(nn.GRU(6, 5).double(), "weight_ih_l0"), "weight_hh_l0")

    plain = build(FORMS["hook" if form == "ridgeline" else form])
    fast = ridgeline.accelerate(build(FORMS[form]))
    for _ in range(2):
        assert_same_results(plain, fast, sample())
        write_through_data(plain)
        write_through_data(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@every_form
def test_compiles_to_one_graph(device, form, dtype):
    torch.compiler.reset()
    layers = (FORMS[form](nn.Conv1d(*sizes)) for sizes in ((100, 10, 10), (10, 10, 1)))
    model = ridgeline.accelerate(nn.Sequential(*layers).to(device, dtype))
    x = torch.randn(2, 100, 20, device=device, dtype=dtype)
    results = []
    for run in (torch.compile(model, backend="aot_eager", fullgraph=True), model):
        y = run(x)
        results.append((y, torch.autograd.grad(y.sum(), list(model.parameters()))))
    torch.testing.assert_close(*results)


def test_layer_errors():
    layer = nn.Linear(3, 4)
    for arguments, message in (
        (("missing",), "name must be"),
        (("weight", 2), "dim must be an axis"),
    ):
        with pytest.raises(ValueError, match=message):
            ridgeline.nn.weight_norm(layer, *arguments)
    with pytest.raises(ValueError, match="name must have weight norm"):
        ridgeline.nn.remove_weight_norm(layer)
    assert list(layer.state_dict()) == ["weight", "bias"]
    with pytest.raises(ValueError, match="already has weight norm"):
        ridgeline.nn.weight_norm(ridgeline.nn.weight_norm(layer))


def assert_checkpoints_cross(plain, fast, x):
    for source, target in ((plain, fast), (fast, plain)):
        for name, parameter in source.named_parameters():
            parameter.data.mul_(1.1 if "original0" in name else 1)
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target(x)[0], source(x)[0])


def test_hifigan(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=32, initializer_range=0.1)
    plain = transformers.SpeechT5HifiGan(config).double().to(device)
    plain.apply_weight_norm()
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    x = torch.randn(1, 4, 80, dtype=torch.float64, device=device)
    assert ridgeline.explain(fast).count("computed together") == 78
    assert_same_results(plain, fast, x)
    assert_checkpoints_cross(plain, fast, x)


def test_pretrained_wav2vec2(device):
    transformers = pytest.importorskip("transformers")
    plain = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    plain = plain.double().to(device).eval()
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    assert "conv.weight" in ridgeline.explain(fast).splitlines()[-1]
    x = torch.randn(1, 4000, dtype=torch.float64, device=device)
    results = []
    for model in (fast, plain):
        logits = model(x).logits
        logits.sin().sum().backward()
        results.append((logits, weight_gradients(model)))
    torch.testing.assert_close(*results)
    assert_checkpoints_cross(plain, fast, x)
