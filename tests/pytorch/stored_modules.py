"""The module that tests/fixtures/module/version-1-text.lap was made from."""

import torch


class Shifted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature, self.ceiling, self.special, self.most_rows = (
            torch.nn.Linear(4, 3),
            2.0,
            50.0,
            7,
            90,
        )
        self.load_state_dict({"layer.weight": torch.arange(12.0).view(3, 4) / 8 - 0.6, "layer.bias": torch.ones(3)})
        self.register_buffer("mean", torch.arange(4.0).exp() / 9, persistent=False)

    def forward(self, x, ids, prompt):
        y = self.layer(x.clamp(max=self.ceiling) - self.mean) / self.temperature + (ids == self.special)[:, None]
        return {"y": y * 2 if x.shape[0] > self.most_rows else y, "title": prompt.upper(), "unit": "metres"}
