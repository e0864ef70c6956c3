"""Whether a saved model remembers that it was accelerated."""

from torch import nn

from ridgeline._torch import internals

is_plain = False
"""`ridgeline run` sets this: its program does not know Ridgeline, so its files must not need it."""


def await_next_call(module: nn.Module) -> None:
    """For a module that has been made plain. `ridgeline run` then accelerates it again."""
    if vars(module).get(internals.COMPILED_CALL) is None:
        vars(module).pop(internals.COMPILED_CALL, None)
