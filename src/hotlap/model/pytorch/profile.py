"""Running a module on its samples to learn its interface, its reference outputs and its habits."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from hotlap.errors import InputError, brief
from hotlap.model.pytorch.axes import Places, find_axes
from hotlap.model.pytorch.eager import CPU, Eager, are_equal, habits, on_cpu
from hotlap.model.pytorch.interface import Arguments, Call, FlatModule, Interface, Port, Tensors, forward_signature
from hotlap.model.pytorch.isolation import device_of
from hotlap.model.pytorch.probing import Prober
from hotlap.model.pytorch.tensors import dtype_name, is_finite
from hotlap.model.pytorch.trees import Mismatch, Tree, describe, gather, leaf_paths, merge, tensors_in

LEAST_CASES = 6
_ROUNDING = 1e-5  # TorchScript optimises a module after its first calls
_KEPT_BYTES = 256 << 20  # of outputs; those of further samples are computed again when they are needed


class Case(NamedTuple):
    """Flat inputs and eager mode's flat outputs, on the CPU."""

    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class ModuleProfile:
    module: torch.nn.Module  # hotlap's own copy, on the device of the caller's
    device: torch.device
    portable: Eager  # on the CPU if the module runs there: a bad probe is an exception, not a lost GPU context
    interface: Interface
    inputs: tuple[Tensors, ...]  # of every sample that the interface covers
    samples: tuple[Case, ...]  # some of those, the commonest shape first
    unkept: tuple[Tensors, ...]  # the other ones that were run
    probes: tuple[Case, ...]  # other values, and other sizes of each dynamic axis
    random_outputs: frozenset[str]
    writes_inputs: bool
    finite_inputs: tuple[int, ...]  # an export needs these finite: other runtimes' max pooling loses NaN
    stateful: bool
    obstacle: str | None  # why no fixed graph can stand for this module
    notices: tuple[str, ...]

    def flat(self) -> FlatModule:
        return FlatModule(self.portable.module, self.interface, self.writes_inputs)

    def probe(self, inputs: Tensors) -> Case | None:
        """A case for these inputs, or None if the module does not take them. Raises Mismatch if it acts otherwise."""
        writing_calls = self.portable.writing_calls
        result = self.portable.attempt(inputs)
        if self.portable.writing_calls > writing_calls and not self.writes_inputs:
            raise Mismatch("forward writes into its input")
        return None if result is None else Case(inputs, self.interface.flatten_result(result))

    def batches(self) -> Iterator[list[Case]]:
        """Every sample that was run, in as few parts as fit in memory."""
        yield list(self.samples)
        count = -(-len(self.unkept) // len(self.samples))
        for start in range(count):
            yield [Case(each, self.interface.flatten_result(self.portable(each))) for each in self.unkept[start::count]]

    def narrowed(self, interface: Interface, notice: str | None) -> Self:
        return replace(
            self,
            interface=interface,
            inputs=tuple(filter(interface.admits, self.inputs)),
            samples=tuple(case for case in self.samples if interface.admits(case.inputs)),
            unkept=tuple(filter(interface.admits, self.unkept)),
            probes=tuple(case for case in self.probes if interface.admits(case.inputs)),
            notices=(*self.notices, notice) if notice else self.notices,
        )


def profile_module(
    module: torch.nn.Module,
    calls: Sequence[Call],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    seconds: float = math.inf,
) -> ModuleProfile:
    """Profile a private copy. Every call shapes the interface; the first few are run, and more for `seconds`."""
    notices: list[str] = []
    arguments, samples = _commonest_kind(module, calls, notices)
    names = _names(input_names, arguments.tensor_names(), "input", ())
    device = device_of(module) or next((t.device for t in samples[0] if t.device != CPU), CPU)
    mixed = any(tensor.device != CPU for tensor in samples[0])
    eager = Eager(module, arguments, device, tuple(mixed and tensor.device == CPU for tensor in samples[0]))
    samples = [tuple(tensor.cpu() for tensor in sample) for sample in samples]

    ordered = _telling_first(samples)
    first, deadline = ordered[0], time.monotonic() + seconds
    with _blaming_the_sample(first):
        habit = habits(eager, first)
    tree, obstacle = describe(habit.result), None
    ran, unkept, irregular, kept_bytes = [(first, habit.result)], [], set(), 0
    for number, sample in enumerate(ordered[1:], 1):
        if number >= LEAST_CASES and time.monotonic() > deadline:
            break
        with _blaming_the_sample(sample):
            result = eager(sample)
        try:
            tree = merge(tree, describe(result))
        except Mismatch as mismatch:
            obstacle = f"its result is not a fixed set of tensors: {mismatch}"
            irregular.add(id(sample))
            continue
        kept_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(result))
        if number < LEAST_CASES or kept_bytes <= _KEPT_BYTES:
            ran.append((sample, result))
        else:
            unkept.append(sample)

    portable = on_cpu(eager, first)
    prober = Prober(portable, tree)
    axes = find_axes(module, ordered, names, prober.works)
    probed = prober.probes(first, axes)
    tree = prober.tree
    # State such as a running maximum shows only after other inputs.
    stateful = habit.stateful or not eager.same(habit.result, eager.attempt(first), _ROUNDING)
    is_random = habit.other_draw is not None and not (obstacle or stateful)
    if stateful:
        obstacle = "it keeps state from one call to the next"
    elif habit.draws_outside_torch:
        obstacle = "it draws random numbers from Python or NumPy, and a graph would keep one draw"
    if "batch" not in axes and any(tensor.ndim for tensor in samples[0]):
        notices.append("Axis 0 is fixed: the module gives no result of the same form at another batch size.")

    outputs = _flat(tree, ran[0][1])
    if not tensors_in(ran[0][1]) and not outputs:
        raise InputError(f"The module returns no tensor (it returned a {type(ran[0][1]).__name__}).")
    output_names = _names(output_names, _output_names(tree), "output", names)
    ports = _ports(first, names, axes, eager.on_host)
    interface = Interface(arguments, ports, tree, output_names, tuple(map(dtype_name, outputs)))
    differing = _differing(tree, habit.result, habit.other_draw, eager.slack) if is_random else []
    return ModuleProfile(
        module=module,
        device=device,
        portable=portable,
        interface=interface,
        inputs=tuple(sample for sample in samples if id(sample) not in irregular),
        samples=tuple(Case(sample, _flat(tree, result)) for sample, result in ran),
        unkept=tuple(unkept),
        probes=tuple(Case(inputs, _flat(tree, result)) for inputs, result in probed),
        random_outputs=frozenset(output_names[index] for index in differing),
        writes_inputs=bool(eager.writing_calls or portable.writing_calls),
        finite_inputs=_finite_inputs(samples) if eager.pools else (),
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


@contextmanager
def _blaming_the_sample(sample: Tensors) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        given = ", ".join(f"{dtype_name(tensor)}{list(tensor.shape)}" for tensor in sample)
        raise InputError(f"The module itself fails on a sample ({given}): {brief(error)}") from error


def _finite_inputs(samples: Sequence[Tensors]) -> tuple[int, ...]:
    """The float inputs, but for those in which the samples hold masks or missing values."""
    floats = [index for index, tensor in enumerate(samples[0]) if tensor.is_floating_point()]
    return tuple(index for index in floats if all(is_finite(sample[index]) for sample in samples))


def _differing(tree: Tree, one: Any, other: Any, slack: float) -> list[int]:
    try:
        pairs = zip(_flat(tree, one), _flat(tree, other), strict=True)
    except Mismatch:
        return list(range(len(_flat(tree, one))))
    return [index for index, (first, second) in enumerate(pairs) if not are_equal([first], [second], slack)]


def _flat(tree: Tree, result: Any) -> Tensors:
    leaves: list[Any] = []
    gather(tree, result, leaves, "result")
    return tuple(leaves)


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
