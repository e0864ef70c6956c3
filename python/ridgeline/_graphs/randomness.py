"""Watches the random generators, which a replay must leave as an ordinary call would."""

import contextlib
import pickle
import random
import sys
from collections.abc import Collection, Iterator

import torch

from ridgeline._graphs.values import UnreplayableError

DRAWS_ON_HOST = "it draws random numbers on the host"


def python_states(objects: Collection[object]) -> bytes:
    """Of Python's and NumPy's generators: the global ones, and those among the objects."""
    states: list[object] = [random.getstate()]
    states += [each.getstate() for each in objects if type(each) is random.Random]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        states += [each for each in objects if type(each) in (numpy.Generator, numpy.RandomState)]
        states.append(numpy.get_state(legacy=False))
    return pickle.dumps(states)


class Progress:
    """Where one of PyTorch's generators stood before a call, and after it."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._before = self._after = generator.get_state()

    def end(self) -> None:
        self._after = self._generator.get_state()

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """For a trial replay, which gets that call's numbers again and so uses none up."""
        now = self._generator.get_state()
        self._generator.set_state(self._before)
        try:
            yield
            if not torch.equal(self._generator.get_state(), self._after):
                raise UnreplayableError("it seeds or rewinds a random generator")
        finally:
            self._generator.set_state(now)
