"""Runs the tests of `graphs=True` on a GPU, and on the CPU with a simulated one."""

import contextlib
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ridgeline._graphs import gpu, values


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same ops on the same memory, and runs no other Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.empty_like.default:
            result.zero_()  # unlike a capture, this runs the ops, and indices must be in range
        elif not op.is_view:
            step = (op, args, kwargs or {}, result)
            self.steps.append(tree_map_only(torch.Tensor, torch.Tensor.detach, step))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.steps:
                for old, new in zip(*map(tree_leaves, (result, op(*args, **kwargs))), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)


class SimulatedGpu(gpu.Gpu):
    def __init__(self, device):
        self.device, self.lock = device, threading.RLock()
        self.generator = torch.default_generator

    def is_capturing(self):
        return False

    def has_large_pool(self):
        return False

    def timed(self, work):
        return work(), 0

    def begin_turn(self):
        pass

    def end_turn(self, stream):
        pass

    @contextlib.contextmanager
    def capture(self):
        with torch.random.fork_rng(devices=[]), RecordedGraph() as graph:
            yield graph


@pytest.fixture
def device(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(values, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(gpu, "Gpu", SimulatedGpu)
        monkeypatch.setattr(gpu, "_gpus", {})
    with torch.no_grad():
        yield device
