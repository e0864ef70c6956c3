"""Whole models that a release saved with `torch.save` open in every later one."""

import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

import ridgeline
from model_checks import count_fused

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("accelerated-model-1", 9),
        ("accelerated-timm-1", 5),
        ("accelerated-formulas-1", 2),
        ("sparse-model-1", 0),
    ],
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


def test_a_new_pickle_names_little_of_ours():
    names = set()
    for sample in ("accelerated-model-1", "accelerated-formulas-1", "sparse-model-1"):
        stored, file = torch.load(SAMPLES / f"{sample}.pt", weights_only=False), io.BytesIO()
        stored["model"](stored["input"])
        torch.save(stored["model"], file)
        operations = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
        names |= {name for code, name, _ in operations if code.name == "GLOBAL"}
        file.seek(0)
        again = torch.load(file, weights_only=False)
        torch.testing.assert_close(again(stored["input"]), stored["output"])
    private = {name.replace(" ", ".") for name in names if name.startswith("ridgeline._")}
    manual = (SAMPLES.parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    assert private
    assert [name for name in sorted(private) if f"`{name}`" not in manual] == []
