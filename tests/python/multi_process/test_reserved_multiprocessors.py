"""Kernels leave room for another stream, by default once there is an NCCL group."""

import contextlib
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from ridgeline import functional, sparse
from ridgeline._bench.crowded import hold_multiprocessors
from ridgeline._torch import collectives


@contextlib.contextmanager
def process_group(backend, ranks):
    """Only its description is real: NCCL would need a card for each rank."""
    distributed.init_process_group("fake", store=FakeStore(), world_size=ranks, rank=0)
    try:
        with mock.patch.object(distributed, "get_backend_config", return_value=backend):
            yield
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("backend", "ranks", "multiprocessors", "reserved"),
    [
        ("cuda:nccl", 2, 132, 24),
        ("cpu:gloo,cuda:nccl", 8, 40, 10),
        ("cuda:nccl", 1, 132, 0),
        ("cpu:gloo,cuda:gloo", 2, 132, 0),
    ],
)
def test_the_default(backend, ranks, multiprocessors, reserved, monkeypatch):
    card = SimpleNamespace(multi_processor_count=multiprocessors)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    with process_group(backend, ranks):
        assert collectives.reserved_multiprocessors() == reserved
    assert collectives.reserved_multiprocessors() == 0


PROGRAM = """
import os, sys, torch
sys.path.append(sys.argv[1])
from test_reserved_multiprocessors import process_group
from ridgeline import functional

x = torch.randn(1, 8, 1024, 1024, device="cuda").to(memory_format=torch.channels_last)
compiled = torch.compile(functional.group_norm, backend="aot_eager")
compiled(x, 1)
with process_group("cuda:nccl", 2):
    compiled(x, 1)
    os.environ["RIDGELINE_RESERVED_SMS"] = "3"
    functional.group_norm(x, 1)
    del os.environ["RIDGELINE_RESERVED_SMS"]
functional.group_norm(x, 1)
"""


@pytest.mark.gpu
def test_the_plan_follows_the_groups_and_the_environment(monkeypatch, request):
    if torch.cuda.get_device_properties().shared_memory_per_multiprocessor < 160 << 10:
        pytest.skip("needs a card that holds channels-last tensors")
    monkeypatch.setenv("RIDGELINE_TRACE", "1")
    command = [sys.executable, "-c", PROGRAM, request.path.parent]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    whole = torch.cuda.get_device_properties().multi_processor_count
    blocks = [int(each) for each in re.findall(r"plan=held.* blocks=(\d+)", log)]
    assert blocks == [whole, whole - 24, whole - 3, whole]


@pytest.mark.gpu
def test_nothing_waits_for_a_stream_that_keeps_to_the_reserve(monkeypatch):
    monkeypatch.setenv("RIDGELINE_RESERVED_SMS", "16")
    first = torch.randn(2, 32, 96, 96, 96, dtype=torch.float16, device="cuda")
    last = first[:, :, :32].contiguous(memory_format=torch.channels_last_3d)
    matrix = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
    packed = sparse.compress(sparse.prune(matrix))

    def step():
        for x in (first.requires_grad_(), last.requires_grad_()):
            y = functional.instance_norm(x)
            torch.autograd.grad(y, x, y)
        sparse.linear(matrix, packed)
        torch.cuda.current_stream().synchronize()

    step()  # loading a kernel would wait for the whole card
    other = hold_multiprocessors(16, 1_000_000)
    step()
    assert not other.query()
    other.synchronize()


@pytest.mark.gpu
def test_a_bad_reserve_is_named(monkeypatch):
    monkeypatch.setenv("RIDGELINE_RESERVED_SMS", "some")
    with pytest.raises(ValueError, match="RIDGELINE_RESERVED_SMS must be a number"):
        functional.instance_norm(torch.randn(2, 3, 4, device="cuda"))
