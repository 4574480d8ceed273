"""A PyTorch network of a kind that we do not ship, with all that a careless bridge would break."""

import torch
from torch import nn


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = 0.5
        self.conv, self.norm = nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(3 * 16, 3)

    def forward(self, images):

        x = nn.functional.glu(self.norm(self.conv(images - self.shift)), dim=1)
        return self.head(self.drop(x.view(x.shape[0], -1)))


def build():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Gated()
