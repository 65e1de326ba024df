"""Linear layers that multiply in fp8, on Hopper and later GPUs."""

import torch

FP8 = torch.float8_e4m3fn
LEAST_FEATURES = 256  # below this, quantising the input costs more than the product saves
_ALIGNMENT = 16  # what cuBLASLt asks of both sizes


def _quantized(tensor: torch.Tensor, peak: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(FP8).max
    scale = peak.float().clamp(min=1e-12) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(FP8), scale


class Fp8Linear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        # The original weight stays, for a parent that reads it instead of calling the layer.
        self.weight, self.bias = layer.weight, layer.bias
        self.in_features, self.out_features = layer.in_features, layer.out_features
        # One scale for all weights: fp8 has an exponent of its own, so finer scales gain little.
        packed, scale = _quantized(layer.weight.detach(), layer.weight.detach().abs().amax())
        self.register_buffer("one", torch.ones_like(scale))
        self.register_buffer("packed", packed.contiguous())
        self.register_buffer("scale", scale)
        self.training = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # A scale for each row, so that none depends on the others in its batch. It is applied after the product,
        # since torch takes scales by row only for some GPUs and types.
        rows = input.reshape(-1, self.in_features).contiguous()
        rows, scales = _quantized(rows, rows.abs().amax(1, keepdim=True))
        # The second operand must be column-major, which the transpose of a row-major weight is.
        product = torch._scaled_mm(rows, self.packed.t(), self.one, self.scale, out_dtype=torch.float32) * scales
        product = product if self.bias is None else product + self.bias
        return product.to(input.dtype).reshape(*input.shape[:-1], self.out_features)


def suits_fp8(layer: torch.nn.Module) -> bool:
    return type(layer) is torch.nn.Linear and all(
        size >= LEAST_FEATURES and size % _ALIGNMENT == 0 for size in layer.weight.shape
    )


def swap_linears(module: torch.nn.Module) -> int:
    """Replace the half-precision linear layers that suit it, in place. Returns how many."""
    swapped = 0
    for parent in list(module.modules()):
        for name, layer in list(parent.named_children()):
            if (
                suits_fp8(layer)
                and layer.weight.element_size() == 2
                and not (layer._forward_pre_hooks or layer._forward_hooks)
            ):
                setattr(parent, name, Fp8Linear(layer))
                swapped += 1
    return swapped
