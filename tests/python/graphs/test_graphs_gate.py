"""A capture and other threads' ordinary calls never overlap."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from ridgeline._graphs import gate


@pytest.fixture
def start_call(monkeypatch):
    monkeypatch.setattr(gate, "_CALL_SECONDS", 30)
    monkeypatch.setattr(gate, "_CAPTURE_SECONDS", 30)
    with ThreadPoolExecutor(1) as pool:
        yield lambda work: pool.submit(gate.call, lambda *_: work(), None, (), {})


def test_a_capture_waits_for_a_call(start_call):
    begun, order = Event(), []
    start_call(lambda: (begun.set(), time.sleep(0.05), order.append("call")))
    assert begun.wait(10)
    with gate.closed():
        assert order == ["call"]


def test_a_call_waits_for_a_capture_and_holds_none_up(start_call):
    with gate.closed():
        call = start_call(lambda: "done")
        time.sleep(0.05)
        with gate.closed():
            assert not call.done()
    assert call.result(10) == "done"
