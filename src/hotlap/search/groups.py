"""Finding the samples that are near copies of each other, such as crops of one photograph or clips of one voice.

A recipe that was fitted to some of a group does well on the rest of it, so a group is held out whole or not at all.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hotlap.model.signature import Feed, is_float

_GAP = 0.15
"""How much farther a group is from all other samples than its members are from their nearest: in squared distance, as
a share of the median's. An even spread of samples has near pairs too, but no such gaps."""
_GAP_RATIO, _COPY_RATIO = 1.5, 400
_WIDTH, _BANDS = 1024, 64
_MOST_VALUES = 1 << 16
_LEAST_WAVEFORM = 4000


def find_groups(feeds: list[Feed], outputs: list[list[Any]], most: int) -> list[list[int]]:
    """Groups of up to `most` positions, in the order of their first members.

    Samples are alike if the model's own outputs say so, or if their inputs are.
    """
    group_of = [{at} for at in range(len(feeds))]
    inputs = [[feed.get(name) for feed in feeds] for name in feeds[0]]
    for values in (list(map(list, zip(*outputs, strict=True))), inputs):
        for cluster in _clusters(distances, most) if (distances := _distances(values)) is not None else ():
            joined = set().union(*(group_of[at] for at in cluster))
            for at in joined if len(joined) <= most else ():
                group_of[at] = joined
    return [sorted(group) for at, group in enumerate(group_of) if at == min(group)]


def _clusters(distances: np.ndarray, most: int) -> Iterator[list[int]]:
    """Those that stand apart, by single linkage: the shortest links of a spanning tree are joined first."""
    cluster_of = [([at], np.inf) for at in range(len(distances))]
    for length, *ends in sorted(_spanning_tree(distances)):
        parts = [cluster_of[end] for end in ends]
        for members, inner in parts:
            if len(members) <= most and length > min(max(inner + _GAP, inner * _GAP_RATIO), inner * _COPY_RATIO + 1e-4):
                yield members
        joined = (parts[0][0] + parts[1][0], length)
        for at in joined[0]:
            cluster_of[at] = joined


def _spanning_tree(distances: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """Prim's algorithm."""
    outside, nearest, link = (
        np.ones(len(distances), bool),
        np.full(len(distances), np.inf),
        np.zeros(len(distances), int),
    )
    latest = 0
    for _ in range(len(distances) - 1):
        outside[latest], nearest[latest] = False, np.inf
        closer = outside & (distances[latest] < nearest)
        nearest[closer], link[closer] = distances[latest, closer], latest
        latest = int(nearest.argmin())
        yield float(nearest[latest]), latest, int(link[latest])


def _distances(values: list[list[Any]]) -> np.ndarray | None:
    """Squared and as shares of their median, over all these inputs or outputs. None if none tells samples apart."""
    count = len(values[0]) if values else 0
    total, used = np.zeros((count, count), np.float32), 0
    for each in values:
        if not all(isinstance(value, np.ndarray) and value.size and value.dtype.kind not in "OSU" for value in each):
            continue
        points = np.array([_describe(value) for value in each])
        points -= points.mean(0)
        points = (points / (np.abs(points).max() or 1)).astype(np.float32)
        lengths = np.einsum("ij,ij->i", points, points)
        squared = np.maximum(lengths[:, None] + lengths - 2 * points @ points.T, 0)
        if (median := np.median(squared[:256, :256])) > 1e-6:
            total, used = total + squared / median, used + 1
    return total / used if used else None


def _describe(value: np.ndarray) -> np.ndarray:
    """A vector of one length for any shape."""
    flat = value.ravel()[:_MOST_VALUES]
    if not is_float(value.dtype) and value.itemsize > 2:  # ids: which ones occur, wherever they stand
        counts = np.bincount(np.unique(flat).astype(np.int64) % _WIDTH, minlength=_WIDTH)
        return counts / np.linalg.norm(counts)
    flat = np.nan_to_num(flat.astype(np.float64), posinf=0, neginf=0)
    if value.ndim and value.shape[-1] == value.size >= _LEAST_WAVEFORM:  # sound: a voice shows in its spectrum
        power = np.abs(np.fft.rfft(flat)) ** 2
        bands = np.array([band.mean() for band in np.array_split(power, _BANDS)])
        return np.pad(np.log(bands / (power.mean() or 1) + 1e-6), (0, _WIDTH - _BANDS))
    return np.bincount(np.arange(len(flat)) % _WIDTH, flat, minlength=_WIDTH)
