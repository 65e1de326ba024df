"""Teaching Inductor about cuDNN's fused convolutions, whose results' shapes torch cannot tell without running them."""

import functools
from typing import Any

import torch


def _result(x: torch.Tensor, weight: torch.Tensor, *others: Any) -> torch.Tensor:
    stride, padding = others[-4:-2]
    sizes = [(x.shape[at + 2] + 2 * padding[at] - weight.shape[at + 2]) // stride[at] + 1 for at in range(2)]
    return x.new_empty((x.shape[0], *sizes, weight.shape[0])).permute(0, 3, 1, 2)


@functools.cache  # a registration lasts as long as its library does
def register() -> Any:
    from torch._inductor import lowering

    library = torch.library.Library("aten", "IMPL")
    for name in ("cudnn_convolution_relu", "cudnn_convolution_add_relu"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            library.impl(name, _result, "Meta")
        # The result's layout follows the inputs', so Inductor may not choose theirs.
        lowering.make_fallback(getattr(torch.ops.aten, name).default, lowering.constrain_to_fx_strides, warn=False)
    return library
