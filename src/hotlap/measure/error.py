"""How far a model's outputs are from the reference's. docs/accuracy.md states the rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from hotlap.errors import InputError, brief
from hotlap.measure.difference import GUARD as GUARD
from hotlap.measure.difference import OutputError, compare_output

if TYPE_CHECKING:
    from hotlap.model.dataflow import GraphFacts

LEAST_MARGIN = 1.1
"""A lossy recipe must stay this far inside the tolerance on the samples that choose it."""

Metric = str | Callable[[Any, Any], float] | None
OutputKind = Literal["exact", "derived", "unverifiable"]
"""For integers, booleans and strings: "derived" ones come from floats, so a share of them may differ."""
Outputs = Sequence[Sequence[Any]]
"""For each call, the list of its outputs."""


@dataclass(frozen=True)
class Accuracy:
    outputs: list[OutputError]
    samples: int
    unverifiable: list[str] = field(default_factory=list)
    metric_value: float | None = None
    drop_score: float = 0.0
    """With a limit on the drop in accuracy, what these outputs take of it. All of it is the tolerance."""
    exempt: list[str] = field(default_factory=list)
    """The outputs that this score judges in place of their error."""

    @property
    def judged(self) -> list[OutputError]:
        return [output for output in self.outputs if output.name not in self.exempt]

    @property
    def error(self) -> float:
        if self.metric_value is not None:
            return self.metric_value
        return max((output.error for output in self.outputs), default=0.0)

    @property
    def least_tolerance(self) -> float:
        """The smallest tolerance that passes, guards included. Infinite when nothing could be checked."""
        if not self.outputs or any(output.fault for output in self.outputs):
            return math.inf
        if self.metric_value is not None:
            return max(self.metric_value, self.drop_score)
        return max([self.drop_score, *(output.least_tolerance for output in self.judged)])

    @property
    def upper_error(self) -> float:
        """Two standard errors above the error, which is far above it when a few samples hold most of it."""
        if self.metric_value is not None:
            return self.metric_value
        return max((output.error + 2 * output.uncertainty for output in self.judged), default=0.0)

    @property
    def safe_tolerance(self) -> float:
        """The smallest tolerance that other samples like these should pass too."""
        return max(self.least_tolerance * LEAST_MARGIN, self.upper_error)

    def passes(self, tolerance: float) -> bool:
        return self.least_tolerance <= tolerance

    def explain(self, tolerance: float) -> str:
        """Why it does not pass."""
        if not self.outputs:
            return "no output can be checked"
        if self.drop_score and self.drop_score == self.least_tolerance:
            return "it moves the answers too far for these labels to show the drop allowed"
        worst = max(self.judged, key=lambda output: output.least_tolerance)
        if self.metric_value is not None and not worst.fault:
            return f"the metric is {self.metric_value:.2g}, over {tolerance:g}"
        return worst.explain(tolerance)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Accuracy":
        return cls(**{**document, "outputs": [OutputError(**output) for output in document["outputs"]]})


def check_metric(metric: Metric) -> None:
    if not (metric in (None, "top1", "cosine") or callable(metric)):
        raise InputError(f"The metric must be 'top1', 'cosine' or a function, not {metric!r}.")


def measure_accuracy(
    names: Sequence[str],
    reference: Outputs,
    outputs: Outputs,
    kinds: Mapping[str, OutputKind] | None = None,
    metric: Metric = None,
) -> Accuracy:
    """Compare the calls' outputs with the reference's. Outputs not in `kinds` are "exact"."""
    errors, unverifiable = [], []
    for index, name in enumerate(names):
        kind = (kinds or {}).get(name, "exact")
        pairs = [(expected[index], actual[index]) for expected, actual in zip(reference, outputs, strict=True)]
        error = None if kind == "unverifiable" else compare_output(name, pairs, kind == "derived")
        if error is None:
            unverifiable.append(name)
        else:
            errors.append(error)
    faulty = any(error.fault for error in errors)
    value = None if metric is None or faulty else apply_metric(metric, errors, reference, outputs)
    return Accuracy(errors, len(reference), unverifiable, value)


def apply_metric(metric: Metric, errors: list[OutputError], reference: Outputs, outputs: Outputs) -> float:
    # An output that the metric says nothing about keeps its plain error.
    if metric == "top1":
        shares = [(e.top1_changed or 0) / e.top1_total if e.top1_total else e.error for e in errors]
        return max(shares, default=0.0)
    if metric == "cosine":
        # Only vectors have a top-1 answer. A lone number's cosine is its sign.
        gaps = [max(0.0, 1 - e.cosine) if e.top1_total and e.cosine is not None else e.error for e in errors]
        return max(gaps, default=0.0)
    assert callable(metric)
    try:
        values = [float(metric(list(want), list(got))) for want, got in zip(reference, outputs, strict=True)]
    except Exception as error:
        raise InputError(
            f"The metric failed ({type(error).__name__}: {brief(error)}). "
            "It is given two lists for each call, the reference's outputs and the candidate's, and returns a number."
        ) from error
    return math.inf if any(map(math.isnan, values)) else sum(values) / len(values)


def looks_like_class_scores(name: str, shape: tuple[int, ...]) -> bool:
    """Whether changed top-1 answers are worth showing for an output."""
    if any(word in name.lower() for word in ("logit", "score", "prob", "class")):
        return True
    return len(shape) in (1, 2) and not any(word in name.lower() for word in ("embed", "hidden", "pool", "feat"))


def output_kinds_of(facts: "GraphFacts") -> dict[str, OutputKind]:
    kinds: dict[str, OutputKind] = dict.fromkeys(facts.from_floats, "derived")
    return kinds | dict.fromkeys(facts.random, "unverifiable")
