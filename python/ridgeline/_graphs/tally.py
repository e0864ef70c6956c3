"""What became of a model's calls, for `explain`."""

import collections
from collections.abc import Iterator


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


class Tally:
    def __init__(self) -> None:
        self.graphs = self.replays = 0
        self.reasons: dict[str, int] = collections.defaultdict(int)  # a Counter is slower

    def lines(self, subject: str) -> Iterator[str]:
        yield f"CUDA graphs of {subject}: {self.graphs} held, {_calls(self.replays)} replayed"
        for reason, count in collections.Counter(self.reasons).most_common():
            yield f"  {_calls(count)} not replayed: {reason}"
        if not self.reasons:
            yield "  no call yet, or only of its methods or under torch.compile"
