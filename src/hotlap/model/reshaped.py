"""Samples at other sizes, made from the real ones, for checking a model beyond the shapes that it was tuned for."""

from collections import defaultdict

import numpy as np

from hotlap.model.samples import has_batch_axis
from hotlap.model.signature import Feed, Signature, shapes_of

_Place = tuple[str, int]  # an input's name and one of its axes


def can_stack(signature: Signature) -> bool:
    return all(spec.shape and has_batch_axis(spec) and not isinstance(spec.shape[0], int) for spec in signature.inputs)


def stacked(feeds: list[Feed], start: int, count: int) -> Feed:
    """One call made of `count` calls of the shape of `feeds[start]`, joined along axis 0."""
    alike = [feed for feed in feeds[start:] + feeds[:start] if shapes_of(feed) == shapes_of(feeds[start])]
    return {name: np.concatenate([alike[at % len(alike)][name] for at in range(count)]) for name in feeds[start]}


def other_sizes(signature: Signature, feeds: list[Feed], count: int) -> dict[str, list[list[Feed]]]:
    """For each dynamic axis, several ways to change its size, each as up to `count` calls.

    The signature does not say which sizes a model accepts, so the caller keeps the ways that the source can run.
    """
    feeds = [feed for feed in feeds if _ranks(feed) == _ranks(feeds[0])]
    groups = linked_axes(signature, feeds[0])
    starts = range(min(count, len(feeds)))
    ways: dict[str, list[list[Feed]]] = {}
    for label, places in groups.items():
        if can_stack(signature) and {axis for _, axis in places} == {0} and len(places) == len(feeds[0]):
            ways[label] = [[stacked(feeds, start, 2) for start in starts]]
            continue
        # An axis such as "past + current" moves with its terms.
        sums = [place for other, more in groups.items() if other != label and _is_sum(other) for place in more]
        size = feeds[0][places[0][0]].shape[places[0][1]]
        changes = [change for change in (-(size // 4), -(size // 2), size // 4, 1, size) if change]
        ways[label] = [
            [_resized(feeds[start], moved, change) for start in starts]
            for moved in ([places, places + sums] if sums else [places])
            for change in dict.fromkeys(changes)
        ]
    return ways


def _ranks(feed: Feed) -> dict[str, int]:
    return {name: len(shape) for name, shape in shapes_of(feed).items()}


def _is_sum(label: str) -> bool:
    return "+" in label or "total" in label.lower()


def linked_axes(signature: Signature, feed: Feed) -> dict[str, list[_Place]]:
    """Axes that must change together: those of one name, and unnamed ones of one position and size."""
    groups: dict[str, list[_Place]] = defaultdict(list)
    for spec in signature.inputs:
        shape = shapes_of(feed).get(spec.name, ())
        for position, (axis, size) in enumerate(zip(spec.shape or [None] * len(shape), shape, strict=False)):
            if not isinstance(axis, int):
                groups[axis or f"axis {position} of size {size}"].append((spec.name, position))
    return groups


def _resized(feed: Feed, places: list[_Place], change: int) -> Feed:
    resized = dict(feed)
    for name, axis in places:
        array = resized[name]
        if size := array.shape[axis]:
            resized[name] = np.take(array, np.arange(max(1, size + change)) % size, axis)
        else:
            resized[name] = np.zeros((*array.shape[:axis], max(1, change), *array.shape[axis + 1 :]), array.dtype)
    return resized
