import pytest
import torch
from hypothesis import HealthCheck, settings

from ridgeline import functional
from ridgeline._accelerate import rules

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CPU_ISAS = ["baseline", "avx2", "avx512"]

# Every GPU strategy, also with the limits so low that small tensors need many blocks, and without
# the instructions that older cards lack.
GPU_PLANS = [
    "",
    "rows",
    "rows,row_reduce_packs=1,row_apply_packs=2,hopper=0",
    "rows,vectors=0",
    "columns",
    "columns,column_reduce_width=3,column_apply_width=2,column_apply_batches=1,hopper=0",
    "columns,vectors=0",
    "resident",
    "resident,resident_run_bytes=256,pipeline_tile_bytes=256",
    "resident,resident_run_bytes=1024,pipeline_tile_bytes=4096,pipeline_slack=0,hopper=0",
    "tile",
    "block",
    "held",
    "held,held_width=1,held_slots=4,held_round_percent=0",
]


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:  # opcheck raises its own, with the same text
        if "sparse layers need sm_80" in str(error):
            pytest.skip("needs sm_80")
        raise


@pytest.fixture(autouse=True)
def exact_and_seeded():
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def exact_hardswish(monkeypatch):
    """PyTorch's CUDA kernel rounds its 1/6 to float32, even for float64."""
    for name in ("hardswish", "hardswish_"):
        monkeypatch.setattr(torch._C._nn, name, lambda x: x * (x + 3).clamp(0, 6) / 6)


@pytest.fixture
def any_size(monkeypatch):
    """On a GPU, `accelerate` would leave a test's small layer norms to PyTorch."""
    monkeypatch.setattr(rules, "LEAST_ELEMENTS", 0)


def force(path, monkeypatch):
    device, _, choice = path.partition(":")
    monkeypatch.setenv("RIDGELINE_CPU_ISA" if device == "cpu" else "RIDGELINE_PLAN", choice)
    try:
        functional.group_norm(torch.ones(1, 1, 1), 1)
    except ValueError as error:
        if "goes no further" not in str(error):
            raise
        pytest.skip(f"needs {choice}")
    return device


def paths(gpu_plans):
    on_gpu = [pytest.param(f"cuda:{plan}", marks=pytest.mark.gpu) for plan in gpu_plans]
    return [*(f"cpu:{isa}" for isa in CPU_ISAS), *on_gpu]


@pytest.fixture(params=paths([]))
def every_isa(request, monkeypatch):
    force(request.param, monkeypatch)


@pytest.fixture(params=paths([""]))
def isa_device(request, monkeypatch):
    """The CPU with each instruction set forced in turn, and the GPU."""
    return force(request.param, monkeypatch)


@pytest.fixture(params=paths(GPU_PLANS))
def planned_device(request, monkeypatch):
    """The same, and the GPU with each plan."""
    return force(request.param, monkeypatch)
