"""Finding the output in which a classifier gives its answers, and reading it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.measure.classes import Classes, UnknownLabel, spelling
from hotlap.measure.error import OutputKind, Outputs, looks_like_class_scores
from hotlap.model.labels import Labels
from hotlap.model.signature import format_shape, is_float

NO_ANSWER = -1
_MOST_DISAGREEMENT = 0.2
"""Between two forms of one answer, as a share of what a constant would have. An SVM's label and scores do differ."""
_LEAST_PROBABILITY = 1e-3  # a quantised softmax rounds smaller ones to 0, and changes no answer by that
_LEAST_AMONG_LABELS = 0.25


@dataclass(frozen=True)
class Head:
    """An output that has one answer for each row."""

    index: int
    name: str
    width: int
    """A row's scores: 1 for a lone logit or probability, and 0 where the output is the class itself."""
    values: Sequence[Any] = ()
    """The classes, where the output names them."""
    are_probabilities: bool = False

    def answers(self, outputs: Outputs) -> np.ndarray:
        """Each row's class, by its place."""
        if not self.width:
            places = {value: at for at, value in enumerate(self.values)}
            given = (value for call in outputs for value in np.ravel(call[self.index]).tolist())
            return np.array([places.get(value, NO_ANSWER) for value in given], int)
        scores = self._scores(outputs)
        return np.where(np.isnan(scores).any(1), NO_ANSWER, scores.argmax(1))

    def leads(self, outputs: Outputs, answers: np.ndarray) -> np.ndarray:
        """How far each of these answers is ahead of the best other class, in logits."""
        scores, rows = self._scores(outputs), np.arange(len(answers))
        with np.errstate(invalid="ignore"):
            scores = np.log(np.maximum(scores, _LEAST_PROBABILITY)) if self.are_probabilities else scores
            own, scores[rows, answers] = scores[rows, answers], -np.inf
            return np.asarray(own - scores.max(1))

    def runners_up(self, outputs: Outputs) -> np.ndarray:
        return np.argsort(-self._scores(outputs), 1, kind="stable")[:, 1]

    def _scores(self, outputs: Outputs) -> np.ndarray:
        scores = _table([call[self.index] for call in outputs], self.width, self.values)
        return np.hstack([self.are_probabilities - scores, scores]) if self.width == 1 else scores


@dataclass(frozen=True)
class Classifier:
    head: Head
    """The output that is compared with the labels."""
    forms: list[Head]
    """All that give the same answers, that one included."""
    truth: list[np.ndarray]
    """Each call's labels, as places among the head's classes."""
    notes: list[str]


def find_classifier(
    names: Sequence[str], kinds: Mapping[str, OutputKind], reference: Outputs, labels: Labels
) -> Classifier:
    """Every call of `reference` has labels. Raises InputError unless they fit an output."""
    rows, flat = list(map(len, labels.by_call)), [label for call in labels.by_call for label in call]
    steady = [(at, name) for at, name in enumerate(names) if kinds.get(name) != "unverifiable"]
    heads = [head for at, name in steady if (head := _as_head(at, name, [call[at] for call in reference], rows))]
    if not heads:
        raise _no_classifier(names, kinds, reference[0], rows[0])
    answers = {head.index: head.answers(reference) for head in heads}
    fitting, refusals = [], []
    for head in sorted(heads, key=lambda head: (not head.values, not head.width)):
        forms = [other for other in heads if _agree(answers[head.index], answers[other.index])]
        if head.width and any(not other.width for other in forms):
            continue  # the class that a model gives is its answer, whatever its scores say
        try:
            matched, truth = _match(head, forms, flat, labels.classes)
        except UnknownLabel as refusal:
            refusals.append(refusal)
        else:
            fitting.append((matched, forms, truth, matched.answers(reference)))
    if not fitting:
        raise refusals[0]
    head, forms, truth, given = max(fitting, key=lambda each: np.mean(each[2] == each[3]))
    notes = _doubts(head, truth, given)
    if any(other.index not in {form.index for form in forms} for other, *_ in fitting):
        notes.append(f"Several outputs could hold the answer. Accuracy is that of '{head.name}', which fits best.")
    return Classifier(head, forms, np.split(truth, np.cumsum(rows)[:-1]), notes)


def _table(values: list[Any], width: int, keys: Sequence[Any]) -> np.ndarray:
    if keys:
        return np.array([[row[key] for key in keys] for call in values for row in call], np.float64)
    return np.concatenate([np.reshape(value, (-1, width)) for value in values]).astype(np.float64)


def _as_head(index: int, name: str, values: list[Any], rows: list[int]) -> Head | None:
    first, pairs = values[0], list(zip(values, rows, strict=True))
    keys = list(first[0]) if isinstance(first, list) and first and isinstance(first[0], dict) else []
    if keys:  # a ZipMap
        widths = {len(row) if len(value) == count else 0 for value, count in pairs for row in value}
    elif all(isinstance(value, np.ndarray) for value in values):
        widths = {_width(value.shape, count) for value, count in pairs}
    else:
        return None
    if len(widths) != 1 or not (width := widths.pop()):
        return None
    if not keys and not is_float(first.dtype) and width == 1:
        return Head(index, name, 0, sorted({each for value in values for each in value.ravel().tolist()}))
    if not (keys or (first.dtype.kind not in "OSUc" and looks_like_class_scores(name, (1, width)))):
        return None
    scores = _table(values, width, keys)
    return Head(index, name, width, keys, not ((scores < 0).any() or (scores > 1).any() or "logit" in name.lower()))


def _width(shape: tuple[int, ...], rows: int) -> int:
    """The values for each row. 0 if the shape has other rows, or more than one axis of values."""
    if shape[:1] == (rows,):
        shape = shape[1:]
    elif rows > 1 or len(shape) > 1:
        return 0
    return math.prod(shape) if sum(size > 1 for size in shape) <= 1 else 0


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether they sort the rows into the same classes, however each numbers those."""
    paired: list[set[int]] = [set(), set()]
    agreed = 0
    for (ours, theirs), count in Counter(zip(one.tolist(), other.tolist(), strict=True)).most_common():
        if ours not in paired[0] and theirs not in paired[1]:
            paired[0].add(ours)
            paired[1].add(theirs)
            agreed += count
    commonest = min(max(Counter(each.tolist()).values()) for each in (one, other))
    return len(one) - agreed <= _MOST_DISAGREEMENT * (len(one) - commonest)


def _match(head: Head, forms: list[Head], labels: list[Any], names: Sequence[str]) -> tuple[Head, np.ndarray]:
    """The head with all the classes that the labels need, and each label's place among them."""
    scored = [form for form in forms if form.width]
    count = max(2, head.width or scored[0].width) if scored else None
    spare = 0.0
    if head.width:
        is_named = not head.values and len(names) == count
        classes = Classes(head.values or (names if is_named else range(max(2, head.width))), by_position=is_named)
    elif keys := next((form.values for form in scored if {*head.values} <= {*form.values}), None):
        head, classes = replace(head, values=keys), Classes(keys)
    elif names and {*head.values} <= {*range(len(names))}:
        head, classes = replace(head, values=range(len(names))), Classes(names, by_position=True)
    else:  # only the classes that it gave on the samples are known
        classes, spare = Classes(head.values), (count or math.inf) - len(head.values)
    places = {label: classes.find(label) for label in dict.fromkeys(labels)}
    if unknown := [label for label, place in places.items() if place is None]:
        if head.width == 1 and len({spelling(label) for label in places}) > 2:
            raise UnknownLabel(
                f"The model is no classifier for these labels: '{head.name}' is one number for each row, which tells "
                f"two classes apart, and the labels have {len(places):,} values, such as {unknown[0]!r}."
            )
        unseen = list(dict.fromkeys(map(spelling, unknown)))
        sorts = {type(spelling(name)) for name in classes.names}
        strays = [label for label in unknown if type(spelling(label)) not in sorts or _is_missing(label)]
        if strays or len(unseen) > spare or len(unknown) == len(places):
            raise classes.refusal((strays or unknown)[0])
        places |= {label: len(head.values) + unseen.index(spelling(label)) for label in unknown}
        head = replace(head, values=[*head.values, *unseen])
    return head, np.array([places[label] for label in labels], int)


def _is_missing(label: Any) -> bool:
    return label is None or spelling(label) in ("", "nan")


def _doubts(head: Head, truth: np.ndarray, answers: np.ndarray) -> list[str]:
    """Chance is what these answers would score if the labels were shuffled."""
    labelled, given, total = Counter(truth.tolist()), Counter(answers.tolist()), len(truth)
    accuracy = float(np.mean(truth == answers))
    chance = sum(count * given[place] for place, count in labelled.items()) / total**2
    notes = []
    if not head.width and (never := sum(count for place, count in labelled.items() if not given[place])):
        notes.append(f"{never:,} of the labels name a class that the source gave for no sample.")
    luck = min(2.5 * math.sqrt(chance * (1 - chance) / total), (1 - chance) / 2)
    if accuracy > (chance + luck if len(labelled) > 1 else 0.5):
        return notes
    if head.width > 2 and sum(given[place] for place in labelled) < _LEAST_AMONG_LABELS * total:
        raise InputError(
            f"The largest of the {head.width:,} values in '{head.name}' is seldom a class that any label has. "
            "Either the model is no classifier, or the labels number its classes in another way."
        )
    return [
        *notes,
        f"The source is right on {accuracy:.0%} of the labels, which is no better than chance. "
        "Check that they are in the samples' order, and number the classes as the model does.",
    ]


def _no_classifier(names: Sequence[str], kinds: Mapping[str, OutputKind], call: Sequence[Any], rows: int) -> InputError:
    def describe(name: str, value: Any) -> str:
        shape = f" {format_shape(value.shape)}" if isinstance(value, np.ndarray) else ""
        return f"'{name}'{shape}" + " (random)" * (kinds.get(name) == "unverifiable")

    return InputError(
        "Labels need a classifier, which gives a class or its scores for each row, and one label for each row. "
        f"For a call with {rows:,} label(s), the model gives {', '.join(map(describe, names[:6], call))}."
    )
