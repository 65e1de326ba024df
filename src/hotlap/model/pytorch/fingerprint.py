"""What a module computes beyond its weights, in a form that a plan can keep and another process can compare.

It comes from running the module on generated inputs, so attributes that play no part in a call, such as a path or a
counter, do not change it.
"""

import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hotlap.model.pytorch.concealed import digest_of, type_of
from hotlap.model.pytorch.digest import Digest, module_digest
from hotlap.model.pytorch.dispatch import Effects
from hotlap.model.pytorch.interface import Arguments, Call, Interface, Port, Tensors
from hotlap.model.pytorch.isolation import draws_undone, hushed, seeded
from hotlap.model.pytorch.reach import Reach, is_library
from hotlap.model.pytorch.stored_trees import Hidden, constant_to_json
from hotlap.model.pytorch.trees import Tree, map_tensors, nodes, tensors_in
from hotlap.system.files import json_digest

Shapes = Sequence[Sequence[int]]

_ROUND_NUMBERS = (*range(-1, 1025), *(number / 100 for number in range(1001)))
_NEUTRAL = {"str": "text", "bytes": b"text", "int": 1, "float": 1.0}
_ROUNDING = 1e-4  # a table that another CPU computes differs by less than this share of its norm


def packages_of(module: torch.nn.Module) -> set[str]:
    """Those that define its layers, other than torch."""
    return {type(part).__module__.partition(".")[0] for part in module.modules() if not is_library(type(part))}


def generated(interface: Interface, shapes: Shapes, rng: np.random.Generator, high: int = 2) -> Tensors:
    """Floats are normal, and integers are below `high`. Masks leave nothing out, so that no row is empty."""

    def fill(port: Port, shape: Sequence[int]) -> torch.Tensor:
        dtype, words = getattr(torch, port.dtype), set(port.name.lower().split("_"))
        if dtype.is_floating_point or dtype.is_complex:
            values: Any = rng.standard_normal(shape)
        elif "mask" in words:
            values = np.full(shape, not words & {"padding", "pad"})
        elif high == 1 or words & {"length", "lengths", "lens"}:
            values = np.ones(shape)
        else:
            values = rng.integers(2 if dtype is torch.bool or words & {"type", "segment"} else high, size=shape)
        return torch.as_tensor(values).to(dtype)

    return tuple(map(fill, interface.inputs, shapes))


def guess_constants(arguments: Arguments, reach: Reach) -> set[str]:
    """Reveal the constant arguments that are round numbers or the module's own words. Returns their digests."""
    constants = [node.value for tree in arguments.trees.values() for node in nodes(tree) if node.kind == "constant"]
    wanted = set(filter(None, map(_digest, constants)))
    guesses = (*reach.constants, *_ROUND_NUMBERS) if wanted else ()
    found = {digest: guess for guess in guesses if (digest := _digest(guess)) in wanted}
    for constant in constants:
        if isinstance(constant, Hidden) and constant.digest in found:
            constant.matches(found[constant.digest])
    return set(found)


def _digest(constant: Any) -> str | None:
    """None for a constant that a plan keeps as it is."""
    if isinstance(constant, Hidden):
        return constant.digest
    return digest_of(stored) if type_of(stored := constant_to_json(constant)) else None


def fingerprint(module: torch.nn.Module, interface: Interface, like: Sequence[Any]) -> dict[str, Any]:
    """Runs and moves `module`, so give it a copy. `like` has tensors, or their shapes."""
    shapes = [list(getattr(each, "shape", each)) for each in like]
    for index, axis in interface.axes().get("batch", ()):  # more rows would only take longer
        shapes[index][axis] = min(shapes[index][axis], max(2, interface.limits.get("batch", (1, None))[0]))
    with hushed():
        reach = Reach(module.cpu())
    guessed = guess_constants(interface.arguments, reach)
    found: dict[str, Any] = {"shapes": shapes, "code": reach.code_digest, "constants": reach.constants_digest}
    trace = next(_traces(module, interface, shapes, guessed), None)
    if trace is None:
        return {**found, "environment": None, "operations": module_digest(module, []), "tensors": [], "result": []}
    versions = {
        name: str(getattr(sys.modules.get(name), "__version__", "")) for name in {"torch", *packages_of(module)}
    }
    machine = [torch.backends.cpu.get_cpu_capability(), sys.platform, torch.cuda.is_available(), sys.version_info[:2]]
    environment = json_digest([versions, machine, sorted(guessed)])
    found |= {"environment": environment, "operations": trace.hash.hexdigest()}
    return {**found, "tensors": trace.tensors, "result": trace.result}


def difference(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    """What shows that the two are of different computations. Another library may do the same in other steps."""
    if then["operations"] != now["operations"]:
        comparable = then["environment"] is not None and then["environment"] == now["environment"]
        return "it runs other operations, or with other settings" if comparable else None
    for old, new in zip(then["tensors"], now["tensors"], strict=False):
        if old["shape"] == new["shape"] and not _are_close(old["values"], new["values"]):
            return f"a buffer or constant of shape {new['shape']} has other values"
    return None


def is_same(then: dict[str, Any], now: dict[str, Any], *, in_any_python: bool = False) -> bool:
    """For fingerprints with no `difference`. A tensor of another shape may be a cache that grew, or may not."""
    shapes = [[tensor["shape"] for tensor in (*each["tensors"], *each["result"])] for each in (then, now)]
    results = zip(then["result"], now["result"], strict=False)  # they show what happens inside TorchScript
    if not all(_are_close(old["values"], new["values"]) for old, new in results):
        return False
    code = "constants" if in_any_python and then["environment"] != now["environment"] else "code"
    return all(then[key] == now[key] for key in (code, "operations")) and shapes[0] == shapes[1]


def _are_close(old: Any, new: Any) -> bool:
    if isinstance(old, str) or isinstance(new, str):
        return bool(old == new)
    return len(old) == len(new) and math.dist(old, new) <= _ROUNDING * new[0]


def _traces(module: torch.nn.Module, interface: Interface, shapes: Shapes, guessed: set[str]) -> Iterator["_Trace"]:
    """Those that come out the same twice. A first call may fill a cache, and a module with state never settles."""

    def neutral(tree: Tree) -> Tree:
        if tree.kind == "constant" and (digest := _digest(tree.value)) and digest not in guessed:
            kind = tree.value.type if isinstance(tree.value, Hidden) else type(tree.value).__name__
            return tree._replace(value=_NEUTRAL[kind]) if kind in _NEUTRAL else tree
        return tree._replace(children=tuple(map(neutral, tree.children)))

    arguments = interface.arguments
    arguments = replace(arguments, trees={name: neutral(tree) for name, tree in arguments.trees.items()})
    if unknown_constants(arguments):
        return
    for high in (2, 1):
        call = arguments.unflatten(generated(interface, shapes, np.random.default_rng(0), high))
        last: _Trace | None = None
        seed = False  # seeding reaches every thread, so it waits until the module is seen to need it
        for _ in range(5):
            if (trace := _trace(module, call, seed)) is None:
                break
            repeats = last and (last.digest, last.tensors, last.result) == (trace.digest, trace.tensors, trace.result)
            if not seed and (trace.effects.drew or (trace.effects.drew_outside_torch and last and not repeats)):
                seed, last = True, None
                continue
            if last and (last.digest, last.tensors) == (trace.digest, trace.tensors):
                yield trace
            last = trace


def unknown_constants(arguments: Arguments) -> bool:
    constants = (node.value for tree in arguments.trees.values() for node in nodes(tree))
    return any(isinstance(constant, Hidden) and not constant.seen for constant in constants)


def _trace(module: torch.nn.Module, call: Call, seed: bool) -> "_Trace | None":
    trace = _Trace()
    for weight in module.state_dict(keep_vars=True).values():  # their values have a digest of their own
        if isinstance(weight, torch.Tensor) and weight not in trace.known:
            trace.number(weight)
    args, kwargs = map_tensors(torch.clone, call)
    try:
        seeding = seeded(0) if seed else nullcontext()
        with torch.no_grad(), seeding, hushed(), draws_undone() as trace.effects, _Recorder(trace):
            result = module(*args, **kwargs)
        trace.result = [_summary(torch.as_tensor(each)) for each in tensors_in(result)]
    except Exception:
        return None
    trace.add(list(module.buffers()))  # also those of a branch that this call did not take
    return trace


class _Trace(Digest):
    """The operations in a digest, and beside it a summary of each tensor that they read and did not make."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[dict[str, Any]] = []
        self.result: list[dict[str, Any]] = []
        self.effects = Effects()

    @property
    def digest(self) -> bytes:
        return self.hash.digest()

    def tensor(self, tensor: torch.Tensor) -> None:
        if tensor not in self.known:
            self.number(tensor)
            self.tensors.append(_summary(tensor))
        self.text(f"#{self.known[tensor]}")

    def add(self, value: Any, depth: int = 0) -> None:
        # A number read from a tensor differs in its last bits with the number of threads.
        super().add(f"{value:.6g}" if type(value) is float else value, depth)


def _summary(tensor: torch.Tensor) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "values": _values(tensor)}


def _values(tensor: torch.Tensor) -> str | list[float]:
    """Floats as their norm and a projection, which rounding barely moves. Others as a digest."""
    dense = (tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()).cpu()
    if not (dense.is_floating_point() or dense.is_complex()):
        return hashlib.sha256(dense.contiguous().numpy().tobytes()).hexdigest()[:16]
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    values = real.double().flatten().nan_to_num(1e3, 1e6, -1e6).asinh()  # so that a mask's -1e9 hides no other value
    waves = torch.arange(len(values), dtype=torch.float64).square().mul(0.7).add(1).sin()
    return [float(f"{float(number):.9g}") for number in (values.norm(), values @ waves)]


class _Recorder(TorchFunctionMode):
    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if made or name in ("__setitem__", "__bool__", "item", "tolist"):  # reading a shape computes nothing
            self._trace.add((name, args, kwargs))
        for tensor in made:
            if tensor not in self._trace.known:
                self._trace.number(tensor)
        return result
