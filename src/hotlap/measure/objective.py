"""Accuracy on labels as the search's objective: a score over a whole set of outputs.

Only the held-out labels can show a drop, and no trial may run on those samples. So trials are scored by a forecast:
how far they move each answer's lead, against how far the source's leads can move before too many answers are lost.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hotlap.measure.answers import Classifier
from hotlap.measure.drop import Drop, upper_drop
from hotlap.measure.error import Accuracy, Outputs

_BENEFIT_OF_DOUBT = 1.5
"""The forecast is rough, so recipes this far beyond it still get to meet the labels."""
_LEAST_SHIFT = 0.005  # of the mean lead; with less, a few ties would bar even full precision
_LEAST_ERROR_CAP = 0.25


class LabelObjective:
    def __init__(
        self,
        classifier: Classifier,
        reference: Outputs,
        is_fresh: Sequence[bool],
        is_labelled: Sequence[bool],
    ) -> None:
        """`reference` and `is_fresh` cover the labelled calls, and `is_labelled` the calls that stand for new ones."""
        self._head, self._forms, self._is_labelled = classifier.head, classifier.forms, is_labelled
        self._scores = max(self._forms, key=lambda form: (bool(form.width), not form.are_probabilities))
        self._reference = list(itertools.compress(reference, is_fresh))
        self._truth = np.concatenate(list(itertools.compress(classifier.truth, is_fresh)))
        self._was_right = self._head.answers(self._reference) == self._truth
        self.max_drop: float | None = None

    def limit(self, max_drop: float, tolerance: float, *, instead: bool) -> None:
        """Hold recipes to this drop, `instead` of the tolerance or beside it. A score of `tolerance` just passes."""
        self.max_drop, self._tolerance = max_drop, tolerance
        self._exempt = [form.name for form in self._forms] if instead else []
        # Scores that keep their order and little else are a fault. Changing a share p of answers is an error of √2p.
        self._error_cap = max(_LEAST_ERROR_CAP, 2 * math.sqrt(max_drop / 100)) if instead else math.inf
        self._room = _BENEFIT_OF_DOUBT * (self._bearable_shift(max_drop) if self._scores.width else max_drop / 100)

    def drop(self, outputs: Outputs) -> Drop:
        """Given the outputs for all the calls that stand for new ones."""
        is_right = self._head.answers(list(itertools.compress(outputs, self._is_labelled))) == self._truth
        was_right = self._was_right
        counts = (was_right, was_right & ~is_right, is_right & ~was_right)
        return Drop(len(self._truth), *(int(each.sum()) for each in counts))

    def scored(self, accuracy: Accuracy, reference: Outputs, outputs: Outputs, *, forecast: bool) -> Accuracy:
        if self.max_drop is None or not outputs or any(output.fault for output in accuracy.outputs):
            return accuracy
        error = max((output.error for output in accuracy.outputs if output.name in self._exempt), default=0.0)
        share = max(error / self._error_cap, self._shift(reference, outputs) / self._room if forecast else 0)
        return replace(accuracy, exempt=self._exempt, drop_score=share * self._tolerance)

    def _shift(self, reference: Outputs, outputs: Outputs) -> float:
        """The leads' root mean square change or, where there are no scores, the share of changed answers."""
        head = self._scores
        answers = head.answers(reference)
        if not head.width:
            return float(np.mean(answers != head.answers(outputs))) if len(answers) else 0.0
        with np.errstate(invalid="ignore"):
            shifts = head.leads(outputs, answers) - head.leads(reference, answers)
        shifts = shifts[np.isfinite(shifts)]
        return float(np.sqrt(np.mean(shifts**2))) if len(shifts) else 0.0

    def _bearable_shift(self, max_drop: float) -> float:
        """The largest noise on the source's leads with which the labels should still show the drop."""
        head, total = self._scores, len(self._truth)
        answers = head.answers(self._reference)
        leads = np.nan_to_num(head.leads(self._reference, answers), nan=np.inf, posinf=np.inf)
        # Scores may number the classes otherwise than the labels do, so the right answers tell which is which.
        places = dict(zip(answers[self._was_right].tolist(), self._truth[self._was_right].tolist(), strict=True))
        is_next = np.array([places.get(place) for place in head.runners_up(self._reference).tolist()]) == self._truth
        finite = leads[np.isfinite(leads)]
        typical = float(finite.mean()) if finite.any() else 1.0
        shift = _LEAST_SHIFT * typical
        while shift < typical:
            # Nearly the normal distribution's tail.
            changes = 0.5 - 0.5 * np.tanh(0.85 * leads / (1.1 * shift))
            lost, gained = (round(float(changes[rows].sum())) for rows in (self._was_right, is_next))
            if upper_drop(lost, gained, total) > max_drop:
                break
            shift *= 1.1
        return shift
