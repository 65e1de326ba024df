"""Running a module on its samples to learn its interface, its reference outputs and its habits."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from hotlap.errors import InputError, brief
from hotlap.model.pytorch.axes import Places, find_axes, other_sizes, resized, varied
from hotlap.model.pytorch.interface import Arguments, Call, FlatModule, Interface, Port, Tensors, forward_signature
from hotlap.model.pytorch.isolation import device_of, hushed, private_copy, seeded, tf32
from hotlap.model.pytorch.tensors import dtype_name
from hotlap.model.pytorch.trees import Mismatch, Tree, describe, gather, leaf_paths, map_tensors, merge, tensors_in

CPU = torch.device("cpu")
KEPT_CASES = 24


class Case(NamedTuple):
    """Flat inputs and eager mode's flat outputs, on the CPU."""

    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Eager:
    """The reference: the module in eager mode with tf32 off, on copies of its inputs."""

    module: torch.nn.Module
    arguments: Arguments
    device: torch.device
    on_host: tuple[bool, ...]

    def __call__(self, inputs: Tensors, seed: int = 0, given: list[torch.Tensor] | None = None) -> Any:
        """The result on the CPU. `given` collects the copies that the module was handed."""
        with torch.inference_mode(False), torch.no_grad(), tf32(False), seeded(seed), hushed():
            copies = [
                t.to(CPU if host else self.device, copy=True) for t, host in zip(inputs, self.on_host, strict=True)
            ]
            if given is not None:
                given.extend(copies)
            args, kwargs = self.arguments.unflatten(copies)
            return map_tensors(_snapshot, self.module(*args, **kwargs))

    def attempt(self, inputs: Tensors) -> Any:
        """The result, or None if the module does not take these inputs."""
        try:
            return self(inputs)
        except Exception:
            return None


def _snapshot(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        raise InputError("The module returns a NumPy array. hotlap needs a forward that returns tensors.")
    return leaf.detach().to(CPU, copy=True)


@dataclass(frozen=True)
class Study:
    module: torch.nn.Module  # hotlap's own copy, on the device of the caller's
    device: torch.device
    portable: Eager  # on the CPU if the module runs there: a bad probe is an exception, not a lost GPU context
    interface: Interface
    inputs: tuple[Tensors, ...]  # of every sample that the interface covers
    samples: tuple[Case, ...]  # some of those, the commonest shape first
    probes: tuple[Case, ...]  # other values, and other sizes of each dynamic axis
    random_outputs: frozenset[str]
    writes_inputs: bool
    stateful: bool
    obstacle: str | None  # why no fixed graph can stand for this module
    notices: tuple[str, ...]

    def flat(self) -> FlatModule:
        return FlatModule(self.portable.module, self.interface, self.writes_inputs)

    def probe(self, inputs: Tensors) -> Case | None:
        """A case for these inputs, or None if the module does not take them. Raises Mismatch for another structure."""
        result = self.portable.attempt(inputs)
        return None if result is None else Case(inputs, self.interface.flatten_result(result))

    def narrowed(self, interface: Interface, notice: str | None) -> Self:
        return replace(
            self,
            interface=interface,
            inputs=tuple(filter(interface.admits, self.inputs)),
            samples=tuple(case for case in self.samples if interface.admits(case.inputs)),
            probes=tuple(case for case in self.probes if interface.admits(case.inputs)),
            notices=(*self.notices, notice) if notice else self.notices,
        )


def study_module(
    module: torch.nn.Module,
    calls: Sequence[Call],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    seconds: float = 0.0,
) -> Study:
    """Study a private copy. Every call shapes the interface; the first few are run, and more for `seconds`."""
    notices: list[str] = []
    arguments, samples = _commonest_kind(module, calls, notices)
    names = _names(input_names, arguments.tensor_names(), "input", ())
    device = device_of(module) or next((t.device for t in samples[0] if t.device != CPU), CPU)
    mixed = any(tensor.device != CPU for tensor in samples[0])
    eager = Eager(module, arguments, device, tuple(mixed and tensor.device == CPU for tensor in samples[0]))
    samples = [tuple(tensor.cpu() for tensor in sample) for sample in samples]

    ordered = _telling_first(samples)
    first, deadline = ordered[0], time.monotonic() + seconds
    tree, obstacle = describe(_reference(eager, first)), None
    writes_inputs, stateful, random = _habits(eager, first)
    ran, irregular = [], set()
    for number, sample in enumerate(ordered):
        if number >= KEPT_CASES and time.monotonic() > deadline:
            break
        result = _reference(eager, sample)
        try:
            tree = merge(tree, describe(result))
        except Mismatch as mismatch:
            obstacle = f"its result is not a fixed set of tensors: {mismatch}"
            irregular.add(id(sample))
        else:
            ran += [(sample, result)] * (number < KEPT_CASES)
    if not ran:
        raise InputError(f"The module cannot be checked: {obstacle}.")
    if stateful:
        obstacle = "it keeps state from one call to the next"

    portable = _on_cpu(eager, first)
    prober = _Prober(portable, tree)
    axes = find_axes(module, ordered, names, prober.works)
    probed = prober.probes(first, axes)
    tree = prober.tree
    if "batch" not in axes and any(tensor.ndim for tensor in samples[0]):
        notices.append("Axis 0 is fixed: the module gives no result of the same form at another batch size.")
    if writes_inputs:
        notices.append("The module writes into its input. What hotlap makes of it may leave the input as it was.")

    outputs = _flat(tree, ran[0][1])
    if not tensors_in(ran[0][1]) and not outputs:
        raise InputError(f"The module returns no tensor (it returned a {type(ran[0][1]).__name__}).")
    output_names = _names(output_names, _output_names(tree), "output", names)
    ports = _ports(first, names, axes, eager.on_host)
    interface = Interface(arguments, ports, tree, output_names, tuple(map(dtype_name, outputs)))
    random_outputs = (
        frozenset(output_names[index] for index in _differing(tree, *random)) if not obstacle else frozenset()
    )
    return Study(
        module=module,
        device=device,
        portable=portable,
        interface=interface,
        inputs=tuple(sample for sample in samples if id(sample) not in irregular),
        samples=tuple(Case(sample, _flat(tree, result)) for sample, result in ran),
        probes=tuple(Case(inputs, _flat(tree, result)) for inputs, result in probed),
        random_outputs=random_outputs,
        writes_inputs=writes_inputs,
        stateful=stateful,
        obstacle=obstacle,
        notices=tuple(notices),
    )


def _commonest_kind(
    module: torch.nn.Module, calls: Sequence[Call], notices: list[str]
) -> tuple[Arguments, list[Tensors]]:
    """The samples that share the commonest arguments, constants, types and ranks."""
    signature = forward_signature(module)
    kinds: list[tuple[Arguments, list[Tensors]]] = []
    for call in calls:
        for arguments, members in kinds:
            try:
                tensors = tuple(arguments.flatten(*call))
            except Mismatch:
                continue
            if [(t.dtype, t.ndim) for t in tensors] == [(t.dtype, t.ndim) for t in members[0]]:
                members.append(tensors)
                break
        else:
            arguments = Arguments.of(signature, call)
            kinds.append((arguments, [tuple(arguments.flatten(*call))]))
    arguments, members = max(kinds, key=lambda kind: len(kind[1]))
    if not members[0]:
        raise InputError("The samples hold no tensor. Give tensors or NumPy arrays for forward's arguments.")
    if len(members) < len(calls):
        notices.append(
            f"{len(calls) - len(members)} of {len(calls)} samples differ from the rest in their arguments, types or "
            "ranks, and were left out: only the commonest kind of call is covered."
        )
    filled = [sample for sample in members if any(tensor.numel() for tensor in sample)]
    if not filled:
        raise InputError("Every sample is empty: an axis has size 0.")
    return arguments, filled


def _telling_first(samples: Sequence[Tensors]) -> list[Tensors]:
    """One sample of each shape, the commonest first; then a second of each, and so on."""
    by_shape: dict[Any, list[Tensors]] = {}
    for sample in samples:
        by_shape.setdefault(tuple(tensor.shape for tensor in sample), []).append(sample)
    rounds = itertools.zip_longest(*sorted(by_shape.values(), key=len, reverse=True))
    return [sample for sample in itertools.chain.from_iterable(rounds) if sample]


def _reference(eager: Eager, sample: Tensors) -> Any:
    try:
        return eager(sample)
    except InputError:
        raise
    except Exception as error:
        given = ", ".join(f"{dtype_name(tensor)}{list(tensor.shape)}" for tensor in sample)
        raise InputError(f"The module itself fails on a sample ({given}): {brief(error)}") from error


def _habits(eager: Eager, sample: Tensors) -> tuple[bool, bool, tuple[Any, Any, float]]:
    """Whether the module writes into its inputs and keeps state, and its results under two seeds."""
    given: list[torch.Tensor] = []
    before = [tensor.clone() for tensor in eager.module.buffers()]
    first, second = eager(sample, given=given), eager(sample)
    writes_inputs = not _equal(sample, [tensor.cpu() for tensor in given])
    # GPU kernels that sum with atomics differ in their last bits from run to run.
    slack = 0.0 if eager.device == CPU else 1e-3
    repeats = _equal(tensors_in(first), tensors_in(second), slack)
    stateful = not repeats or not _equal(before, list(eager.module.buffers()))
    return writes_inputs, stateful, (first, eager(sample, seed=1), slack)


def _equal(ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor], slack: float = 0.0) -> bool:
    def equal(one: torch.Tensor, other: torch.Tensor) -> bool:
        if one.shape != other.shape:
            return False
        if one.layout is not torch.strided or torch.equal(one, other):
            return True
        if not one.is_floating_point():
            return False
        one, other = one.double().nan_to_num(0, 0, 0), other.double().nan_to_num(0, 0, 0)
        return bool((one - other).norm() <= slack * one.norm())

    return len(ones) == len(others) and all(map(equal, ones, others))


def _differing(tree: Tree, one: Any, other: Any, slack: float) -> list[int]:
    try:
        pairs = zip(_flat(tree, one), _flat(tree, other), strict=True)
    except Mismatch:
        return list(range(len(_flat(tree, one))))
    return [index for index, (first, second) in enumerate(pairs) if not _equal([first], [second], slack)]


def _flat(tree: Tree, result: Any) -> Tensors:
    leaves: list[Any] = []
    gather(tree, result, leaves, "result")
    return tuple(leaves)


def _on_cpu(eager: Eager, sample: Tensors) -> Eager:
    if eager.device == CPU:
        return eager
    moved = replace(eager, module=private_copy(eager.module).cpu(), device=CPU)
    return eager if moved.attempt(sample) is None else moved


class _Prober:
    """Tries other inputs on the module, and widens the result's tree by the numbers that turn out to vary."""

    def __init__(self, eager: Eager, tree: Tree) -> None:
        self.eager, self.tree = eager, tree

    def result(self, inputs: Tensors) -> Any:
        result = self.eager.attempt(inputs)
        if result is not None:
            try:
                self.tree = merge(self.tree, describe(result))
            except Mismatch:
                return None
        return result

    def works(self, inputs: Tensors) -> bool:
        return self.result(inputs) is not None

    def case(self, inputs: Tensors, seed: int) -> tuple[Tensors, Any] | None:
        other_values = varied(inputs, seed)
        result = self.result(other_values)
        if result is not None and all(tensor.isfinite().all() for tensor in tensors_in(result)):
            return other_values, result
        result = self.result(inputs)
        return None if result is None else (inputs, result)

    def probes(self, first: Tensors, axes: Mapping[str, Places]) -> list[tuple[Tensors, Any]]:
        found = [self.case(first, 0)]
        all_changed = first
        for places in axes.values():
            size = first[places[0][0]].shape[places[0][1]]
            if not size:
                continue
            cases = (self.case(resized(first, places, other), other) for other in other_sizes(size))
            taken = list(itertools.islice(filter(None, cases), 2))
            found += taken
            if size > 1:  # 1 broadcasts and gets squeezed away, so it is a case of its own
                found.append(self.case(resized(first, places, 1), 1))
            if taken:
                all_changed = resized(all_changed, places, taken[-1][0][places[0][0]].shape[places[0][1]])
        if len(axes) > 1:
            found.append(self.case(all_changed, 2))
        return [case for case in found if case]


def _ports(
    first: Tensors, names: Sequence[str], axes: Mapping[str, Places], on_host: Sequence[bool]
) -> tuple[Port, ...]:
    named = {place: name for name, places in axes.items() for place in places}
    return tuple(
        Port(
            name,
            dtype_name(tensor),
            tuple(named.get((index, axis), size) for axis, size in enumerate(tensor.shape)),
            host,
        )
        for index, (name, tensor, host) in enumerate(zip(names, first, on_host, strict=True))
    )


def _output_names(tree: Tree) -> list[str]:
    paths = [path if path and isinstance(path[0], str) else ("output", *path) for path in leaf_paths(tree)]
    return ["_".join(map(str, path)) for path in paths]


def _names(given: Sequence[str] | None, natural: list[str], role: str, taken: Sequence[str]) -> tuple[str, ...]:
    if given is not None:
        if isinstance(given, str) or len(given) != len(natural):
            raise InputError(f"The module has {len(natural)} {role}s ({', '.join(natural)}); give a name for each.")
        if not all(given) or len({*given, *taken}) < len(given) + len(taken):
            raise InputError(f"Input and output names must all differ, and none may be empty: {[*taken, *given]}.")
        return tuple(given)
    names: list[str] = []
    for name in natural:
        while not name or name in names or name in taken:
            name += f"_{role}"
        names.append(name)
    return tuple(names)
