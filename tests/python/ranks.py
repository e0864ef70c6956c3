"""Runs functions on the ranks of a real process group, over loopback."""

import datetime
import os

import torch
from torch import distributed, multiprocessing


def _main(rank, ranks, backend, device, store, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    distributed.init_process_group(
        backend, store.as_uri(), datetime.timedelta(seconds=120), world_size=ranks, rank=rank
    )
    for case in cases:
        torch.manual_seed(0)
        case(device)
    distributed.barrier()
    distributed.destroy_process_group()


def run_on_ranks(ranks, backend, device, folder, cases):
    """All the cases share the processes, which are slow to start."""
    arguments = (ranks, backend, device, folder / "store", cases)
    # A fork shares the imports, but CUDA does not survive one.
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    multiprocessing.start_processes(_main, arguments, ranks, start_method=method)
