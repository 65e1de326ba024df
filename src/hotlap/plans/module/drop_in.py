"""Calling a model as its module was called, and handing the module the calls that only it can answer."""

import logging
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch.autograd import forward_ad

from hotlap.errors import InputError
from hotlap.model.pytorch.examples import floating_dtype
from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.tensors import is_finite, to_array, to_tensor, written_back
from hotlap.model.pytorch.trees import Mismatch, map_tensors, tensors_in
from hotlap.model.signature import Signature, ValueSpec

log = logging.getLogger("hotlap")

CPU = torch.device("cpu")


class DropIn(torch.nn.Module):
    """It has no parameters, and is safe in many threads. A subclass answers the covered calls, and holds the module."""

    _signature: Signature
    _may_write = False  # whether a covered call runs code that could write into an input

    def __init__(self, interface: Interface, writes_inputs: bool, finite_inputs: Sequence[int]) -> None:
        torch.nn.Module.__init__(self)
        self.training = False
        self._interface, self._writes_inputs, self._told_of_eager = interface, writes_inputs, False
        self._finite_inputs = finite_inputs

    def _module(self) -> torch.nn.Module | None:
        """hotlap's own copy, if there is one."""
        raise NotImplementedError

    def _covered(self, leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _in_eager_mode(self, mismatch: Mismatch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self._interface.arguments.flatten(args, kwargs)
        except Mismatch as mismatch:
            return self._outside(mismatch, args, kwargs)
        leaves = [self._coerced(index, leaf) for index, leaf in enumerate(given)]
        casts = [(array, cast) for array, cast in zip(given, leaves, strict=True) if array is not cast]
        if casts:
            args, kwargs = self._interface.arguments.unflatten(leaves)
        try:
            self._interface.sizes(leaves)
            self._require_only_a_result(leaves)
        except Mismatch as mismatch:
            result = self._outside(mismatch, args, kwargs)
        else:
            result = self._covered(leaves, args, kwargs)
            casts = casts if self._may_write else []
        for array, cast in casts:
            if array.astype(cast.dtype).tobytes() != cast.tobytes():  # the module wrote into it
                array[...] = cast
        return result

    def _coerced(self, index: int, leaf: Any) -> Any:
        """NumPy's default types are cast, as for an ONNX model. A tensor of another type is the module's business."""
        spec = self._signature.inputs[index]
        if isinstance(leaf, np.ndarray) and leaf.dtype != spec.dtype:
            return ValueSpec(spec.name, spec.type, None).coerce(leaf)
        return leaf

    def _require_only_a_result(self, leaves: Sequence[Any]) -> None:
        if self._writes_inputs:
            raise Mismatch("the module writes into its input")
        if needs_gradients(leaves):
            raise Mismatch("an input requires a gradient, which torch.no_grad() or detach() would waive")
        if torch._C._is_tracing() or forward_ad._current_level >= 0:
            raise Mismatch("it is being traced, or differentiated in forward mode")

    def _not_finite(self, leaves: Sequence[Any]) -> Mismatch | None:
        for index in self._finite_inputs:
            if not is_finite(leaves[index]):
                return Mismatch(f"{self._interface.inputs[index].name} holds a NaN or infinity, which pooling may lose")
        return None

    def _outside(self, mismatch: Mismatch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._module() is None:
            raise InputError(
                f"The plan does not cover this call: {mismatch}. Other calls run in eager mode, which needs the "
                "module: hotlap.load(plan, module=your_module)."
            ) from None
        result = self._in_eager_mode(mismatch, args, kwargs)
        if not self._told_of_eager:
            self._told_of_eager = True
            log.warning("A call is outside what was tuned (%s). Such calls run in eager mode.", mismatch)
        return result

    def train(self, mode: bool = True) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        """The module's plain attributes, such as a Hugging Face `config`. Its layers and methods stay behind."""
        if not name.startswith("_") and (module := self._module()) is not None:
            value = vars(module).get(name, module)
            if not callable(value) and not isinstance(value, torch.Tensor):
                return value
        return super().__getattr__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing in it can change

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("A tuned module cannot be pickled. Use its save(path), and hotlap.load(path).")


def needs_gradients(leaves: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in leaves)


def callers_device(leaves: Sequence[Any]) -> torch.device | None:
    """None for NumPy arrays."""
    devices = [leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return next((device for device in devices if device != CPU), CPU) if devices else None


def call_eagerly(module: torch.nn.Module, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a module that is on `device` with tensors from anywhere, or arrays, and answer in kind."""
    leaves = tensors_in((args, kwargs))
    home, floating = callers_device(leaves), floating_dtype(module)

    def placed(leaf: Any) -> torch.Tensor:
        tensor = to_tensor(leaf)
        if isinstance(leaf, np.ndarray) and tensor.is_floating_point():
            tensor = tensor.to(floating)
        # A tensor that the caller keeps on the CPU, among others on the GPU, stays there.
        return tensor if home == device else tensor.to(device)

    with torch.set_grad_enabled(needs_gradients(leaves)), written_back(leaves, lambda: map(placed, leaves)) as tensors:
        remaining = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(remaining), (args, kwargs))
        result = module(*args, **kwargs)
    if home == device or not leaves:
        return result
    return map_tensors(to_array if home is None else lambda tensor: tensor.to(home), result)
