"""Normalised layers, and what `accelerate` does with PyTorch's."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import ridgeline
from model_checks import assert_same_results
from ridgeline._weight_norm import batching, forms

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")

FORMS = {
    "hook": nn.utils.weight_norm,
    "parametrization": nn.utils.parametrizations.weight_norm,
    "ridgeline": ridgeline.nn.weight_norm,
}
every_form = pytest.mark.parametrize("form", list(FORMS))


class Net(nn.Module):
    def __init__(self, form, between=None):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Conv1d(4, 4, 3, padding=1).double() for _ in range(4))
        self.first, self.second, self.third, self.unused = map(
            FORMS[form], layers, ["weight"] * 4, (0, 1, None, 0)
        )
        self.between = between

    def forward(self, x):
        x = self.first(x).tanh()
        x = self.second(x) if self.between is None else self.between(self, x)
        return self.third(x.tanh()) + self.first(x)


def pair(form, device="cpu", between=None):
    plain = Net("hook" if form == "ridgeline" else form, between).double().to(device)
    return plain, ridgeline.accelerate(Net(form, between).double().to(device))


def sample(device="cpu"):
    return torch.randn(2, 4, 6, dtype=torch.float64, device=device)


def weight_gradients(model):
    return {name: p.grad for name, p in sorted(model.named_parameters())}


@pytest.fixture
def batches():
    """The number of weights in each call of the op."""
    sizes = []

    def counting(vs, *args, real=batching.weights, **kwargs):
        sizes.append(len(vs))
        return real(vs, *args, **kwargs)

    with (
        mock.patch.object(batching, "weights", counting),
        mock.patch.object(forms, "weights", counting),
    ):
        yield sizes


@every_form
def test_same_results_from_one_batch(device, form, batches):
    plain, fast = pair(form, device)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert_same_results(plain, fast, sample(device))
    assert batches == [4, 1] * 2  # `first` is called twice
    assert all(parameter.grad is None for parameter in fast.unused.parameters())
    assert ridgeline.explain(fast).count("computed together") == 4
    with torch.inference_mode():
        x = sample(device)
        torch.testing.assert_close(fast(x), plain(x))


def test_batches_are_bounded(batches, monkeypatch):
    plain, fast = pair("hook")
    monkeypatch.setattr(batching, "MAX_BYTES", 2 * fast.first.weight_v.nbytes)
    assert_same_results(plain, fast, sample())
    assert batches == [2, 2, 1] * 2


def take_a_step(model):
    model(torch.ones(2, 4, 6, dtype=torch.float64)).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()


def write_through_data(model):
    for parameter in model.parameters():
        parameter.data.add_(0.25)


def load_other_values(model):
    model.load_state_dict({key: value.cos() for key, value in model.state_dict().items()})


@pytest.mark.parametrize("change", [take_a_step, write_through_data, load_other_values])
@every_form
def test_never_stale(form, change):
    plain, fast = pair(form)
    x = sample()
    for model in (plain, fast):
        model(x)
        change(model)
    torch.testing.assert_close(fast.unused(x), plain.unused(x))
    plain.second(x)
    torch.testing.assert_close(fast.second.weight, plain.second.weight)
    assert_same_results(plain, fast, x)


def interrupt(model, x):
    raise KeyboardInterrupt


def test_no_batch_outlives_an_interrupted_call():
    plain, fast = pair("parametrization", between=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fast(sample())
    write_through_data(plain)
    write_through_data(fast)
    torch.testing.assert_close(fast.third.weight, plain.third.weight)


def update_in_place(model, x):
    with torch.no_grad():
        for parameter in model.second.parameters():
            parameter.add_(0.5)
    return model.second(x)


def replace_data(model, x):
    for parameter in model.second.parameters():
        parameter.data = parameter.data + 0.5
    return model.second(x)


def frozen_meanwhile(model, x):
    y = model.second.requires_grad_(False)(x)
    model.second.requires_grad_(True)
    return y


def without_grad(model, x):
    with torch.no_grad():
        return model.second(x)


def checkpointed(model, x):
    return checkpoint(model.second, x, use_reentrant=False)


def checkpointed_reentrant(model, x):
    return checkpoint(model.second, x, use_reentrant=True)


def cached(model, x):
    with parametrize.cached():
        return model.second(model.second(x))


def transformed(model, x):
    return torch.vmap(model.second)(x[None])[0]


@pytest.mark.parametrize(
    "between",
    [
        update_in_place,
        replace_data,
        frozen_meanwhile,
        without_grad,
        checkpointed,
        checkpointed_reentrant,
        cached,
        transformed,
    ],
)
@every_form
def test_whatever_happens_during_the_call(form, between):
    assert_same_results(*pair(form, between=between), sample())


class Clamping(nn.Conv1d):
    def forward(self, x):
        self.weight_g.data.clamp_(max=0.1)
        self.weight.data[:, :, 0] = 0
        return super().forward(x)


def clamp_first(module, inputs):
    for parameter in module.parameters():
        parameter.data.mul_(0.9)


def halve_weight(module, inputs):
    module.weight = module.weight / 2


def test_layers_and_hooks_that_edit_weights():
    models = []
    for prepare in (lambda model: model, ridgeline.accelerate):
        model = Net("hook")
        model.third = nn.utils.weight_norm(Clamping(4, 4, 3, padding=1))
        model.second = nn.Sequential(model.second)
        prepare(model.double())
        model.second.register_forward_pre_hook(clamp_first)
        model.first.register_forward_pre_hook(halve_weight)
        models.append(model)
    assert_same_results(*models, sample())
    assert ridgeline.explain(models[1]).count("computed alone") == 3


@every_form
def test_separate_backward_calls_and_gradient_hooks(form):
    class Two(Net):
        def forward(self, x):
            return self.first(x), self.second(x), self.third(x)

    x = sample()
    models = (
        Two("hook" if form == "ridgeline" else form).double(),
        ridgeline.accelerate(Two(form).double()),
    )
    for model in models:
        for parameter in model.third.parameters():
            parameter.register_hook(lambda grad: grad * 2)
        outputs = model(x)
        outputs[0].sin().sum().backward()
        torch.optim.SGD(model.first.parameters(), 0.1).step()
        for output in outputs[1:]:
            output.sin().sum().backward()
    torch.testing.assert_close(*map(weight_gradients, models))


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@every_form
def test_copies_are_independent(form, duplicate, batches):
    plain, original = pair(form)
    original(sample()).sum().backward()
    fast = duplicate(original)
    write_through_data(ridgeline.nn.fold_weight_norms(original))
    batches.clear()
    assert_same_results(plain, fast, sample())
    assert batches[0] == 4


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


def test_edits_to_one_layer_do_not_reach_another():
    plain, fast = pair("parametrization")
    for model in (plain, fast):
        parametrize.register_parametrization(model.second, "bias", nn.Tanh())
        parametrize.remove_parametrizations(model.second, "weight")
    assert type(fast.second) is type(fast.first)
    assert_same_results(plain, fast, sample())


class Clipping(Net):
    def clip(self):
        for parameter in self.third.parameters():
            parameter.data.mul_(0.9)

    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        x = self.first(x)
        self.clip()
        return self.third(x)


@pytest.mark.parametrize("form", ["hook", "parametrization"])
def test_writes_through_data_by_methods_and_hooks(form):
    assert_same_results(Clipping(form), ridgeline.accelerate(Clipping(form)), sample())
    models = pair(form)
    for model in models:
        model.second.register_forward_hook(lambda *_, later=model.third: write_through_data(later))
    assert_same_results(*models, sample())


def test_batches_under_a_forward_that_turns_gradients_off(batches):
    model = ridgeline.accelerate(
        type("Quiet", (Net,), {"forward": torch.no_grad(Net.forward)})("hook")
    )
    model(sample())
    assert batches == [4, 1]


def test_cached_weight_is_the_one_used():
    gradients = []
    for model in pair("parametrization"):
        with parametrize.cached():
            gradients.append(
                torch.autograd.grad(model(sample().fill_(1)).sum(), model.third.weight)
            )
    torch.testing.assert_close(*gradients)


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
