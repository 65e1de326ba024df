"""Trying an exact rewrite on the samples, where the graph alone cannot prove it."""

from pathlib import Path
from typing import Any

import numpy as np

from hotlap.model.signature import Feed
from hotlap.rewrites import graphs

_SAME = 1e-5


def same_answers(original: Path, rewritten: Path, feeds: list[Feed]) -> bool:
    try:
        expected, actual = _outputs(original, feeds), _outputs(rewritten, feeds)
    except Exception:
        return False
    return all(_agree(wanted, given) for wanted, given in zip(expected, actual, strict=True))


def _outputs(path: Path, feeds: list[Feed]) -> list[tuple[Any, ...]]:
    """For each output, its value in every call."""
    session = graphs.session(path)
    return list(zip(*(session.run(None, feed) for feed in feeds), strict=True))


def _agree(wanted: tuple[Any, ...], given: tuple[Any, ...]) -> bool:
    pairs = list(zip(wanted, given, strict=True))
    if not all(
        isinstance(want, np.ndarray) and want.shape == got.shape and want.dtype.kind in "fiub" for want, got in pairs
    ):
        return False
    sizes = [np.linalg.norm(want.astype(float)) for want in wanted]
    errors = [np.linalg.norm(got.astype(float) - want) for want, got in pairs]
    return bool(np.all(errors <= _SAME * np.maximum(sizes, np.median(sizes))))  # a score near 0 is no yardstick
