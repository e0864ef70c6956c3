"""Opens the pickles of release 0.1.0, in which a swapped norm had a class of Ridgeline's."""

from typing import Any

from torch import nn

from ridgeline._accelerate import install, stock


def set_state(norm: Any, state: dict[str, Any]) -> None:
    accelerated = state.pop("_sightings", None) is not None
    if (original := state.pop("_ridgeline_swapped_from", None)) is not None:
        norm.__class__ = original
        norm.__setstate__(state)
    else:
        nn.Module.__setstate__(norm, state)
    if accelerated:
        stock.learn()
        install.install(norm, ["forward"])


class _Swapped(nn.Module):
    __setstate__ = set_state


def _new_swapped(kind: type) -> object:
    """Pickles name this function, so it must keep its name and place."""
    return object.__new__(_Swapped)
