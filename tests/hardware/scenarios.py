"""What the tests of real providers do in their child process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hardware import graphs

import hotlap


def error(loaded, path, feed):
    pairs = zip(loaded.run(None, feed), graphs.reference(path, feed), strict=True)
    return max(float(np.linalg.norm(got - want) / np.linalg.norm(want)) for got, want in pairs)


def load(path, feed, settings):
    """The report, with the error on `feed` as measured here."""
    loaded = hotlap.load(path, feed, **settings)
    return {**loaded.report, "measured": error(loaded, path, feed)}


def replay(path, settings):
    """Many callers and more shapes than there are recordings. Every answer is compared only after the last call."""
    loaded = hotlap.load(path, **settings)
    feeds = [graphs.feed(rows=1 + call % 11, seed=call) for call in range(44)]
    feeds += [{"x": np.asfortranarray(feed["x"])} for feed in feeds[:11]]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda feed: loaded.run(None, feed)[0], feeds))
    return [(got, graphs.reference(path, feed)[0]) for got, feed in zip(answers, feeds, strict=True)]
