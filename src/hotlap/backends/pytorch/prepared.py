"""A module after a recipe's changes, as a function from the source's flat inputs to its flat outputs."""

import contextlib
from collections.abc import Collection

import torch

from hotlap.backends.pytorch import fp8
from hotlap.backends.pytorch.options import Options
from hotlap.backends.pytorch.precision import DTYPES, to_half
from hotlap.errors import DeviceError
from hotlap.model.pytorch.indices import StrictIndices
from hotlap.model.pytorch.interface import FlatModule, Interface, Tensors
from hotlap.model.pytorch.isolation import private_copy
from hotlap.model.pytorch.tensors import written_back


class Prepared(FlatModule):
    """It converts at both ends, so that a compiler or a CUDA graph takes the conversions in too."""

    def __init__(
        self,
        module: torch.nn.Module,
        interface: Interface,
        options: Options,
        input_dtype: torch.dtype | None,
        copy_inputs: bool,
    ) -> None:
        super().__init__(module, interface, copy_inputs)
        self.input_dtype, self.channels_last = input_dtype, options.channels_last
        self.compiled = options.compiler is not None
        self.autocast = (torch.device(options.device).type, DTYPES[options.precision]) if options.autocast else None
        self.output_dtypes = tuple(getattr(torch, name) for name in interface.output_dtypes)

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        # A cached cast would be freed while a CUDA graph still reads it.
        autocast = torch.autocast(*self.autocast, cache_enabled=False) if self.autocast else contextlib.nullcontext()
        strict = StrictIndices() if self.compiled else contextlib.nullcontext()
        with written_back(tensors, lambda: map(self._converted, tensors)) as converted, autocast, strict:
            outputs = super().forward(*converted)
        return tuple(out.to(dtype).contiguous() for out, dtype in zip(outputs, self.output_dtypes, strict=True))

    def _converted(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.input_dtype and tensor.dtype is torch.float32:
            tensor = tensor.to(self.input_dtype)
        return (
            tensor.contiguous(memory_format=torch.channels_last) if self.channels_last and tensor.ndim == 4 else tensor
        )


def prepare(
    source: torch.nn.Module, interface: Interface, options: Options, in_float: Collection[str], copy_inputs: bool
) -> Prepared:
    """Works on a copy. It is converted before it moves, so that the GPU never holds both precisions."""
    module, input_dtype = private_copy(source), None
    if options.half and not options.autocast:
        to_half(module, DTYPES[options.precision], in_float)
        input_dtype = None if "" in in_float else DTYPES[options.precision]
    module.to(options.device)
    if options.channels_last:
        for layer in module.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                layer.to(memory_format=torch.channels_last)
    if options.linear == "fp8" and not fp8.swap_linears(module):
        raise DeviceError("no linear layer suits fp8")
    return Prepared(module, interface, options, input_dtype, copy_inputs)
