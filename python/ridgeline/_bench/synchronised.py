"""ResNet-50's training step with synchronised batch norm. All ranks share one card."""

import copy
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules._functions import SyncBatchNorm as _PyTorchFunction

from ridgeline._accelerate import accelerate
from ridgeline._bench import timing
from ridgeline._bench.models import Trainer
from ridgeline._bench.result import EAGER, OURS, Result
from ridgeline._norm import sync

_TURNS, _STEPS_A_TURN = 3, 4


class _EvenAlone(nn.SyncBatchNorm):
    """PyTorch's layer would skip its collectives on one rank, as Ridgeline's would."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        tensors = (input, self.weight, self.bias, self.running_mean, self.running_var)
        return _PyTorchFunction.apply(*tensors, self.eps, self.momentum, distributed.group.WORLD, 1)


def _models() -> dict[str, nn.Module]:
    import torchvision

    eager = nn.SyncBatchNorm.convert_sync_batchnorm(torchvision.models.resnet50())
    eager.to("cuda", memory_format=torch.channels_last)
    ours = accelerate(copy.deepcopy(eager))
    if distributed.get_world_size() == 1:
        sync.synchronises = lambda layer: True
        for theirs in eager.modules():
            if isinstance(theirs, nn.SyncBatchNorm):
                theirs.__class__ = _EvenAlone
    return {OURS: ours, EAGER: eager}


@dataclasses.dataclass(frozen=True)
class SynchronisedWorkload:
    backend: str
    ranks: int
    batch: int
    """Of each rank."""

    @property
    def name(self) -> str:
        return f"sync-resnet50-{self.backend}-{self.ranks}x{self.batch}"

    def compile_peer(self, device: torch.device) -> None:
        """The peer is PyTorch's layer."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        timing.release_memory(device)
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(self._on_rank, (Path(folder),), self.ranks)  # type: ignore[attr-defined]
            seconds = json.loads(Path(folder, "seconds.json").read_text())
        times = {name: {"step": each * 1e3} for name, each in seconds.items()}
        return Result(self.name, "Training step with synchronised batch norm, ms", times)

    def _on_rank(self, rank: int, folder: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        store = (folder / "store").as_uri()
        distributed.init_process_group(self.backend, store, world_size=self.ranks, rank=rank)
        images = torch.randn(self.batch, 3, 224, 224, device="cuda")
        images = images.to(memory_format=torch.channels_last)
        labels = torch.randint(1000, (self.batch,), device="cuda")
        steps = {
            name: Trainer(nn.parallel.DistributedDataParallel(model), images, labels).step
            for name, model in _models().items()
        }
        timing.seconds_in_turns(steps, 1, images.device, 2)  # to warm up
        seconds = timing.seconds_in_turns(steps, _TURNS, images.device, _STEPS_A_TURN)
        if rank == 0:
            (folder / "seconds.json").write_text(json.dumps(seconds))
        distributed.destroy_process_group()


def workloads(device: torch.device) -> list[SynchronisedWorkload]:
    if device.type != "cuda":  # PyTorch's layer needs a GPU
        return []
    return [SynchronisedWorkload("nccl", 1, 256), SynchronisedWorkload("gloo", 2, 32)]
