"""Samples from recorded calls. A few large batches are too few to judge by, and say nothing of other sizes."""

import itertools
import random
from collections.abc import Callable, Iterator

import numpy as np

from hotlap.model.signature import Feed

_WANTED = 64
_ENOUGH_ON_A_GPU = 8  # its best recipes are made for the very shapes that they will get
_USUAL_LIMITS = (256, 512)  # of tokens. A search vouches only for sizes near its samples
_ROWS = (1, 2, 1, 4)


def widened(feeds: list[Feed], accepts: Callable[[Feed], bool], on_the_cpu: bool) -> list[Feed]:
    """Every made-up call is one that the model accepts, and gets its own reference from the model."""
    if not all(isinstance(value, np.ndarray) for feed in feeds for value in feed.values()):
        return feeds
    if len(feeds) < (_WANTED if on_the_cpu else _ENOUGH_ON_A_GPU):
        pieces = _pieces(feeds)
        if len(pieces) > len(feeds) and all(map(accepts, _each_batch_size(pieces))):
            feeds = pieces
    if mask := _padding_mask(feeds):
        variants = list(_sequence_variants(feeds, mask))
        feeds = feeds + [variant for variant in variants if accepts(variant)]
    return feeds


def _rows(feed: Feed) -> int:
    return next((len(value) for value in feed.values() if value.ndim), 0)


def _pieces(feeds: list[Feed]) -> list[Feed]:
    """Rows of the calls, singly and in small batches, from all over them."""
    # Only what follows the batch in every call is cut. A table, or a setting, stays whole.
    batched = [name for name in feeds[0] if all(feed[name].shape[:1] == (_rows(feed),) for feed in feeds)]
    mask, total = _padding_mask(feeds), sum(map(_rows, feeds))
    sizes = itertools.cycle(_ROWS if total >= _WANTED // 2 else (1,))
    pieces = []
    for feed in feeds:
        start = 0
        while start < _rows(feed):
            stop = start + next(sizes)
            piece = feed | {name: feed[name][start:stop] for name in batched}
            if mask and piece[mask].any():  # as a tokenizer would give these rows alone
                piece = _cut(piece, mask, int(np.flatnonzero(piece[mask].any(0))[-1]) + 1)
            pieces.append(piece)
            start = stop
    picked = random.Random(0).sample(range(len(pieces)), min(len(pieces), 2 * _WANTED))
    return [{name: value.copy() for name, value in pieces[at].items()} for at in sorted(picked)]


def _each_batch_size(feeds: list[Feed]) -> list[Feed]:
    return list({_rows(feed): feed for feed in feeds}.values())


def _padding_mask(feeds: list[Feed]) -> str | None:
    """An input of ones for the tokens that count and zeros for the rest."""

    def is_mask(array: np.ndarray) -> bool:
        is_table = array.ndim == 2 and array.dtype.kind in "biu"
        return is_table and bool(array.any(1).all() and np.isin(array, (0, 1)).all())

    names = (name for name in feeds[0] if "mask" in name.lower() and "pad" not in name.lower())
    return next((name for name in names if all(is_mask(feed[name]) for feed in feeds)), None)


def _cut(feed: Feed, mask: str, length: int) -> Feed:
    return {name: each[:, :length] if each.shape[:2] == feed[mask].shape else each for name, each in feed.items()}


def _stretched(feed: Feed, mask: str, length: int) -> Feed:
    """Its first row, repeated to that length."""
    (rows, _), places = feed[mask].shape, np.resize(np.flatnonzero(feed[mask][0]), length)
    first = {name: each[:1] if each.shape[:1] == (rows,) else each for name, each in feed.items()}
    return {name: each[:, places] if each.shape[:2] == first[mask].shape else each for name, each in first.items()}


def _sequence_variants(feeds: list[Feed], mask: str) -> Iterator[Feed]:
    """The next texts will have other lengths and be padded, even if these all had one length or came singly."""
    lengths = {feed[mask].shape[1] for feed in feeds}
    if len(lengths) == 1 and (length := min(lengths)) > 2:
        yield _cut(feeds[0], mask, length // 2 + 1)
    longest = max(feeds, key=lambda feed: feed[mask][0].sum())
    yield from (_stretched(longest, mask, length) for length in _USUAL_LIMITS if length > max(lengths))
    if all(feed[mask].all() for feed in feeds):
        for feed in feeds[::8]:
            padded = feed[mask].copy()
            padded[-1, padded.shape[1] // 2 + 1 :] = 0
            yield feed | {mask: padded}
