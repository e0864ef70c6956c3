"""A training script under `ridgeline run`, beside the same one calling `accelerate` itself."""

import contextlib
import functools
import subprocess
import sys
from typing import Any

import torch

from ridgeline._bench import timing
from ridgeline._bench.result import OURS, Result

BY_HAND = "accelerate by hand"
_PROCESSES, _TURNS, _STEPS = 3, 20, 3
"""Two processes of one script differ by a few percent, so each way gets several."""

_SCRIPT = f"""
import sys, torch, torchvision
device, by_hand = sys.argv[1], sys.argv[2:]
model = torchvision.models.resnet18().to(device)
if by_hand:
    import ridgeline
    ridgeline.accelerate(model)
optimiser = torch.optim.SGD(model.parameters(), 1e-3)
images = torch.randn(2, 3, 64, 64, device=device)
for _ in sys.stdin:
    for _ in range({_STEPS}):
        optimiser.zero_grad()
        loss = model(images).square().mean()
        loss.backward()
        optimiser.step()
    print(loss.item(), flush=True)
"""


def _take_steps(process: subprocess.Popen[Any]) -> None:
    assert process.stdin is not None
    assert process.stdout is not None
    process.stdin.write(b"\n")
    if not process.stdout.readline():
        raise RuntimeError(f"the script ended with status {process.wait()}")


class Script:
    """The host limits its step, so any cost of the command shows."""

    name = "run-resnet18"

    def compile_peer(self, device: torch.device) -> None:
        """It has no compiled peer."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        script = [sys.executable, "-c", _SCRIPT, str(device)]
        commands = {
            OURS: [sys.executable, "-m", "ridgeline", "run", *script],
            BY_HAND: [*script, "by hand"],
        }
        start = functools.partial(
            subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        with contextlib.ExitStack() as processes:
            work = {
                (name, number): functools.partial(_take_steps, processes.enter_context(start(line)))
                for number in range(_PROCESSES)
                for name, line in commands.items()
            }
            timing.seconds_in_turns(work, 2, torch.device("cpu"), 1)
            seconds = timing.seconds_in_turns(work, _TURNS, torch.device("cpu"), 2)
        steps = {
            name: sum(seconds[name, n] for n in range(_PROCESSES)) / _PROCESSES / _STEPS * 1e3
            for name in commands
        }
        times = {name: {"step": time} for name, time in steps.items()}
        ratios = {"time under the command": steps[OURS] / steps[BY_HAND]}
        return Result(self.name, "A script's step, ms", times, ratios=ratios)


WORKLOADS = [Script()]
