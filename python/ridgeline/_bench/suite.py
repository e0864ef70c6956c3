"""All workloads, sized for a device."""

import concurrent.futures
import importlib.util
import multiprocessing
import os
import re
import sys

import torch

from ridgeline._bench import (
    crowded,
    decoding,
    host,
    masks,
    models,
    modern,
    norms,
    profiler,
    replay,
    row_norms,
    run,
    scaling,
    sparse,
    synchronised,
    weight_norms,
    xla,
    zoo,
)
from ridgeline._bench.result import Workload

_WORKER_BYTES = 6 << 30
_NEEDS = {
    "torchvision": r"^(?!zoo|graphs-timm).*resnet\d\d|torchvision",
    "transformers": "hifigan|transformers",
    "timm": "model-efficientnet|timm",
    "monai": "model-dynunet|monai",
    "diffusers": "model-vae|diffusers",
    "jax": "^jax-",
    "line_profiler": "profiler-lines",
}


def workloads(device: torch.device) -> list[Workload]:
    found: list[Workload] = [
        *norms.workloads(device),
        *masks.workloads(device),
        *crowded.workloads(device),
        *row_norms.workloads(device),
        *host.WORKLOADS,
    ]
    found += [*weight_norms.workloads(device), *scaling.workloads(device)]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        print("Skipping the sparse workloads, which need sm_80.", file=sys.stderr)
    else:
        found += [*sparse.workloads(device), *decoding.WORKLOADS]
    found += [*profiler.WORKLOADS, *xla.workloads(device), *synchronised.workloads(device)]
    found += [*replay.workloads(device), *run.WORKLOADS]
    found += [*zoo.ARCHITECTURES, *modern.workloads(device), *models.WORKLOADS]
    for package, pattern in _NEEDS.items():
        if importlib.util.find_spec(package) is None:
            for workload in [w for w in found if re.search(pattern, w.name)]:
                print(f"Skipping {workload.name}, which needs {package}.", file=sys.stderr)
                found.remove(workload)
    return found


def _compile_peer(workload: Workload, device: torch.device) -> None:
    torch._inductor.config.compile_threads = 1
    workload.compile_peer(device)


def compile_ahead(chosen: list[Workload], device: torch.device) -> None:
    """Compiles the peers side by side. Nothing is timed until they have all finished."""
    if device.type != "cuda":
        return
    workers = min(
        len(chosen), (os.cpu_count() or 1) - 2, torch.cuda.mem_get_info()[0] // _WORKER_BYTES
    )
    if workers < 2:
        return
    print(f"Compiling the torch.compile peers on {workers} processes.", file=sys.stderr)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        # The slowest are listed last. One that fails here is compiled again when it is measured.
        for workload in reversed(chosen):
            pool.submit(_compile_peer, workload, device)
