import weakref

import pytest

from ridgeline._accelerate import chain, install
from ridgeline._norm import route
from ridgeline._row_norm import route as row_route


@pytest.fixture(params=["c++", "python"])
def runtime(request, monkeypatch):
    """Python states the rule, and serves `torch.compile`. C++ follows it in eager mode."""
    assert chain.EAGER is not chain
    if request.param == "python":
        monkeypatch.setattr(chain, "EAGER", chain)
        # An entry keeps the runtime that it was made for.
        monkeypatch.setattr(install, "_entries", weakref.WeakValueDictionary())
        monkeypatch.setattr(route, "native", None)
        monkeypatch.setattr(row_route, "native", None)
