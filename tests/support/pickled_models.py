"""The classes that the pickles in tests/python/samples name. They must keep this place."""

from torch import nn


class Defaults(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4, eps=1e-3)


class Whole(nn.Module):
    """`parts` holds a stack of layers for each number of spatial axes."""

    def forward(self, x):
        y = self.parts["1"](x.flatten(2)).reshape(x.shape)
        y = self.parts["3"](y.unsqueeze(2)).squeeze(2)
        return self.block(self.parts["2"](y))

    def block(self, x):
        return self.act(self.norm(self.conv(x)) + x)
