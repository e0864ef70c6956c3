"""Whole models that a release saved with `torch.save` open in every later one."""

from pathlib import Path

import pytest
import torch

import ridgeline
from model_checks import count_fused

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize(
    ("name", "fused"),
    [("accelerated-model-1", 9), ("accelerated-timm-1", 5), ("sparse-model-1", 0)],
)
def test_a_released_pickle_runs_trains_and_is_restored(name, fused):
    if "timm" in name:
        pytest.importorskip("timm")
    stored = torch.load(SAMPLES / f"{name}.pt", weights_only=False)
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(model.state_dict(), stored["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(model(x), stored["output"])
    assert count_fused(model)[0] == fused
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    torch.testing.assert_close(ridgeline.restore(model)(x), stored["output"])
