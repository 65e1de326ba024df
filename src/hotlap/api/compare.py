"""`hotlap.compare`."""

import contextlib
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hotlap.analysis.judging import Judge
from hotlap.analysis.layers import Side, find_divergence
from hotlap.analysis.process import CandidateProcess
from hotlap.backends.request import DeviceRequest, device_request
from hotlap.errors import HotlapError, InputError
from hotlap.measure.error import Accuracy, Metric, looks_like_class_scores
from hotlap.model.generate import ShapeRequest
from hotlap.model.onnx_file import read_onnx
from hotlap.model.sample_files import MAX_BYTES
from hotlap.model.samples import Samples, byte_size
from hotlap.model.signature import Feed, quoted
from hotlap.remote.target import Remote
from hotlap.sources.kinds import open_source, open_sources
from hotlap.sources.request import DEFAULT_TOLERANCE, DEFAULT_TOLERANCE_WITHOUT_SAMPLES, Request
from hotlap.sources.source import InputRequest, Source, calls_for
from hotlap.system.settings import StrPath

_PART_BYTES = 64 << 20  # of outputs, which are judged and let go
_PART_CALLS = 10_000
_CALLS_AT_ONCE = 8
_EXAMPLES_AT_ONCE = 1000


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `hotlap.compare` found. docs/reference.md describes the fields."""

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
    model: Source
    request: DeviceRequest
    calls: Samples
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
    columns: str | Sequence[str] | None = None,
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
    default = DEFAULT_TOLERANCE_WITHOUT_SAMPLES if samples is None else DEFAULT_TOLERANCE
    models = open_sources([reference] if other is None else [reference, other], weights, allow_pickle)
    where = device_request(asked, device="auto", verify=False)
    models = [model.fetched(where) for model in models]
    models = [models[0], models[-1]]
    if remote := Remote.among(asked):
        from hotlap.remote.comparing import OnTarget

        models[1] = OnTarget(models[1], remote)
    elif other is None and len(_devices(device)) == 1 and models[0].plan and models[0].graph:
        models[0] = open_source(models[0].graph.path)  # a plan always agrees with itself
        models[0].name = f"the source of {models[1].name}"
        report = models[1].plan.report if models[1].plan else {}
        if samples is not None and report.get("metric") == metric:
            default = report.get("tolerance") or default
    tolerance = default if tolerance is None else tolerance
    requests = _requests(where, device, models[0])
    calls = _every_call(models, InputRequest(samples, shapes, batch, to_inputs=to_inputs, columns=columns, whole=True))
    ours, theirs = map(_Side, models, requests, calls)
    judge = _run(ours, theirs, metric, layers, alone=other is None)
    notes = [*ours.calls.notes, *theirs.calls.notes, *ours.facts["notes"], *theirs.facts["notes"], *judge.notes]
    accuracy = judge.accuracy(ours.model.output_kinds(ours.names), tolerance)
    passed = accuracy.passes(tolerance)
    if accuracy.unverifiable:
        notes.append(f"Could not check {quoted(accuracy.unverifiable)}: the reference's is random, or never finite.")
    tuned_to = theirs.model.plan.report.get("tolerance") if theirs.model.plan else None
    if not passed and tuned_to and tuned_to > tolerance:
        is_made_up = theirs.model.plan and theirs.model.plan.report.get("samples", {}).get("generated")
        inputs = "generated inputs" if is_made_up else "real samples"
        notes.append(f"{theirs.model.name} was tuned to a tolerance of {tuned_to:g}, on {inputs}.")
    found = _divergence(ours, theirs, judge, accuracy, tolerance, notes) if layers and not passed else None
    return Comparison(
        passed=passed,
        error=accuracy.error,
        tolerance=tolerance,
        needed_tolerance=accuracy.least_tolerance,
        metric="custom" if callable(metric) else metric,
        verdict=_verdict(accuracy, tolerance, metric, ours.calls.layout == "generated"),
        reference=ours.describe(),
        other=theirs.describe(),
        samples=accuracy.samples,
        generated_inputs=ours.calls.layout == "generated",
        outputs=_rows(judge, accuracy, tolerance, metric),
        unverifiable=accuracy.unverifiable,
        first_divergence=found["node"] if found else None,
        layers=found,
        notes=list(dict.fromkeys(notes)),
    )


def _devices(device: str | Sequence[str]) -> list[str]:
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if len(devices) not in (1, 2):
        raise InputError("Give one device, for the other model, or two: the reference's, then the other's.")
    return devices  # type: ignore[return-value]


def _requests(asked: DeviceRequest, device: str | Sequence[str], reference: Source) -> list[DeviceRequest]:
    """An ONNX reference runs on the CPU unless told otherwise. A module or a plan runs where it belongs."""
    devices = _devices(device)
    first = devices[0] if len(devices) == 2 else "cpu" if reference.kind == "onnx" else "auto"
    return [replace(asked, device=first, provider=None, options={}), replace(asked, device=devices[-1])]  # type: ignore[arg-type]


def _every_call(models: list[Source], inputs: InputRequest) -> list[Samples]:
    """The readers stop early in an iterable, which may be endless. One that has a length is given to them in lots."""
    samples = inputs.samples
    is_one = isinstance(samples, str | os.PathLike | tuple | Mapping) or hasattr(samples, "shape")
    count = 0 if is_one or not isinstance(samples, Iterable) else operator.length_hint(samples)
    if count <= _EXAMPLES_AT_ONCE:
        return calls_for(models, inputs, must_share=True)
    examples, lots, size = itertools.chain(samples), [], 0
    for first in range(0, count, _EXAMPLES_AT_ONCE):
        lot = itertools.islice(examples, _EXAMPLES_AT_ONCE if first + _EXAMPLES_AT_ONCE < count else None)
        try:
            lots.append(
                calls_for(
                    models, replace(inputs, samples=lot, shapes=None if first else inputs.shapes), must_share=True
                )
            )
        except InputError as error:
            raise InputError(f"Counting from sample {first:,}: {error}") from error
        if (size := size + byte_size(lots[-1][0].feeds)) > MAX_BYTES:
            raise InputError(f"The samples hold over {MAX_BYTES >> 30} GiB, which is the limit. Use fewer.")
    return [
        replace(
            parts[0], feeds=[feed for part in parts for feed in part.feeds], notes=[n for p in parts for n in p.notes]
        )
        for parts in zip(*lots, strict=True)
    ]


def _run(ours: _Side, theirs: _Side, metric: Metric, layers: bool, *, alone: bool) -> Judge:
    """Make every call on both sides, and fill their facts."""
    if len(ours.calls.feeds) != len(theirs.calls.feeds):
        raise InputError("The samples are not all of one kind of call, so the two models cannot be given the same.")
    with contextlib.ExitStack() as stack:

        def start(side: _Side) -> CandidateProcess:
            opener = side.model.opener(side.request, side.calls.feeds, as_reference=side is ours)
            generated = side.calls.layout == "generated"
            return stack.enter_context(CandidateProcess(side.model.name, opener, side.model.in_process, generated))

        sides, judge = [(ours, start(ours)), (theirs, start(theirs))], None
        for part in _parts(sides):
            for (side, running), outputs in zip(sides, part, strict=True):
                side.facts = side.facts or running.call("facts")  # a module's outputs have names once it has run
                if any(len(call) != len(side.names) for call in outputs):
                    raise InputError(f"The number of outputs of {side.model.name} changes with its input.")
            if alone and _is_the_same_run(ours, theirs):
                raise InputError(
                    f"{theirs.model.name} would be compared with itself on {theirs.facts['device']}, which proves "
                    "nothing. Give another model, or another --device."
                )
            judge = judge or Judge(ours.facts, theirs.facts, metric, by_sample=layers)
            judge.add(*part)
        assert judge
        # Last, so that a model with a state has seen the same calls on both sides.
        judge.add_repeats(sides[0][1].call("outputs", ours.calls.feeds[: judge.repeats]))
        for side, running in sides:
            side.facts = running.call("facts")
    return judge


def _parts(sides: list[tuple[_Side, CandidateProcess]]) -> Iterator[list[list[list[Any]]]]:
    """Each side's outputs, for as many calls as memory should hold at once."""
    count, done, step = len(sides[0][0].calls.feeds), 0, 1
    while done < count:
        part: list[list[list[Any]]] = [[], []]
        size = 0
        while done < count and size < _PART_BYTES and len(part[0]) < _PART_CALLS:
            answers = [running.call("outputs", side.calls.feeds[done : done + step], done) for side, running in sides]
            largest = max(byte_size(call) for outputs in answers for call in outputs)
            for outputs, more in zip(part, answers, strict=True):
                outputs += more
            done, size = done + step, size + step * largest
            step = max(1, min(_CALLS_AT_ONCE, _PART_BYTES // max(1, largest)))
        yield part


def _is_the_same_run(ours: _Side, theirs: _Side) -> bool:
    """Eager mode on a GPU is not: the reference has tf32 off."""
    eager_on_a_gpu = ours.model.kind == "module" and ours.facts["device"] != "cpu"
    return ours.describe() == theirs.describe() and not eager_on_a_gpu


def _verdict(accuracy: Accuracy, tolerance: float, metric: Metric, generated: bool) -> str:
    evidence = f"{accuracy.samples:,} {'generated input' if generated else 'sample'}{'s' * (accuracy.samples > 1)}"
    if accuracy.passes(tolerance):
        measure = f"{metric} error" if isinstance(metric, str) else "error"
        unchecked = f", with {quoted(accuracy.unverifiable)} unchecked" if accuracy.unverifiable else ""
        return f"Passed{unchecked}: {measure} {accuracy.error:.2g} on {evidence} (tolerance {tolerance:g})."
    needed = accuracy.least_tolerance
    step = 10.0 ** (math.floor(math.log10(needed)) - 1) if needed < 1 else None
    hint = f" It passes at --tolerance {math.ceil(needed / step) * step:.2g}." if step else ""
    return f"Failed on {evidence}: {accuracy.explain(tolerance)}.{hint}"


def _rows(judge: Judge, accuracy: Accuracy, tolerance: float, metric: Metric) -> list[dict[str, Any]]:
    rows = []
    for output in accuracy.outputs:
        row = asdict(output)
        del row["uncertainty"]
        row["class_scores"] = bool(output.top1_total) and (
            metric == "top1" or looks_like_class_scores(output.name, judge.shapes[output.name])
        )
        # A metric judges the model as a whole.
        row["passed"] = (
            accuracy.passes(tolerance) if metric and not output.fault else output.least_tolerance <= tolerance
        )
        rows.append(row)
    return rows


def _divergence(
    ours: _Side, theirs: _Side, judge: Judge, accuracy: Accuracy, tolerance: float, notes: list[str]
) -> dict[str, Any] | None:
    """On the sample where the two differ most."""
    pairs = judge.pairs
    failing = [out.name for out in accuracy.outputs if out.name in pairs and out.least_tolerance > tolerance]
    failing = [name for name in failing if name not in ours.facts.get("plain_values", ())]  # no node gives them
    if not failing:
        notes.append("No node is named, since no output that both have is beyond the tolerance by its plain error.")
        return None

    leading = max((out for out in accuracy.outputs if out.name in failing), key=lambda out: out.least_tolerance)
    plainly_over = leading.fault is None and leading.cosine is not None and leading.error > tolerance
    # The sample that the report calls the worst, unless a fault or one channel is the cause, which it may not show.
    worst = leading.worst_sample_index if plainly_over else judge.worst_sample(failing)

    def graph_of(side: _Side) -> tuple[Side, dict[str, str]]:
        feeds: list[Feed] = [side.calls.feeds[worst], *side.calls.feeds]
        build = side.model.build_for(feeds, side.facts)
        if side.model.plan and build.path.suffix in (".xml", ".json"):
            raise InputError(f"{side.model.name} runs '{build.recipe.name}', which has no ONNX graph to look into.")
        signature = read_onnx(build.path).signature
        feed = signature.coerce({name: feeds[0][name] for name in signature.input_names if name in feeds[0]})
        return Side(side.model.name, build, side.request, feed), dict(
            zip(side.names, signature.output_names, strict=False)
        )

    try:
        (one, our_names), (other, their_names) = graph_of(ours), graph_of(theirs)
        outputs = {
            our_names[name]: their_names[paired]
            for name, paired in pairs.items()
            if name in our_names and paired in their_names
        }
        found = find_divergence(one, other, outputs, [our_names[name] for name in failing], tolerance)
    except HotlapError as error:  # the comparison itself still stands
        notes.append(f"The layers could not be compared. {error}")
        return None
    if found is None:
        notes.append("No node is named: the two graphs agree on the worst sample, so the cause lies outside them.")
    elif ours.model.kind == "module":
        notes.append(f"The nodes are those of {ours.model.name}'s ONNX export.")
    return {**asdict(found), "sample": worst} if found else None
