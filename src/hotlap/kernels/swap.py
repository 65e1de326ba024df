"""Putting `linear` into a module, for `tune`'s recipe."""

from typing import Any

from hotlap.errors import import_extra


def why_unavailable(device: Any) -> str | None:
    """Why `linear` would leave every shape to torch on this device, or None if it would not."""
    from hotlap.kernels.dispatch import unavailable_because

    return unavailable_because(import_extra("torch", "torch").device(device))


def swap_linears(module: Any) -> int:
    """Make the module's eligible `nn.Linear` layers call `linear`, in place, and return how many there were.

    Only the layers' class changes, so parameters, weight tying, hooks and state_dict keys stay as they are.
    """
    from hotlap.kernels.dispatch import Linear, is_eligible, torch

    layers = [layer for layer in module.modules() if type(layer) is torch.nn.Linear and is_eligible(layer.weight)]
    for layer in layers:
        layer.__class__ = Linear
    return len(layers)
