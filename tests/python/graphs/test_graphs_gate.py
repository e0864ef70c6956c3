"""A capture and other threads' ordinary calls never overlap."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from replays import image, twins

from ridgeline._graphs import gate
from ridgeline._graphs.replayer import Replayer


@pytest.fixture
def start(device, monkeypatch):
    """Calls a model in another thread."""
    monkeypatch.setattr(gate, "_CALL_SECONDS", 30)
    monkeypatch.setattr(gate, "_CAPTURE_SECONDS", 30)
    with ThreadPoolExecutor(2) as pool:
        yield lambda model, *args: pool.submit(torch.no_grad()(model), image(device), *args)


def test_a_capture_waits_for_a_call(device, start):
    begun, order = Event(), []

    def finish(_, y, is_slow):
        if is_slow:
            begun.set(), time.sleep(0.1)
        order.append(is_slow)
        return y

    _, fast = twins(device, finish)
    x = image(device)
    fast(x, False)
    start(fast, True)
    assert begun.wait(10)
    fast(x, False)
    assert order == [False, True, False, False]


def test_calls_wait_for_a_capture_and_hold_none_up(device, start):
    _, fast = twins(device, lambda _, y, by: y)
    with gate.closed(Replayer.call):
        calls = [start(fast, by) for by in (1, [1])]  # with an outline, and without
        time.sleep(0.1)
        with gate.closed(Replayer.call):
            assert not any(call.done() for call in calls)
    assert [call.result(10).shape for call in calls] == [(2, 4)] * 2
