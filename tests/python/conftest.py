import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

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
]


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def exact_and_seeded():
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param(None, id="cpu"),
        *(pytest.param(plan, marks=pytest.mark.gpu, id=f"cuda:{plan}") for plan in GPU_PLANS),
    ]
)
def planned_device(request, monkeypatch):
    """The CPU, and the GPU with each plan forced in turn."""
    if request.param is None:
        return "cpu"
    monkeypatch.setenv("RIDGELINE_PLAN", request.param)
    return "cuda"
