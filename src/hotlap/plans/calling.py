"""What calling a model, and not its `run`, gives back."""

import sys
from typing import Any

import numpy as np

from hotlap.model.signature import Feed


def like_the_inputs(outputs: list[Any], feed: Feed) -> Any:
    """One output gives one, several a tuple; tensors in give tensors out."""
    if torch := sys.modules.get("torch"):
        for value in feed.values():
            if isinstance(value, torch.Tensor):
                outputs = [_as_tensor(torch, output, value.device) for output in outputs]
                break
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _as_tensor(torch: Any, output: Any, device: Any) -> Any:
    if not isinstance(output, np.ndarray) or output.dtype.kind == "O":
        return output
    if output.dtype.name == "bfloat16":
        return torch.from_numpy(output.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(output).to(device)
