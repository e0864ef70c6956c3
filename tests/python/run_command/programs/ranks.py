"""Trains under DDP, in the ranks that torchrun or this script starts."""

import os
import sys

import torch
from networks import Network, is_accelerated, train
from torch import distributed, multiprocessing, nn


def main(rank, store, model):
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    train(nn.parallel.DistributedDataParallel(model))
    assert is_accelerated(model)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    start, store = sys.argv[1:]
    if start == "torchrun":
        main(int(os.environ["RANK"]), store, Network())
    else:
        multiprocessing.start_processes(main, (store, Network()), 2, start_method=start)
