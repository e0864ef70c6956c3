"""An accelerated model trains to the plain one's losses under PyTorch's tools for large jobs."""

import copy
import functools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import ridgeline
from model_checks import count_fused, twins
from ranks import run_on_ranks
from ridgeline._accelerate import rules
from ridgeline._weight_norm import batching

STEPS, SAMPLES = 6, 3


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.second = (weight_norm(nn.Conv1d(8, 8, 3, padding=1)) for _ in range(2))
        self.conv, self.norm, self.act = nn.Conv1d(8, 8, 1), norm, nn.PReLU(8)
        self.last = nn.BatchNorm1d(8)

    def forward(self, x):
        y = self.act(self.norm(self.conv(self.first(x))))
        return torch.relu(self.last(self.second(y)) + x)


class Net(nn.Module):
    reentrant = None

    def __init__(self):
        super().__init__()
        norms = (nn.BatchNorm1d(8), nn.InstanceNorm1d(8, affine=True), nn.GroupNorm(2, 8))
        self.stem = weight_norm(nn.Conv1d(2, 8, 1))
        self.blocks = nn.ModuleList(Block(norm) for norm in norms)
        self.head = weight_norm(nn.Conv1d(8, 2, 1))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = run(block, x, self.reentrant)
        return self.head(x)


def run(block, x, reentrant):
    return block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)


class CheckpointingNowAndThen(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if self.calls % 2 else checkpoint(block, x, use_reentrant=True)
        return self.head(x)


class SkippingNowAndThen(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.stem(x)
        for block in self.blocks[: 2 + self.calls % 2]:
            x = block(x)
        return self.head(x)


def batches(device, dtype=torch.float64):
    """By step and rank."""
    shape = (STEPS, distributed.get_world_size(), SAMPLES, 2, 16)
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def train(model, inputs):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    losses = []
    for x in inputs:
        optimiser.zero_grad()
        loss = (model(x) - x.flip(1)).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def sharded(model, device, blocks_too, **options):
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    for module in (*model.blocks[: 3 * blocks_too], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_wrappers(device, wrappers):
    inputs = batches(device)[:, distributed.get_rank()]
    for wrap in wrappers:
        for reentrant in (None, False, True):
            plain, fast = twins(Net(), device)
            plain.reentrant = fast.reentrant = reentrant
            expected, found = (train(wrap(model), inputs) for model in (plain, fast))
            torch.testing.assert_close(found, expected, rtol=1e-9, atol=0)
            assert expected[-1] < expected[0]
            assert count_fused(fast)[0] >= 3


def data_parallel(device):
    as_views = functools.partial(DistributedDataParallel, gradient_as_bucket_view=True)
    check_wrappers(device, [DistributedDataParallel, as_views])


def changing_graphs(device):
    inputs = batches(device)[:, distributed.get_rank()]
    for kind, unused in ((CheckpointingNowAndThen, False), (SkippingNowAndThen, True)):
        models = [
            DistributedDataParallel(m, find_unused_parameters=unused) for m in twins(kind(), device)
        ]
        expected, found = (train(model, inputs) for model in models)
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=0)


def weights_are_batched_from_the_second_step(device):
    model = DistributedDataParallel(twins(Net(), device)[1])
    with mock.patch.object(batching, "weights", wraps=batching.weights) as op:
        train(model, batches(device)[:, 0])
    assert [len(call.args[0]) for call in op.call_args_list] == [8] * (STEPS - 1)


def fully_sharded(device):
    wrap = functools.partial(sharded, device=device)
    check_wrappers(device, [functools.partial(wrap, blocks_too=each) for each in (False, True)])


def accelerated_after_sharding(device):
    inputs = batches(device)[:, distributed.get_rank()]
    plain, _ = twins(Net(), device)
    fast = ridgeline.accelerate(sharded(copy.deepcopy(plain), device, True))
    expected = train(sharded(plain, device, True), inputs)
    torch.testing.assert_close(train(fast, inputs), expected, rtol=1e-9, atol=0)


def sharded_in_bfloat16(device):
    """The parameters are bfloat16 in each forward, and the running statistics stay float32."""
    inputs = batches(device, torch.float32)[:, distributed.get_rank()]
    plain, fast = (model.float() for model in twins(Net(), device))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    expected = train(sharded(plain, device, True), inputs)
    found = train(sharded(fast, device, True, mp_policy=policy), inputs)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0)


class TokenBlock(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.mix, self.norm, self.out = nn.Linear(16, 16), norm, nn.Linear(16, 16)

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.out(self.norm(x))


class TokenNet(nn.Sequential):
    def __init__(self):
        super().__init__(
            *map(TokenBlock, (nn.LayerNorm(16), nn.RMSNorm(16), ridgeline.nn.RMSNorm(16)))
        )

    @property
    def blocks(self):
        return list(self)


def sharded_layer_norms(device):
    inputs = batches(device)[:, distributed.get_rank()]
    for blocks_too in (False, True):
        with mock.patch.object(rules, "LEAST_ELEMENTS", 0):
            plain, fast = twins(TokenNet(), device)
        expected, found = (train(sharded(m, device, blocks_too), inputs) for m in (plain, fast))
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=0)
        assert count_fused(fast) == (2, 3)


def layer_norms_of_dtensors(device):
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    x, add = torch.randn(2, 4, 8, dtype=torch.float64, device=device)
    weight = x[0].exp()
    layer = ridgeline.accelerate(nn.LayerNorm(8, elementwise_affine=False))

    def results(x, add, weight):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, add, weight)]
        outputs = [
            norm(leaves[0], 8, leaves[2], add=leaves[1], activation="silu")
            for norm in (ridgeline.functional.layer_norm, ridgeline.functional.rms_norm)
        ]
        return [*outputs, layer(x), *torch.autograd.grad(outputs, leaves, [x, add])]

    for placement in (Shard(0), Shard(1), Replicate()):
        spread = [distribute_tensor(tensor, mesh, [placement]) for tensor in (x, add)]
        found = results(*spread, distribute_tensor(weight, mesh, [Replicate()]))
        torch.testing.assert_close([each.full_tensor() for each in found], results(x, add, weight))


def synchronised(device):
    inputs = batches(device)
    for reentrant in (None, False):
        plain, _ = twins(Net(), device)
        plain.reentrant = reentrant
        fast = copy.deepcopy(plain)
        wrapped = DistributedDataParallel(fast)  # first, or it would refuse a model on the CPU
        ridgeline.accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(wrapped))
        found = train(wrapped, inputs[:, distributed.get_rank()])
        distributed.all_reduce(found)
        expected = train(plain, inputs.flatten(1, 2))
        torch.testing.assert_close(found / inputs.shape[1], expected, rtol=1e-9, atol=0)
        torch.testing.assert_close(fast.state_dict(), plain.state_dict())


def train_with_scaling(model, inputs):
    device = inputs.device.type
    optimiser = torch.optim.SGD(model.parameters(), lr=0.002)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-17)
    losses, scales = [], []
    for x in inputs:
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16):
            y = model(x)
        loss = (y.float() - x.flip(1)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
        scales.append(scaler.get_scale())
    return losses, scales


def overflowing_gradients(device):
    inputs = batches(device, torch.float32)[:, distributed.get_rank()]
    models = [DistributedDataParallel(model.float()) for model in twins(Net(), device)]
    (expected, plain_scales), (found, scales) = (train_with_scaling(m, inputs) for m in models)
    assert scales == plain_scales == [2.0**23, *[2.0**6] * (STEPS - 1)]
    assert found == pytest.approx(expected, rel=5e-3)  # a few roundings to float16
    assert all(tensor.isfinite().all() for tensor in models[1].state_dict().values())


def with_an_exact_peer(device):
    """On a GPU, PyTorch's weight norm kernel takes its root in float32 even for float64."""
    torch._weight_norm = lambda v, g, dim: v * (g / torch.norm_except_dim(v, 2, dim))


REPLICATED = [
    data_parallel,
    changing_graphs,
    weights_are_batched_from_the_second_step,
    synchronised,
    overflowing_gradients,
]
SHARDED = [
    fully_sharded,
    accelerated_after_sharding,
    sharded_in_bfloat16,
    sharded_layer_norms,
    layer_norms_of_dtensors,
]


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_on_the_cpu(ranks, tmp_path):
    run_on_ranks(ranks, "gloo", "cpu", tmp_path, REPLICATED + SHARDED)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "backend", "cases"), [(1, "nccl", REPLICATED + SHARDED), (2, "gloo", REPLICATED)]
)
def test_on_the_gpu(ranks, backend, cases, tmp_path):
    run_on_ranks(ranks, backend, "cuda", tmp_path, [with_an_exact_peer, *cases])


def test_the_example_learns():
    example = Path(__file__).parents[3] / "examples" / "train_distributed.py"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [sys.executable, *torchrun, *rendezvous, example],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert last < first / 10
