"""The outputs of a classifier that are Python's objects, made from its arrays once the kernels are done."""

from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from hotlap.native.program import Segment

Labelling = Callable[[np.ndarray], Any]
"""It gives None for an array that it cannot take."""
_MANY_ROWS = 8


def _names(labels: list[str]) -> Labelling:
    return np.array(labels, object).take


def _zip_map(labels: list[Any]) -> Labelling:
    """ONNX Runtime's dictionaries are sorted by key."""
    keys, order = sorted(labels), sorted(range(len(labels)), key=labels.__getitem__)
    width, is_sorted, first, last = (len(keys),), keys == labels, keys[0], keys[-1]

    def zipped(scores: np.ndarray) -> list[dict[Any, float]] | None:
        if scores.shape[1:] != width:
            return zipped(scores[None]) if scores.shape == width else None
        scores = scores if is_sorted else scores[:, order]
        # No list is made for each row, which would set the garbage collector going.
        if width == (2,):
            values = iter(scores.ravel().tolist())
            return [{first: value, last: next(values)} for value in values]
        if len(scores) < _MANY_ROWS:
            return [dict(zip(keys, row, strict=False)) for row in scores.tolist()]
        rows = list(map(dict.copy, repeat(dict.fromkeys(keys, 0.0), len(scores))))
        for key, column in zip(keys, scores.T, strict=True):
            for row, value in zip(rows, column.tolist(), strict=True):
                row[key] = value
        return rows

    return zipped


LABELLINGS: dict[str, Callable[..., Labelling]] = {"Names": _names, "ZipMap": _zip_map}


def is_labelling(segment: Segment) -> bool:
    return any(node.op in LABELLINGS for node in segment.nodes)


class LabellingSegment:
    """Each node takes the input at its own place, and gives the output there."""

    def __init__(self, segment: Segment) -> None:
        self.functions = [LABELLINGS[node.op](**node.settings) for node in segment.nodes]

    def __call__(self, arrays: list[Any]) -> list[Any] | None:
        outputs = [function(array) for function, array in zip(self.functions, arrays, strict=True)]
        return None if any(output is None for output in outputs) else outputs
