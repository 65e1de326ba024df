"""Whether a module that is given with a plan computes what the plan's files do."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hotlap.errors import InputError
from hotlap.measure.difference import compare_output
from hotlap.model.pytorch import fingerprint
from hotlap.model.pytorch.digest import weights_digest
from hotlap.model.pytorch.eager import CPU, Eager
from hotlap.model.pytorch.interface import Call, Tensors, forward_signature
from hotlap.model.pytorch.isolation import device_of, hushed, private_copy
from hotlap.model.pytorch.reach import Reach
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.pytorch.trees import Mismatch
from hotlap.plans import probes
from hotlap.plans.module.eager import EagerModule, Live, stand_in
from hotlap.plans.plan import DamagedPlan, Plan

_ALLOWED_ERROR = {torch.float16: 0.05, torch.bfloat16: 0.25}
_ALLOWED_IN_FULL_PRECISION = 5e-4  # what an export may have on one sample
_NUDGE, _NOISE_MARGIN = 1e-6, 20
_SCALES = (1e-3, 30, 1e3)
_FIRST_SIZES = (2, 8, 32, 64, 224)  # for a plan that does not say which sizes the module takes
_LARGEST_SIZE, _MOST_ELEMENTS = 513, 1 << 20
_LEAST_INPUTS, _SECONDS = 8, 5.0
_MOST_SAMPLES = 4


class ModuleCheck:
    def __init__(self, plan: Plan, live: Live, calls: Sequence[Call]) -> None:
        """`calls` are samples that the caller gave, if any."""
        self._plan, self._module, self._interface = plan, live.module, live.interface
        self._samples: list[Tensors] = []
        for call in calls:
            with contextlib.suppress(Mismatch):  # a call that fits also shows the constant arguments
                if self._interface.admits(tensors := self._interface.arguments.flatten(*call)):
                    self._samples.append(tuple(tensor.cpu() for tensor in tensors))
        self._reach = Reach(self._module)
        fingerprint.guess_constants(self._interface.arguments, self._reach)

    @property
    def knows_constants(self) -> bool:
        return not fingerprint.unknown_constants(self._interface.arguments)

    def require_the_same(self) -> bool:
        """Raise if the module computes something else. Returns False if nothing could show either way."""
        plan, then = self._plan, self._plan.extra.get("fingerprint")
        if weights_digest(self._module, plan.extra.get("unused_weights", ())) != plan.extra["weights"]:
            raise InputError(
                f"The module's weights or layers differ from those that {plan.folder} was tuned for. Tune again."
            )
        fault, seems_the_same = self._misfit(), False
        if then and not fault:
            now = fingerprint.fingerprint(private_copy(self._module), self._interface, self._shapes(then))
            fault, seems_the_same = (
                fingerprint.difference(then, now),
                fingerprint.is_same(then, now, in_any_python=True),
            )
            if not fault and fingerprint.is_same(then, now):
                return True
        compared, fault = (False, fault) if fault else self._compare()
        if fault:
            raise InputError(
                f"The module does not compute what {plan.folder} was tuned for: {fault}. Its weights are the same, so "
                "look for a changed attribute, buffer, hook or line of code, or tune again."
            )
        return compared or seems_the_same

    def failure_of_export(self) -> str | None:
        compared, fault = self._compare()
        return fault or (None if compared else "it has no generated inputs to check itself on")

    def _shapes(self, then: dict[str, Any]) -> list[list[int]]:
        ports = self._interface.inputs
        if [len(shape) for shape in then["shapes"]] != [len(port.shape) for port in ports]:
            raise DamagedPlan(f"The plan {self._plan.folder} has a fingerprint of other inputs. Tune again.")
        return then["shapes"]

    def _misfit(self) -> str | None:
        arguments = self._interface.arguments
        names = list(arguments.trees)
        try:
            forward_signature(self._module).bind(
                *names[: arguments.by_position], **dict.fromkeys(names[arguments.by_position :])
            )
        except TypeError as error:
            return f"its forward takes other arguments ({error})"
        return None

    def _compare(self) -> tuple[bool, str | None]:
        """With the plan's own export: whether any input could be compared, and the first difference."""
        if not (self.knows_constants and stand_in(self._plan, "cpu")):
            return False, None
        try:
            export = EagerModule(self._plan, None).eager(CPU)
        except DamagedPlan:
            raise
        except InputError:  # it needs a device
            return False, None
        module, compared, deadline = private_copy(self._module), 0, time.monotonic() + _SECONDS
        on_host = tuple(port.on_host for port in self._interface.inputs)

        def attempts() -> Iterator[tuple[Eager, Tensors]]:
            at_home = Eager(module, self._interface.arguments, device_of(module) or CPU, on_host)
            yield from ((at_home, sample) for sample in self._samples[:_MOST_SAMPLES])
            # On a GPU, an input that the module refuses can end the process.
            with hushed():
                on_cpu = Eager(module.cpu(), self._interface.arguments, CPU, on_host)
            yield from ((on_cpu, inputs) for inputs in self._inputs(on_cpu))

        for eager, inputs in attempts():
            try:
                counts, fault = self._compare_on(inputs, eager, export)
            except Mismatch as mismatch:
                return True, f"its {mismatch}"
            if fault:
                return True, fault
            compared += counts
            if compared >= _LEAST_INPUTS and time.monotonic() > deadline:
                break
        return compared > 0, None

    def _compare_on(self, inputs: Tensors, eager: Eager, export: Callable[..., Any]) -> tuple[bool, str | None]:
        rng = np.random.default_rng(0)
        nudged = tuple(
            (each * (1 + _NUDGE * torch.as_tensor(rng.standard_normal(each.shape)))).to(each.dtype)
            if each.is_floating_point()
            else each
            for each in inputs
        )
        try:
            results = [eager(inputs), eager(nudged, seed=1)]
            with torch.no_grad():
                exported = export(*(each.clone() for each in inputs))
        except Exception:  # not an input that the plan would answer for
            return False, None
        ours, shaken = map(self._interface.flatten_result, results)
        dtypes = {tensor.dtype for tensor in (*self._module.parameters(), *ours)}
        allowed = max(_ALLOWED_ERROR.get(dtype, _ALLOWED_IN_FULL_PRECISION) for dtype in dtypes)
        counts = False
        for name, own, *others in zip(self._interface.output_names, ours, shaken, exported, strict=True):
            # Where the answer is random or hangs on a last bit, two right runtimes differ too.
            noise, error = (_error(own, other) for other in others)
            if noise is not None and error is not None and _NOISE_MARGIN * noise < 1:
                if error > allowed + _NOISE_MARGIN * noise:
                    return True, f"its '{name}' differs from the plan's export by {error:.2g}"
                counts = True
        return counts, None

    def _inputs(self, eager: Eager) -> Iterator[Tensors]:
        """Ordinary ones, then some at each number in the module's code, which may be a threshold or a special id."""
        interface, rng = self._interface, np.random.default_rng(0)

        def make(sizes: dict[str, int], high: int) -> Tensors:
            shapes = [[sizes[size] if isinstance(size, str) else size for size in p.shape] for p in interface.inputs]
            return fingerprint.generated(interface, shapes, rng, high)

        tables = [part.num_embeddings for part in self._module.modules() if isinstance(part, torch.nn.Embedding)]
        highs = dict.fromkeys((max(tables, default=100), min(tables, default=10), 2, 1))
        starts = ((sizes, high) for sizes in self._likely_sizes() for high in highs)
        if (start := next((each for each in starts if eager.attempt(make(*each)) is not None), None)) is None:
            return
        sizes, high = start
        yield from (make(sizes, high) for _ in range(3))
        yield tuple(each.abs() if each.is_floating_point() else each for each in make(sizes, high))
        for scale in _SCALES:
            yield tuple(each * scale if each.is_floating_point() else each for each in make(sizes, high))
        numbers = {each for each in self._reach.constants if type(each) in (int, float) and abs(each) < 1 << 31}
        for number in sorted({*numbers, 1, 16, 64}, key=abs):
            for size in (number, number + 1) if isinstance(number, int) and 0 < number < _LARGEST_SIZE else ():
                for other in ({**sizes, axis: size} for axis in sizes):
                    if self._is_affordable(other) and interface.admits(inputs := make(other, high)):
                        yield inputs
            ports = zip(interface.inputs, make(sizes, high), strict=True)
            yield tuple(each if "mask" in port.name.lower() else _around(each, number) for port, each in ports)

    def _is_affordable(self, sizes: dict[str, int]) -> bool:
        shapes = ([sizes[size] if isinstance(size, str) else size for size in p.shape] for p in self._interface.inputs)
        return sum(map(math.prod, shapes)) <= _MOST_ELEMENTS

    def _likely_sizes(self) -> Iterator[dict[str, int]]:
        """For the dynamic axes."""
        plan, interface = self._plan, self._interface
        known = [[list(tensor.shape) for tensor in sample] for sample in self._samples[:1]]
        known += [self._shapes(plan.extra["fingerprint"])] if "fingerprint" in plan.extra else []
        if probes.FILE in plan.files:
            known += [[list(array.shape) for array in feed.values()] for feed in probes.read_probes(plan)[:1]]
        for shapes in known:
            yield {axis: shapes[index][at] for axis, ((index, at), *_) in interface.axes().items()}
        for size in _FIRST_SIZES:
            limits = {axis: interface.limits.get(axis, (1, None)) for axis in interface.axes()}
            wanted = {axis: 2 if axis == "batch" else size for axis in limits}
            yield {axis: max(low, min(wanted[axis], high or wanted[axis])) for axis, (low, high) in limits.items()}


def _around(tensor: torch.Tensor, number: float) -> torch.Tensor:
    """Floats of the number's size, or integers of which every other one is the number."""
    if tensor.is_floating_point():
        return tensor * (2 * number or 1)
    if tensor.dtype is torch.bool or tensor.is_complex() or not isinstance(number, int):
        return tensor
    limits = torch.iinfo(tensor.dtype)
    tensor.view(-1)[::2] = min(max(number, limits.min), limits.max)
    return tensor


def _error(own: torch.Tensor, other: torch.Tensor) -> float | None:
    """Over the values that are finite in both. None if there are none."""
    if own.shape == other.shape and own.is_floating_point():
        finite = own.isfinite() & other.isfinite()
        own, other = own[finite], other[finite]
    found = compare_output("", [(to_array(own), to_array(other))], derived=True)
    return found.error if found else None
