"""A capture and other threads' ordinary calls never overlap."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from ridgeline._graphs import gate


def test_a_capture_that_starts_as_a_call_signs_in(monkeypatch):
    arrived, closed, order = Event(), Event(), []

    class Late(list):
        def append(self, thread):
            arrived.set()
            assert closed.wait(10)
            super().append(thread)

    monkeypatch.setattr(gate, "_calling", Late())
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(gate.call, lambda *_: order.append("call"), None, (), {})
        assert arrived.wait(10)
        with gate.closed():
            closed.set()
            time.sleep(0.05)
            order.append("capture")
        call.result()
    assert order == ["capture", "call"]
    assert not gate._calling
