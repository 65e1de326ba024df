"""Every rewrite, on generated graphs. Nothing is timed, so each is checked whether or not it would have won."""

import contextlib
import tempfile
from pathlib import Path

import onnx
import pytest
import toy
from hard import generated
from hard.generated import convolutional, dense, drawn, encoder, examples, one_row_read, recurrent, worst_error
from hypothesis import given

from hotlap.backends.interface import Target
from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import get_backend
from hotlap.rewrites.job import NotApplicable

EXACT = 2e-5
CLEAN = {"name": "clean"}


def fitted(dialect, mode):
    return {"name": "int8", "dialect": dialect, "narrow": True, "default": mode, "residuals": dialect == "openvino"}


def rewritten(graph, folder, *steps):
    """The rewriter, and the file that `steps` make: after the graph's exact rewrites, unless they start afresh."""
    shop = toy.rewriter(graph.write(folder), graph.samples[:18])
    if CLEAN in steps:
        return shop, shop.folder / shop.make(list(steps))
    survey = shop.survey()
    assert not [note for note in survey.notes if "failed" in note]
    return shop, shop.folder / shop.make([*survey.exact_rewrites, *steps])


def error_of(graph, feeds, backend="onnxruntime", *steps):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shop, built = rewritten(graph, Path(folder), *steps)
        run = get_backend(backend).build(Target(built, shop.signature), Recipe("", backend)).run
        outputs = [run(shop.signature.output_names, feed, None) for feed in feeds]
        return worst_error(toy.reference(shop.folder / shop.source, feeds), outputs)


@examples(50)
@given(drawn(one_row_read, dense, encoder, convolutional, recurrent))
def test_exact_rewrites_keep_the_outputs_for_calls_unlike_the_samples(graph):
    assert error_of(graph, graph.others) < EXACT


@examples(8)
@given(drawn(encoder))
def test_fusions_keep_the_outputs_under_any_mask(graph):
    with contextlib.suppress(NotApplicable):
        assert error_of(graph, graph.others, "onnxruntime", {"name": "attention_op"}) < EXACT


@examples(6)
@given(drawn(dense, one_row_read))
def test_linear_layers_as_convolutions_keep_the_outputs(graph):
    assert error_of(graph, graph.others, "openvino", {"name": "pointwise"}) < EXACT


def first_choices(*options):
    return options[0]


def test_the_generated_graphs_do_get_rewritten(tmp_path):
    _, built = rewritten(encoder(first_choices, "first", layers=1), tmp_path)
    nodes = onnx.load(built).graph.node
    assert {"trim", "hoist"} <= {node.name.partition("_")[0] for node in nodes}
    (tmp_path / "mean").mkdir()
    _, built = rewritten(encoder(first_choices, "masked mean", layers=1), tmp_path / "mean", {"name": "attention_op"})
    assert "Attention" in {node.op_type for node in onnx.load(built).graph.node}


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("head", generated.HEADS)
def test_padding_is_cut_only_where_no_call_can_tell(head, layers):
    """A plain sum ignores padding only while its id is 0, and the first three tokens only while there are three."""
    graph = encoder(first_choices, head, layers)
    assert error_of(graph, graph.others) < EXACT


LOSSY = {
    "ort static": ("onnxruntime", fitted("onnxruntime", "static"), [dense, encoder], 0.06),
    "ort rows": ("onnxruntime", fitted("onnxruntime", "rows"), [dense], 0.06),
    "openvino static": ("openvino", fitted("openvino", "static"), [dense, convolutional], 0.06),
    "openvino rows": ("openvino", fitted("openvino", "rows"), [dense], 0.06),
    "openvino groups": ("openvino", fitted("openvino", "groups"), [dense], 0.06),
    "openvino weights": ("openvino", {"name": "int8_weights"}, [dense, encoder], 0.06),
    "dynamic rows": ("onnxruntime", {"name": "int8_dynamic", "narrow": True, "blocks": False}, [dense, encoder], 0.1),
    "dynamic whole": (
        "onnxruntime",
        {"name": "int8_dynamic", "narrow": True, "blocks": False, "whole": True},
        [dense],
        0.1,
    ),
    "dynamic blocks": ("onnxruntime", {"name": "int8_dynamic", "narrow": True, "blocks": True}, [dense, encoder], 0.1),
    "stock static": ("onnxruntime", {"name": "ort_static", "narrow": True}, [convolutional], 0.15),
    "lstm": ("onnxruntime", {"name": "int8_lstm", "narrow": True, "calibrate": True}, [recurrent], 0.06),
    "half": ("openvino", {"name": "half", "precision": "f16"}, [dense, convolutional], EXACT),  # run in fp32
    "fp16": ("onnxruntime", {"name": "fp16"}, [dense, convolutional, recurrent, encoder], 0.01),
}


@pytest.mark.parametrize("count", [4, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOSSY)
def test_lossy_rewrites_stay_near_the_source_or_decline(name, count):
    backend, step, families, limit = LOSSY[name]
    errors = []

    @examples(count)
    @given(drawn(*families))
    def check(graph):
        other_sizes = [] if "mask" in graph.samples[0] else graph.others
        try:
            errors.append(error_of(graph, graph.samples[18:] + other_sizes, backend, step))
        except NotApplicable:
            return
        assert errors[-1] < limit

    check()
    assert max(errors) > (1e-5 if limit > EXACT else 0)  # some graph did lose precision
