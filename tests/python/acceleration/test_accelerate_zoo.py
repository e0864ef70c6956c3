"""Many real architectures: the same results, and the counts that the manual gives."""

import copy
import re
from pathlib import Path

import pytest
import torch

import ridgeline
from model_checks import absorbed_biases, assert_same_results, count_fused
from ridgeline._bench.zoo import ARCHITECTURES

MANUAL = (Path(__file__).parents[3] / "docs" / "accelerate.md").read_text(encoding="utf-8")
# Norms, swapped, fused, and biases taken.
COUNTS = {
    f"zoo-{package}-{title}": tuple(map(int, re.findall(r"\d+", numbers)))
    for package, title, numbers in re.findall(
        r"^\| (\w+) \| `(\w+)` ((?:\| \d+ ){4})", MANUAL, re.M
    )
}


@pytest.mark.usefixtures("exact_hardswish")
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda each: each.name)
def test_results_and_counts(device, architecture):
    pytest.importorskip(architecture.package)
    plain = architecture.model().to(device, torch.float64)
    with torch.no_grad():  # a zero, as a bias or as a block's last scale, would hide a fault
        for parameter in plain.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    if hasattr(plain, "feature_extractor"):  # it would refuse an input that has a history
        plain.feature_extractor._requires_grad = False
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    sizes = [min(size, architecture.small_side) for size in architecture.shape]
    x = torch.randn(2, *sizes, dtype=torch.float64, device=device)
    assert_same_results(plain, fast, x, *architecture.conditioning(x))

    norms, swapped = map(int, re.match(r"(\d+) norms: (\d+)", ridgeline.explain(fast)).groups())
    found = (norms, swapped, count_fused(fast)[0], len(absorbed_biases(fast)))
    assert found == COUNTS[architecture.name]


def test_nearly_all_norms_are_swapped():
    assert list(COUNTS) == [architecture.name for architecture in ARCHITECTURES]
    norms, swapped, *_ = map(sum, zip(*COUNTS.values(), strict=True))
    assert len(COUNTS) >= 25
    assert swapped >= 0.95 * norms
