"""A module's weights, by the names that its graphs give them."""

import numpy as np
import torch

from hotlap.generation.capture import PREFIX


class ModuleWeights:
    def __init__(self, model: torch.nn.Module) -> None:
        named = model.named_parameters(remove_duplicate=False)
        self.tensors = {PREFIX + name: each for name, each in named if each.ndim > 1}

    def whole(self, name: str) -> np.ndarray:
        return self.tensors[name].detach().float().numpy()

    def rows(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Read where they are, so that a table is never held a second time, and never rounded."""
        return torch.embedding(self.tensors[name].detach(), torch.from_numpy(indices)).float().numpy()
