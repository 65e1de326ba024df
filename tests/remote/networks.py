"""Modules to lower."""

import torch


class Scorer(torch.nn.Module):
    """Inputs of three types, and more than ten outputs, whose files sort in another order by name."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
        self.table = torch.nn.Embedding(10, 4)

    def forward(self, image, ids, keep):
        scores = self.norm(self.convolution(image)).mean((2, 3)) + self.table(ids).sum(1)
        return {"scores": scores, "best": scores.argmax(1), "dropped": ~keep, "steps": [ids + n for n in range(9)]}


class Windowed(torch.nn.Linear):
    """An export of it holds only up to 100,000 steps."""

    def __init__(self):
        super().__init__(8, 4)

    def forward(self, x):
        return super().forward(x if x.shape[1] <= 100_000 else -x)


def classifier():
    layers = [torch.nn.Conv2d(3, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 3)]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(32 * 8 * 8, 10)).eval()


def scorer():
    return Scorer().eval()
