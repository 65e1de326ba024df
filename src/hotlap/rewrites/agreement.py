"""Trying an exact rewrite on the samples, where the graph alone cannot prove it."""

from pathlib import Path

import numpy as np

from hotlap.model.signature import Feed
from hotlap.rewrites import graphs

_SAME = 1e-5


def same_answers(original: Path, rewritten: Path, feeds: list[Feed]) -> bool:
    before = graphs.session(original)
    expected = [before.run(None, feed) for feed in feeds]
    del before
    try:
        after = graphs.session(rewritten)
        pairs = [
            pair
            for feed, want in zip(feeds, expected, strict=True)
            for pair in zip(want, after.run(None, feed), strict=True)
        ]
    except Exception:
        return False
    return all(_agree(want, got) for want, got in pairs)


def _agree(want: object, got: np.ndarray) -> bool:
    if not isinstance(want, np.ndarray) or want.shape != got.shape or want.dtype.kind not in "fiub":
        return False
    return bool(np.linalg.norm(got.astype(float) - want) <= _SAME * np.linalg.norm(want.astype(float)))
