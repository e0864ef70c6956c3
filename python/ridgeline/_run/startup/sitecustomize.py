"""Python imports this as it starts, since `ridgeline run` puts its folder first on PYTHONPATH."""

import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)  # the system's or the user's, which this one hid

    if importlib.util.find_spec("ridgeline") is not None:
        importlib.import_module("ridgeline._run.process").start()
    elif importlib.util.find_spec("torch") is not None:
        print(f"ridgeline run: {sys.executable} has no Ridgeline installed", file=sys.stderr)


_start()
