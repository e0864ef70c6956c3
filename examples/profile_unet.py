"""Finds the slow lines of a 3D U-Net's training step. An argument names an HTML file to write."""

import sys

import torch
from torch import Tensor, nn

from ridgeline.profiler import LineProfile


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, width, 3, stride, padding=1)
        self.norm = nn.InstanceNorm3d(width, affine=True)
        self.act = nn.LeakyReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        x = self.norm(x)
        return self.act(x)


class Detour(nn.Module):
    """Down to the coarser levels, and back up to join the skip connection."""

    def __init__(self, fine: int, coarse: int, *coarser: int) -> None:
        super().__init__()
        deeper = [Detour(coarse, *coarser)] if coarser else []
        self.down = nn.Sequential(Block(fine, coarse, 2), Block(coarse, coarse), *deeper)
        self.up = nn.ConvTranspose3d(coarse, fine, 2, 2)
        self.join = nn.Sequential(Block(2 * fine, fine), Block(fine, fine))

    def forward(self, x: Tensor) -> Tensor:
        deep = self.up(self.down(x))
        x = torch.cat([deep, x], 1)
        return self.join(x)


def main() -> None:
    device, side = ("cuda", 128) if torch.cuda.is_available() else ("cpu", 32)
    widths = (32, 64, 128, 256, 320, 320) if device == "cuda" else (8, 16, 32)
    stem = Block(4, widths[0]), Block(widths[0], widths[0])
    model = nn.Sequential(*stem, Detour(*widths), nn.Conv3d(widths[0], 4, 1)).to(device)
    images = torch.randn(2, 4, side, side, side, device=device)

    def step() -> None:
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            scores = model(images)
        scores.float().square().mean().backward()

    step()  # the first is mostly set-up
    with LineProfile() as profile:
        step()
    profile.dump()
    if len(sys.argv) > 1:
        profile.save_html(sys.argv[1])


if __name__ == "__main__":
    main()
