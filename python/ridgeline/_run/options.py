"""The command's flags reach every process of the program in its environment."""

import json
import os
from typing import NamedTuple

VARIABLE = "RIDGELINE_RUN"


class Options(NamedTuple):
    channels_last: bool
    graphs: bool
    explain: bool
    pid: int
    """Of the process that the command became."""

    def export(self) -> None:
        os.environ[VARIABLE] = json.dumps(self)


def inherited() -> Options | None:
    return Options(*json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
