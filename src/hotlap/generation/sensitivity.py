"""What rounding each layer's weights adds to the divergence, from one backward pass for each sample.

For a small change d of the weights, the divergence is half the mean of (g·d)², where g is the gradient of the
log-likelihood of tokens drawn from the model's own predictions. Rounding errors are independent, so only g² counts.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from hotlap.generation.capture import PREFIX
from hotlap.generation.quality import Sample
from hotlap.native.kernels.groups import GROUP

_LARGEST_CODES = {"4-bit": 8, "8-bit": 127}


def divergences(model: Any, layers: dict[str, bool], samples: Sequence[Sample]) -> dict[str, dict[str, float]]:
    """For each layer and precision. `layers` says whether each one's weights are [columns, width], or the reverse.

    `model` is a private copy in float32.
    """
    weights = {name: model.get_parameter(name.removeprefix(PREFIX)) for name in layers}
    sums, predictions, random = dict.fromkeys(layers, 0.0), 0, torch.Generator().manual_seed(0)

    def add(name: str, weight: torch.Tensor) -> None:
        def in_groups(x: Any) -> torch.Tensor:
            x = x if layers[name] else x.T
            return torch.nn.functional.pad(x, (0, -x.shape[1] % GROUP)).reshape(-1, GROUP)

        sums[name] += float(in_groups(weight.grad).square().sum(1) @ in_groups(weight.detach()).abs().amax(1).square())
        weight.grad = None  # one layer's is in memory at a time

    model.requires_grad_(False)
    hooks = [x.requires_grad_().register_post_accumulate_grad_hook(partial(add, name)) for name, x in weights.items()]
    # A table that is tied to the last layer is not rounded where it is looked up.
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    hooks += [each.register_forward_hook(lambda *call: call[-1].detach()) for each in tables]
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for sample in samples:
                likelihoods = sample.logits_of(model).flatten(0, 1).log_softmax(-1)
                drawn = torch.multinomial(likelihoods.detach().exp(), 1, generator=random)
                likelihoods.gather(1, drawn).sum().backward()
                predictions += len(drawn)
    finally:
        for hook in hooks:
            hook.remove()
    # A rounding error is spread evenly over one step, so its variance is a twelfth of the step's square.
    return {
        name: {precision: total / code**2 / 12 / 2 / predictions for precision, code in _LARGEST_CODES.items()}
        for name, total in sums.items()
    }
