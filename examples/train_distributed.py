"""Trains a small CNN with synchronised batch norm, on GPUs if there is one for each process.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
"""

import os

import torch
from torch import distributed, nn

import ridgeline


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpus else "gloo")

    model: nn.Module = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
    )
    model.to(device, memory_format=torch.channels_last)
    # In this order it also works on the CPU, where the wrapper would refuse a SyncBatchNorm.
    model = nn.parallel.DistributedDataParallel(model)
    ridgeline.accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(model))

    torch.manual_seed(distributed.get_rank())
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(41):
        # The task is to name the brightest colour.
        labels = torch.randint(3, (16,), device=device)
        images = torch.randn(16, 3, 16, 16, device=device)
        images += nn.functional.one_hot(labels, 3)[..., None, None]
        loss = nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0 and distributed.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
