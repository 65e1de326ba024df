"""Cut trailing padding off a call's inputs, inside the graph.

Where the mask hides the padding and no output has a token axis, the answer is the same and the work shrinks with the
text. Nothing in a graph promises that, so it is kept only if it changes no output on the calibration samples, nor on
those samples with other masks and with real tokens under the padding.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from hotlap.model.signature import Feed, Signature
from hotlap.rewrites import graphs
from hotlap.rewrites.agreement import same_answers
from hotlap.rewrites.job import Job, NotApplicable

_LEAST_PADDING = 0.15
_CHECKED_SAMPLES = 16


def apply(job: Job) -> None:
    masks = [name for name in job.signature.input_names if _is_padding_mask(name, job.signature, job.feeds)]
    if not masks:
        raise NotApplicable
    mask = masks[0]
    model = graphs.load(job.model)
    editor = graphs.Editor(model, "trim")
    inputs = {value.name: value for value in model.graph.inputs}
    # The samples' sizes alone do not tell: a second sequence may be padded to the same length.
    axes = {spec.name: spec.shape[1] for spec in job.signature.inputs if spec.shape and len(spec.shape) > 1}
    along_tokens = [
        name
        for name, axis in axes.items()
        if axis == axes[mask]
        and all(name in feed and np.shape(feed[name])[:2] == feed[mask].shape for feed in job.feeds)
    ]
    readers = {inputs[name]: list(inputs[name].uses()) for name in along_tokens}
    named_masks = [name for name in along_tokens if job.feeds[0][name].ndim == 2 and "mask" in name.lower()]
    masks = [name for name in along_tokens if name in masks or name in named_masks]
    lengths = [_length(editor, inputs[name]) for name in masks]
    length = lengths[0] if len(lengths) == 1 else editor.add("Max", *lengths)
    for value, uses in readers.items():
        cut = editor.add("Slice", value, np.array([0]), length, np.array([1]))
        for node, position in uses:
            node.replace_input_with(position, cut)
    for node in model.graph:
        for result in node.outputs:
            if not result.is_graph_output():
                result.shape = None
    most_padded = sorted(job.feeds, key=lambda feed: np.mean(feed[mask]))[:_CHECKED_SAMPLES]
    altered = [*_altered(most_padded[0], masks, along_tokens), *_altered(most_padded[-1], masks, along_tokens)]
    if not same_answers(job.model, graphs.save(model, job.folder), most_padded + altered):
        raise NotApplicable


def _is_padding_mask(name: str, signature: Signature, feeds: list[Feed]) -> bool:
    spec = signature.inputs[signature.input_names.index(name)]
    if not spec.type.startswith("tensor") or len(spec.shape or ()) != 2 or spec.dtype.kind not in "iubf":
        return False
    masks = [feed[name] for feed in feeds]
    if not all(np.isin(mask, (0, 1)).all() and mask.size and mask.any(1).all() for mask in masks):
        return False
    kept = sum(np.flatnonzero(mask.any(0))[-1] + 1 for mask in masks)
    return kept <= (1 - _LEAST_PADDING) * sum(mask.shape[1] for mask in masks)


def _length(editor: graphs.Editor, mask: ir.Value) -> ir.Value:
    """One past the last position that any row attends to. A row that attends to none keeps them all."""

    def whole_numbers(value: ir.Value) -> ir.Value:
        return editor.add("Cast", value, to=ir.DataType.INT32)

    one = editor.constant(1, np.int32)
    width = whole_numbers(editor.add("Gather", editor.add("Shape", mask), np.array(1)))
    positions = editor.add("Range", one, editor.add("Add", width, one), one)
    attended = editor.add("Mul", whole_numbers(editor.add("Cast", mask, to=ir.DataType.BOOL)), positions)
    ends = editor.with_axes("ReduceMax", attended, [1], keepdims=0)
    ends = editor.add("Where", editor.add("Less", ends, one), width, ends)
    return editor.add("Cast", editor.with_axes("ReduceMax", ends, [0], keepdims=1), to=ir.DataType.INT64)


def _altered(feed: Feed, masks: list[str], along_tokens: list[str]) -> Iterator[Feed]:
    """Real tokens under the padding too, with masks that are as they were, very short, holed, and empty on the left.

    Padding is often harmless only because its id has a zero embedding, or because no sample is short enough.
    """
    attended = np.any([feed[name].any(0) for name in masks], axis=0)
    places, end = np.arange(len(attended)), np.flatnonzero(attended)[-1] + 1
    filled = {name: np.take(feed[name], places % end, axis=1) for name in along_tokens if name not in masks}
    for kept in (places < end, places < 1, places < 2, places % 3 != 1, places >= end // 2):
        yield {**feed, **filled, **{name: feed[name] * kept for name in masks}}
