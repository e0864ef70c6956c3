"""`ridgeline demo`."""

import copy
import statistics

from ridgeline._accelerate import accelerate, explain

import torch  # isort: skip  (after the binding, which explains a missing PyTorch)

from ridgeline._bench import timing, unet
from ridgeline._bench.models import Trainer
from ridgeline._progress import with_progress

_WARM_UP, _STEPS = 2, 5
_FULL_SIZE_BYTES = 16 << 30


def run() -> None:
    device = timing.default_device()
    widths: tuple[int, ...]
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        roomy = torch.cuda.mem_get_info()[0] >= _FULL_SIZE_BYTES
        side, widths = (128, unet.WIDTHS) if roomy else (64, unet.WIDTHS[:5])
    else:
        side, widths = 48, (16, 32, 64)
    torch.manual_seed(0)
    images, labels = unet.batch(side, device)
    plain = unet.UNet3d(widths).to(device)
    fast = accelerate(copy.deepcopy(plain), memory_format=torch.channels_last_3d)
    trainers = {
        "PyTorch": Trainer(plain, images, labels),
        "Ridgeline": Trainer(fast, images.to(memory_format=torch.channels_last_3d), labels),
    }

    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    difference = magnitude = 0.0
    for _ in with_progress(range(_WARM_UP + _STEPS), lambda step: "training"):
        for name, trainer in trainers.items():
            seconds[name].append(timing.wall_seconds(trainer.step, device))
        theirs, ours = (trainer.output.float() for trainer in trainers.values())
        difference = max(difference, (theirs - ours).abs().max().item())
        magnitude = max(magnitude, theirs.abs().max().item())

    before, after = (statistics.median(times[_WARM_UP:]) * 1e3 for times in seconds.values())
    print(f"3D U-Net, input {tuple(images.shape)}, on {timing.device_name(device)}")
    print(explain(fast).splitlines()[0])
    print(f"PyTorch    {before:8.1f} ms a step")
    print(f"Ridgeline  {after:8.1f} ms a step (channels-last), {before / after:.2f}x")
    print(f"Largest difference in the outputs: {difference:.1e}, of values up to {magnitude:.1f}")
