"""`hotlap.compare`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hotlap.analysis.hosted import Running
from hotlap.analysis.layers import Side, find_divergence
from hotlap.analysis.models import Inputs, Named, calls_for, name_models
from hotlap.backends.keywords import device_request
from hotlap.backends.request import DeviceRequest
from hotlap.errors import HotlapError, InputError
from hotlap.measure.error import Accuracy, Metric, OutputError, OutputKind, looks_like_class_scores, measure_accuracy
from hotlap.model.generate import ShapeRequest
from hotlap.model.samples import Samples, byte_size
from hotlap.model.signature import Feed, quoted
from hotlap.model.source import open_source
from hotlap.remote.target import Remote
from hotlap.search.request import DEFAULT_TOLERANCE, DEFAULT_TOLERANCE_WITHOUT_SAMPLES, Request
from hotlap.settings import StrPath

_MAX_OUTPUT_BYTES = 1 << 30
_CALLS_AT_ONCE = 8
_UNSTEADY = 1e-5  # more than the order of a sum explains


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `hotlap.compare` found. docs/benchmarking.md describes the fields."""

    passed: bool
    error: float
    tolerance: float
    needed_tolerance: float
    metric: str | None
    verdict: str
    reference: dict[str, Any]
    other: dict[str, Any]
    samples: int
    generated_inputs: bool
    outputs: list[dict[str, Any]]
    unverifiable: list[str]
    first_divergence: str | None = None
    layers: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<hotlap.Comparison: {self.verdict}>"


@dataclass
class _Side:
    model: Named
    request: DeviceRequest
    calls: Samples
    outputs: list[list[Any]] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return self.facts["output_names"]

    def describe(self) -> dict[str, Any]:
        where = self.facts.get("device_facts", {})
        return {"model": self.model.name, **where, "device": self.facts["device"], "recipe": self.facts["recipe"]}


def compare(
    reference: Any,
    other: Any = None,
    samples: Any = None,
    *,
    tolerance: float | None = None,
    metric: Metric = None,
    layers: bool = False,
    device: str | Sequence[str] = "auto",
    shapes: ShapeRequest | None = None,
    batch: int | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
    allow_code: bool = False,
    provider: str | None = None,
    options: dict[str, Any] | None = None,
    memory: str | int | None = None,
    vai_config: StrPath | None = None,
    cache_path: StrPath | None = None,
    compile_cache: bool | None = None,
    cache_dir: StrPath | None = None,
    on: str | None = None,
    runner: StrPath | None = None,
    runner_kind: str | None = None,
    remote_dir: StrPath | None = None,
    remote_python: StrPath | None = None,
    remote_timeout: float | None = None,
) -> Comparison:
    """Check that `other` gives the answers of `reference`. Without `other`, the model is checked against itself.

    `device` is where `other` runs, or a pair with the reference's first. A difference raises nothing: read `passed`.
    """
    asked = dict(locals())
    Request(tolerance, batch=batch, metric=metric)  # the same limits as a search's
    if tolerance is None:
        tolerance = DEFAULT_TOLERANCE_WITHOUT_SAMPLES if samples is None else DEFAULT_TOLERANCE
    models = name_models([reference] if other is None else [reference, other], weights, allow_pickle)
    models = [models[0], models[-1]]
    if remote := Remote.among(asked):
        from hotlap.remote.comparing import OnTarget

        models[1] = OnTarget(models[1], remote)
    requests = _requests(device_request(asked, device="auto", verify=False), device, models[0])
    calls = calls_for(models, Inputs(samples, shapes, batch, to_inputs=to_inputs), must_share=True)
    ours, theirs = map(_Side, models, requests, calls)
    unsteady = _run(ours, theirs)
    notes = [*ours.calls.notes, *theirs.calls.notes, *ours.facts["notes"], *theirs.facts["notes"]]
    if len(ours.outputs) < len(ours.calls.feeds):
        notes.append(
            f"Compared the first {len(ours.outputs):,} of {len(ours.calls.feeds):,} samples: 1 GiB of outputs."
        )
    pairs, missing = _pair_outputs(ours.names, theirs.names, notes)
    kinds = {**ours.model.output_kinds(ours.names), **dict.fromkeys(unsteady, "unverifiable")}
    accuracy = _accuracy(ours, theirs, pairs, missing, kinds, metric)  # type: ignore[arg-type]
    passed = accuracy.passes(tolerance)
    if accuracy.unverifiable:
        notes.append(f"Could not check {quoted(accuracy.unverifiable)}: the reference's is random, or never finite.")
    tuned_to = theirs.model.plan.report.get("tolerance") if theirs.model.plan else None
    if not passed and tuned_to and tuned_to > tolerance:
        notes.append(f"{theirs.model.name} was tuned to a tolerance of {tuned_to:g}, on real samples.")
    found = _divergence(ours, theirs, pairs, accuracy, tolerance, notes) if layers and not passed else None
    return Comparison(
        passed=passed,
        error=accuracy.error,
        tolerance=tolerance,
        needed_tolerance=accuracy.least_tolerance,
        metric="custom" if callable(metric) else metric,
        verdict=_verdict(accuracy, tolerance, metric, ours.calls.layout == "generated"),
        reference=ours.describe(),
        other=theirs.describe(),
        samples=len(ours.outputs),
        generated_inputs=ours.calls.layout == "generated",
        outputs=_rows(ours, accuracy, tolerance, metric),
        unverifiable=accuracy.unverifiable,
        first_divergence=found["node"] if found else None,
        layers=found,
        notes=list(dict.fromkeys(notes)),
    )


def _requests(asked: DeviceRequest, device: str | Sequence[str], reference: Named) -> list[DeviceRequest]:
    """An ONNX reference runs on the CPU unless told otherwise. A module or a plan runs where it belongs."""
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if len(devices) not in (1, 2):
        raise InputError("Give one device, for the other model, or two: the reference's, then the other's.")
    first = devices[0] if len(devices) == 2 else "cpu" if reference.kind == "onnx" else "auto"
    return [replace(asked, device=first, provider=None, options={}), replace(asked, device=devices[-1])]  # type: ignore[arg-type]


def _run(ours: _Side, theirs: _Side) -> list[str]:
    """Fill both sides' outputs. Returns the outputs on which the reference disagrees with itself."""
    with contextlib.ExitStack() as stack:

        def start(side: _Side) -> Running:
            opener = side.model.opener(side.request, side.calls.feeds, as_reference=side is ours)
            generated = side.calls.layout == "generated"
            return stack.enter_context(Running(side.model.name, opener, side.model.in_process, generated))

        sides, size = [(ours, start(ours)), (theirs, start(theirs))], 0
        if len(ours.calls.feeds) != len(theirs.calls.feeds):
            raise InputError("The samples are not all of one kind of call, so the two models cannot be given the same.")
        for first in range(0, len(ours.calls.feeds), _CALLS_AT_ONCE):
            for side, running in sides:
                side.outputs += running.call("outputs", side.calls.feeds[first : first + _CALLS_AT_ONCE], first)
            if (size := size + byte_size(ours.outputs[first:])) > _MAX_OUTPUT_BYTES:
                break
        again = sides[0][1].call("outputs", ours.calls.feeds[:2])
        for side, running in sides:
            side.facts = running.call("facts")
            if any(len(call) != len(side.names) for call in side.outputs):
                raise InputError(f"The number of outputs of {side.model.name} changes with its input.")
    repeat = measure_accuracy(ours.names, ours.outputs[:2], again)
    return [output.name for output in repeat.outputs if output.fault or output.error > _UNSTEADY]


def _pair_outputs(ours: list[str], theirs: list[str], notes: list[str]) -> tuple[dict[str, str], list[str]]:
    """By name, and those left by position. Also the reference's outputs that the other lacks."""
    pairs = {name: name for name in ours if name in theirs}
    left, spare = [name for name in ours if name not in pairs], [name for name in theirs if name not in pairs]
    if left and len(left) == len(spare):
        if len(left) > 1:
            notes.append(f"Matched the outputs {quoted(left)} with {quoted(spare)} by position.")
        return pairs | dict(zip(left, spare, strict=True)), []
    if spare:
        notes.append(f"The reference has no {quoted(spare)} to compare with.")
    return pairs, left


def _accuracy(
    ours: _Side, theirs: _Side, pairs: dict[str, str], missing: list[str], kinds: dict[str, OutputKind], metric: Metric
) -> Accuracy:
    names = [name for name in ours.names if name in pairs]

    def picked(side: _Side, wanted: list[str]) -> list[list[Any]]:
        places = [side.names.index(name) for name in wanted]
        return [[call[place] for place in places] for call in side.outputs]

    expected, actual = picked(ours, names), picked(theirs, [pairs[name] for name in names])
    accuracy = measure_accuracy(names, expected, actual, kinds, None if missing else metric)
    absent = [OutputError(name, math.inf, fault="is missing") for name in missing]
    return replace(accuracy, outputs=accuracy.outputs + absent)


def _verdict(accuracy: Accuracy, tolerance: float, metric: Metric, generated: bool) -> str:
    evidence = f"{accuracy.samples:,} {'generated input' if generated else 'sample'}{'s' * (accuracy.samples > 1)}"
    if accuracy.passes(tolerance):
        measure = f"{metric} error" if isinstance(metric, str) else "error"
        return f"Passed: {measure} {accuracy.error:.2g} on {evidence} (tolerance {tolerance:g})."
    needed = accuracy.least_tolerance
    step = 10.0 ** (math.floor(math.log10(needed)) - 1) if needed < 1 else None
    hint = f" It passes at --tolerance {math.ceil(needed / step) * step:.2g}." if step else ""
    return f"Failed on {evidence}: {accuracy.explain(tolerance)}.{hint}"


def _rows(ours: _Side, accuracy: Accuracy, tolerance: float, metric: Metric) -> list[dict[str, Any]]:
    rows = []
    for output in accuracy.outputs:
        row = asdict(output)
        del row["uncertainty"]
        shape = getattr(ours.outputs[0][ours.names.index(output.name)], "shape", (0,))
        row["class_scores"] = bool(output.top1_total) and (
            metric == "top1" or looks_like_class_scores(output.name, shape)
        )
        # A metric judges the model as a whole.
        row["passed"] = (
            accuracy.passes(tolerance) if metric and not output.fault else output.least_tolerance <= tolerance
        )
        rows.append(row)
    return rows


def _divergence(
    ours: _Side, theirs: _Side, pairs: dict[str, str], accuracy: Accuracy, tolerance: float, notes: list[str]
) -> dict[str, Any] | None:
    """On the sample where the two differ most."""
    failing = [out.name for out in accuracy.outputs if out.name in pairs and out.least_tolerance > tolerance]
    if not failing:
        notes.append("No node is named, since no output that both have is beyond the tolerance by its plain error.")
        return None

    def badness(index: int) -> float:
        expected = [ours.outputs[index][ours.names.index(name)] for name in failing]
        actual = [theirs.outputs[index][theirs.names.index(pairs[name])] for name in failing]
        found = measure_accuracy(failing, [expected], [actual], dict.fromkeys(failing, "derived")).outputs
        return max((output.least_tolerance for output in found), default=0.0)

    leading = max((out for out in accuracy.outputs if out.name in failing), key=lambda out: out.least_tolerance)
    plainly_over = leading.fault is None and leading.cosine is not None and leading.error > tolerance
    # The sample that the report calls the worst, unless a fault or one channel is the cause, which it may not show.
    worst = leading.worst_sample_index if plainly_over else max(range(len(ours.outputs)), key=badness)

    def graph_of(side: _Side) -> tuple[Side, dict[str, str]]:
        feeds: list[Feed] = [side.calls.feeds[worst], *side.calls.feeds]
        build = side.model.build_for(feeds, side.facts)
        signature = open_source(build.path).signature
        feed = signature.coerce({name: feeds[0][name] for name in signature.input_names if name in feeds[0]})
        return Side(side.model.name, build, side.request, feed), dict(
            zip(side.names, signature.output_names, strict=False)
        )

    try:
        (one, our_names), (other, their_names) = graph_of(ours), graph_of(theirs)
        outputs = {our_names[name]: their_names[paired] for name, paired in pairs.items()}
        found = find_divergence(one, other, outputs, [our_names[name] for name in failing], tolerance)
    except HotlapError as error:  # the comparison itself still stands
        notes.append(f"The layers could not be compared. {error}")
        return None
    if found is None:
        notes.append("No node is named: the two graphs agree on the worst sample, so the cause lies outside them.")
    elif ours.model.kind == "module":
        notes.append(f"The nodes are those of {ours.model.name}'s ONNX export.")
    return {**asdict(found), "sample": worst} if found else None
