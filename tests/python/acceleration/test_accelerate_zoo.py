"""Many real architectures: the same results, and the counts that the manual gives."""

import copy
import re
from pathlib import Path

import pytest
import torch

import ridgeline
from model_checks import absorbed_biases, assert_same_results, count_fused, run_step
from ridgeline._bench.zoo import ARCHITECTURES

MANUAL = (Path(__file__).parents[3] / "docs" / "accelerate.md").read_text(encoding="utf-8")
# Norms, swapped, fused, and biases taken.
COUNTS = {
    f"zoo-{package}-{title}": tuple(map(int, re.findall(r"\d+", numbers)))
    for package, title, numbers in re.findall(
        r"^\| (\w+) \| `(\w+)` ((?:\| \d+ ){4})", MANUAL, re.M
    )
}

pytestmark = pytest.mark.usefixtures("any_size")
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda a: a.name)


def build(architecture, device):
    """The model and its inputs, in float64."""
    pytest.importorskip(architecture.package)
    plain = architecture.model().to(device, torch.float64)
    with torch.no_grad():  # a zero, as a bias or as a block's last scale, would hide a fault
        for parameter in plain.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    if hasattr(plain, "feature_extractor"):  # it would refuse an input that has a history
        plain.feature_extractor._requires_grad = False
    sizes = [min(size, architecture.small_side) for size in architecture.shape]
    x = torch.randn(2, *sizes, dtype=torch.float64, device=device)
    return plain, (x, *architecture.conditioning(x))


@pytest.mark.usefixtures("exact_hardswish")
@every_architecture
def test_results_and_counts(device, architecture):
    plain, inputs = build(architecture, device)
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    assert_same_results(plain, fast, *inputs)

    norms, swapped = map(int, re.match(r"(\d+) norms: (\d+)", ridgeline.explain(fast)).groups())
    found = (norms, swapped, count_fused(fast)[0], len(absorbed_biases(fast)))
    assert found == COUNTS[architecture.name]
    assert swapped == (0 if architecture.title == "Bit" else norms)


def distance(found, exact):
    found, exact = (torch.cat([t.flatten() for t in ts if t is not None]) for ts in (found, exact))
    return ((found - exact).norm() / exact.norm()).item()


# The kernels that take one launch have no float64 form.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "channels_last"), [(torch.float16, False), (torch.bfloat16, True)]
)
@every_architecture
def test_16_bits_are_as_close_to_float64_as_pytorchs(architecture, dtype, channels_last):
    exact, inputs = build(architecture, "cuda")
    for module in exact.modules():  # dropout's mask depends on the dtype and the layout
        module.training = "Norm" in type(module).__name__ and not list(module.children())
    plain = copy.deepcopy(exact).float()
    fast = ridgeline.accelerate(
        copy.deepcopy(plain), memory_format=torch.channels_last if channels_last else None
    )
    reference = run_step(exact, inputs)
    with torch.autocast("cuda", dtype):
        theirs, ours = (run_step(model, [x.float() for x in inputs]) for model in (plain, fast))
    for part in (0, 2):  # outputs and gradients
        assert distance(ours[part], reference[part]) < 2 * distance(theirs[part], reference[part])


def test_the_manual_lists_every_architecture():
    assert list(COUNTS) == [architecture.name for architecture in ARCHITECTURES]
    assert len(COUNTS) >= 25
