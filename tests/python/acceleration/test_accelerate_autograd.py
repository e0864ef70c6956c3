"""Accelerated layers keep autograd's rules and PyTorch's bookkeeping."""

import pytest
import torch
from parts import Block, sequences
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from model_checks import assert_same_results, fusions, twins

pytestmark = pytest.mark.usefixtures("runtime")


def test_a_saved_tensor_may_be_overwritten_where_that_is_allowed(device):
    x, gradients = sequences(device), []
    for model in twins(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()), device):
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            given = (leaf := x.clone().requires_grad_()) * 2
            loss = model(given).sin().sum()
            given.add_(1).mul_(x)
            gradients.append(torch.autograd.grad(loss, [leaf, *model.parameters()]))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("buffer", ["running_mean", "running_var", "num_batches_tracked"])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_backward_raises_after_a_buffer_is_written_where_pytorch_does(device, kind, buffer):
    raised = []
    for model in twins(nn.Sequential(kind(4, track_running_stats=True), nn.ReLU()), device):
        scale = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
        loss = (scale * getattr(model[0], buffer)).sum()
        model(sequences(device))
        try:
            loss.backward()
            raised.append(False)
        except RuntimeError as error:
            raised.append("modified by an inplace operation" in str(error))
    assert raised[1] == raised[0]


def test_batches_are_counted_without_running_statistics(device):
    plain, fast = twins(Block(), device)
    for model in (plain, fast):
        model.norm.running_mean = model.norm.running_var = None
    assert_same_results(plain, fast, sequences(device))
    assert fast.norm.num_batches_tracked == 1


def test_an_empty_batch_is_counted(device):
    models = twins(Block(), device)
    for model in models:
        model(sequences(device)[:0])
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("batched", [False, True])
def test_a_checkpoint_is_recomputed_without_the_users_mode(batched):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    wrap = nn.utils.parametrizations.weight_norm if batched else lambda layer: layer
    layers = [wrap(nn.Conv1d(4, 4, 1)), nn.BatchNorm1d(4), nn.ReLU(), wrap(nn.Conv1d(4, 4, 1))]
    models, x, gradients = twins(nn.Sequential(*layers)), sequences().requires_grad_(), []
    for model in models:
        seen = []
        with Watching():
            gradients += torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x)
        assert nn.functional.batch_norm in seen
    torch.testing.assert_close(*gradients)
    assert_same_results(*(model.eval() for model in models), x.detach())
    assert fusions(models[1])["1"] == "relu"


def test_a_norm_has_run_when_a_later_layer_raises(device):
    layers = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Linear(3, 3))
    models, x = twins(layers, device), sequences(device)
    for model in models:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(x)
    torch.testing.assert_close(*(model.state_dict() for model in models))


def pooling_models(device, rank=2):
    norm, pool = getattr(nn, f"BatchNorm{rank}d"), getattr(nn, f"MaxPool{rank}d")
    x = torch.randn(2, 8, *{2: (256, 256), 3: (16, 64, 64)}[rank], device=device).double()
    return twins(nn.Sequential(norm(8), nn.ReLU(), pool(3, 2)), device), x


@pytest.mark.parametrize("rank", [2, 3])
def test_a_max_pool_does_not_keep_its_input(device, rank):
    models, x = pooling_models(device, rank)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    kept, gradients = [], []
    for model in models:
        y = model(x)
        kept.append(isinstance(y.grad_fn._raw_saved_self.data, torch.Tensor))
        plain = torch.autograd.grad(y, x, y.detach(), retain_graph=True)
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        gradients.append([*plain, first, *torch.autograd.grad(first.square().sum(), x)])
    assert kept == [True, False]
    torch.testing.assert_close(*gradients)
    assert gradients[0][0].stride() == gradients[1][0].stride()


def test_a_max_pool_under_other_tools(device):
    models, x = pooling_models(device)

    def on_cpu(model):
        with torch.autograd.graph.save_on_cpu():
            return torch.autograd.grad(model(x).sum(), x)

    def with_compiled_autograd(model):
        loss = model(x).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            return torch.autograd.grad(loss, x)

    x.requires_grad_()
    for tool in (
        on_cpu,
        with_compiled_autograd,
        lambda model: torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x),
        lambda model: torch.func.grad(lambda x: model.eval()(x).sum())(x),
    ):
        torch.testing.assert_close(*map(tool, models))
