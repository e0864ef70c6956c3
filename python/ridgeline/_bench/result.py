import dataclasses
from typing import Protocol

import torch

OURS, EAGER, COMPILED = "ridgeline", "eager", "torch.compile"


@dataclasses.dataclass
class Result:
    name: str
    table: str
    """The title of the table that it goes in, with the unit."""
    times: dict[str, dict[str, float]]
    """By implementation, then by phase. The last phase is the one that is compared."""
    stream: float | None = None
    """The time of one elementwise kernel over the same tensor."""
    without: dict[str, float] | None = None
    """By phase, the times with the measured layers taken out."""
    extras: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    """Figures other than times: by heading, then by implementation."""
    by_peer: bool = False
    """Whether each peer gets a speed-up of its own."""
    ratios: dict[str, float] = dataclasses.field(default_factory=dict)
    """By heading, what the table shows in place of speed-ups."""
    setup: dict[str, object] = dataclasses.field(default_factory=dict)

    def headline(self, implementation: str) -> float:
        return list(self.times[implementation].values())[-1]

    def speedups(self) -> dict[str, float]:
        peers = (name for name in self.times if name != OURS)
        return {name: self.headline(name) / self.headline(OURS) for name in peers}

    def speedup(self) -> float:
        """Over the fastest peer."""
        return min(self.speedups().values())


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    def compile_peer(self, device: torch.device) -> None:
        """Fills torch.compile's cache on disk."""

    def measure(self, device: torch.device, with_compile: bool) -> Result: ...
