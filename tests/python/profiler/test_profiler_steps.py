"""Where steps end, and which of them count."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ridgeline
from profiles import MS, row, sources
from ridgeline.profiler import LineProfile

X = torch.ones(2, 4)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


def calls(report):
    return {layer.name: layer.calls for layer in report.layers if layer.model == "Sequential"}


def test_steps_by_hand_keep_to_their_bounds():
    with LineProfile(skip=2, steps=3) as profile:
        set_up = True
        for number in range(9):
            time.sleep(0.01 * (number == 0) + 0.002)
            profile.step()
        assert set_up
    report = profile.report()
    assert (report.steps, report.steady.steps, row(profile, "time.sleep").hits) == (3, 3, 3)
    assert sources(profile) == [
        "for number in range(9):",
        "time.sleep(0.01 * (number == 0) + 0.002)",
        "profile.step()",
    ]
    assert 6 * MS <= row(profile, "time.sleep").time_ns <= report.time_ns
    assert "A step takes" in report.dump_string()


def test_a_line_that_spans_steps_has_only_those_that_count():
    def loop():
        for pause in (0.2, 0.01, 0.01):
            time.sleep(pause)
            profile.step()

    with LineProfile(skip=1) as profile:
        loop()
    assert 20 * MS <= row(profile, "loop()").time_ns < 150 * MS


def test_warm_up_and_the_end_stay_in_the_totals_but_do_not_lead():
    with LineProfile() as profile:
        for number in range(6):
            if number < 2:
                time.sleep(0.15)  # compiling
            time.sleep(0.005)
            profile.step()
        time.sleep(0.1)  # saving
    report = profile.report()
    assert (report.steps, row(profile, "time.sleep(0.005)").hits) == (6, 6)
    assert report.time_ns > 400 * MS > 200 * MS > report.steady.time_ns
    hottest, outside = report.dump_string().split("Hottest lines")[1].split("Outside those steps")
    assert "time.sleep(0.005)" in hottest.splitlines()[2]
    assert "compiling" not in hottest
    assert outside.index("compiling") < outside.index("saving")


def test_sections_count_only_their_own_time():
    profile = LineProfile(skip=1, steps=2)
    for _ in range(5):
        with profile:
            time.sleep(0.005)
        time.sleep(0.05)
        profile.step()
    assert row(profile, "time.sleep(0.005)").hits == 2
    assert 10 * MS <= profile.report().time_ns < 50 * MS


@pytest.mark.parametrize("built_before", [False, True])
@pytest.mark.parametrize("bounds", [{}, {"skip": 1, "steps": 2}])
def test_with_an_optimiser_a_step_ends_at_its_step(model, built_before, bounds):
    optimiser = torch.optim.SGD(model.parameters()) if built_before else None
    with LineProfile(**bounds) as profile:
        optimiser = optimiser or torch.optim.SGD(model.parameters())
        for _ in range(4):
            for _ in range(3):
                model(X).sum().backward()
            optimiser.step()
    report, steps = profile.report(), bounds.get("steps", 4)
    assert (report.steps, calls(report)[""]) == (steps, 3 * steps)
    assert all(report.steady.parts[name] > 0 for name in ("forward", "backward", "optimiser"))


def test_without_one_it_ends_with_the_outermost_model(model):
    from torchvision.transforms import Normalize

    torch.optim.SGD(model.parameters())  # which is gone again
    normalise, second = Normalize(0, 1), nn.Linear(4, 4)
    images = torch.ones(12, 1, 2, 4)
    loader = DataLoader(images, 2, collate_fn=lambda batch: nn.Sequential(normalise)(batch[0]))
    with LineProfile(skip=1, steps=3) as profile:
        for batch in loader:
            nn.MSELoss()(second(model(normalise(normalise(batch)))), batch)
    report = profile.report()
    assert (report.steps, calls(report)) == (3, {"": 3, "0": 3, "1": 3, "2": 3})
    assert {layer.model: layer.calls for layer in report.layers if not layer.name} == {
        "Normalize": 6,
        "Sequential": 3,
        "Linear": 3,
        "MSELoss": 3,
    }


def test_of_two_optimisers_one_counts_and_a_later_one_takes_over(model):
    first, second = (torch.optim.SGD(layer.parameters()) for layer in model[::2])
    with LineProfile() as profile:
        for _ in range(3):
            first.step()
            second.step()
        for _ in range(2):
            second.step()
    assert profile.report().steps == 5


def test_threads_that_update_at_once_each_end_a_step(model):
    optimiser, both = torch.optim.SGD(model.parameters()), threading.Barrier(2, timeout=60)
    with LineProfile() as profile, ThreadPoolExecutor(2) as pool:
        list(pool.map(optimiser.step, [both.wait] * 4))
    assert profile.report().steps == 4


def test_an_accelerated_forward_that_is_called_directly_ends_steps():
    model = ridgeline.accelerate(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    with LineProfile() as profile:
        for _ in range(3):
            model.forward(X)
    assert (profile.report().steps, calls(profile.report())) == (3, {"": 3, "0": 3, "1": 3})


def test_an_update_that_the_scaler_leaves_out_is_a_step(model):
    optimiser, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    with LineProfile() as profile:
        for factor in (1, float("inf"), 1):
            optimiser.zero_grad()
            scaler.scale(model(X).sum() * factor).backward()
            scaler.step(optimiser)
            scaler.update()
    assert profile.report().steps == 3


def test_a_closure_is_no_part_of_the_optimiser(model):
    optimiser = torch.optim.SGD(model.parameters())

    def closure():
        time.sleep(0.02)
        model(X).sum().backward()

    with LineProfile() as profile:
        for _ in range(3):
            optimiser.step(closure)
    report = profile.report()
    assert report.steady.parts["other"] > 0.7 * report.steady.time_ns
    assert (report.steps, report.findings) == (3, [])


def test_steps_by_hand_overrule_a_models_calls(model):
    gc.collect()
    with LineProfile(skip=1, steps=2) as profile:
        for _ in range(5):
            for _ in range(7):
                model(X)
            profile.step()
    assert (profile.report().steps, calls(profile.report())[""]) == (2, 14)


def test_a_call_that_raises_ends_no_step(model):
    with LineProfile() as profile:
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
        model(X)
    assert profile.report().steps == 1


@pytest.mark.parametrize(("steps", "message"), [(0, "No step ended"), (2, "Only 2 of 5 steps")])
def test_a_run_that_is_too_short_keeps_its_figures(steps, message):
    with LineProfile(skip=5) as profile:
        for _ in range(steps):
            profile.step()
    assert (profile.report().steps, row(profile, "for _").hits) == (0, steps + 1)
    assert message in profile.report().warnings[0]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("skip", -1, ValueError), ("steps", 0, ValueError), ("steps", 1.5, TypeError)],
)
def test_bad_bounds(name, value, error):
    with pytest.raises(error, match=name):
        LineProfile(**{name: value})
