"""A model's weights are computed together, and none is ever stale."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import ridgeline
from model_checks import assert_same_results
from ridgeline._weight_norm import batching, forms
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


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("width", [4, 1024])
def test_a_small_weight_on_its_own_is_left_to_pytorch(form, width, batches):
    plain = nn.Linear(width, width, device="cuda")
    fast = ridgeline.accelerate(FORMS[form](copy.deepcopy(plain)))
    batches.clear()
    torch.testing.assert_close(fast.weight, plain.weight)
    assert batches == ([] if width == 4 and form != "ridgeline" else [1])


def test_batches_are_bounded(batches, monkeypatch):
    plain, fast = pair("hook")
    monkeypatch.setattr(batching, "MAX_BYTES", 2 * fast.first.weight_v.nbytes)
    assert_same_results(plain, fast, sample())
    assert batches == [2, 2, 1] * 2


def take_a_step(model):
    model(torch.ones(2, 4, 6, dtype=torch.float64)).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()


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
def test_parameters_made_in_inference_mode(form):
    with torch.inference_mode():
        (plain, fast), x = pair(form), sample()
        torch.testing.assert_close(fast(x), plain(x))


@every_form
def test_no_hook_runs_for_an_unused_layers_gradient(form):
    fast, accumulated = pair(form)[1], []
    for parameter in fast.unused.parameters():
        parameter.register_post_accumulate_grad_hook(accumulated.append)
    fast(sample()).sum().backward()
    assert accumulated == []
