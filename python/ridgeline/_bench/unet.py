"""A 3D U-Net shaped like nnU-Net's default, in plain PyTorch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

WIDTHS = (32, 64, 128, 256, 320, 320)
MODALITIES, CLASSES = 4, 4


def _stage(inputs: int, width: int, stride: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels, step in ((inputs, stride), (width, 1)):
        layers += [
            nn.Conv3d(channels, width, 3, step, padding=1),
            nn.InstanceNorm3d(width, affine=True),
            nn.LeakyReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self, widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.stem = _stage(MODALITIES, widths[0], 1)
        self.down = nn.ModuleList(_stage(fine, coarse, 2) for fine, coarse in steps)
        steps.reverse()
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in steps)
        self.join = nn.ModuleList(_stage(2 * fine, fine, 1) for fine, _ in steps)
        self.head = nn.Conv3d(widths[0], CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        skips = []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        for up, stage in zip(self.up, self.join, strict=True):
            x = stage(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def batch(side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Two random volumes, each voxel labelled with its brightest modality."""
    images = torch.randn(2, MODALITIES, side, side, side, device=device)
    return images, images.argmax(1)
