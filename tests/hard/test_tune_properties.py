"""Whole searches over generated graphs."""

import tempfile
from pathlib import Path

import pytest
import toy
from hard.generated import convolutional, dense, drawn, encoder, examples, recurrent, worst_error
from hypothesis import given
from hypothesis import strategies as st

import hotlap


@pytest.mark.slow
@examples(3)
@given(drawn(encoder, dense, convolutional, recurrent), st.sampled_from([0.05, 1e-4]), st.sampled_from([18, 3]))
def test_what_tune_returns_agrees_with_the_source(graph, tolerance, count):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = graph.write(Path(folder))
        tuned = hotlap.tune(path, graph.samples[:count], tolerance=tolerance, cache_dir=Path(folder, "cache"))
        for model in (tuned, hotlap.load(tuned.save(Path(folder, "m.lap")))):
            for feeds in (graph.samples[18:], graph.others):
                assert worst_error(toy.reference(path, feeds), [model.run(None, feed) for feed in feeds]) <= tolerance
