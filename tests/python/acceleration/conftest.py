import pytest

from ridgeline._accelerate import chain, install
from ridgeline._norm import route


@pytest.fixture(params=["c++", "python"])
def runtime(request, monkeypatch):
    """Python states the rule, and serves `torch.compile`. C++ follows it in eager mode."""
    assert chain.EAGER is not chain
    if request.param == "python":
        monkeypatch.setattr(chain, "EAGER", chain)
        monkeypatch.setattr(install, "_entries", {})  # they keep the runtime that they were made for
        monkeypatch.setattr(route, "native", None)
