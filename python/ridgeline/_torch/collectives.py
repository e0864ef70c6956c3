"""How many multiprocessors the kernels leave to NCCL, unless the user says."""

import torch
from torch import distributed

from ridgeline._torch import internals

_NCCL_BLOCKS = 24
"""A collective takes a multiprocessor for each channel: usually 16 or 24 over NVLink."""


def uses_nccl(group: distributed.ProcessGroup) -> bool:
    return group.size() > 1 and "nccl" in distributed.get_backend_config(group)


def reserved_multiprocessors() -> int:
    """The binding asks whenever the number of process groups has changed."""
    if not any(map(uses_nccl, list(internals.process_groups()))):
        return 0
    # Small cards have no NVLink, and NCCL opens few channels there.
    return min(_NCCL_BLOCKS, torch.cuda.get_device_properties().multi_processor_count // 4)
