"""ONNX's own operator tests, on every graph that native takes whole."""

import contextlib
import warnings

import numpy as np
import onnx
import pytest

from hotlap.rewrites.job import NotApplicable

pytestmark = pytest.mark.slow
MUST_RUN = """Abs Add And BatchNormalization Cast Ceil Clip Concat Div Elu Equal Exp Erf Expand Flatten Floor GRU
Gather GatherElements GatherND Gelu Gemm GlobalAveragePool Greater HardSigmoid HardSwish Identity InstanceNormalization
IsNaN LSTM LayerNormalization LeakyRelu Less MatMul Max Min Mul Neg Not Or PRelu Pow RMSNormalization RNN Reciprocal
ReduceL2 ReduceMax ReduceMean ReduceSum ReduceSumSquare Relu Reshape Shape Sigmoid Size Slice Softmax Split Sqrt Squeeze
Sub Sum Tanh Transpose Unsqueeze Where Xor AveragePool Conv ConvTranspose DepthToSpace GlobalMaxPool Log LogSoftmax
MaxPool Mish Pad Resize Softplus SpaceToDepth Tile"""


def forms(case):
    """As it is, and with all but the first input as weights, which layers and shapes need."""
    inputs, outputs = case.data_sets[0]
    if not all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fib" for x in (*inputs, *outputs)):
        return
    for kept in {len(inputs), 1} if inputs else ():
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        if model.opset_import[0].version < 13 and not model.opset_import[0].domain:
            with contextlib.suppress(RuntimeError):  # as a search does first
                model = onnx.version_converter.convert_version(model, 13)
        if [node.op_type for node in model.graph.node] == ["LayerNormalization"]:  # its statistics are for training
            del model.graph.node[0].output[1:], model.graph.output[1:]
        pairs = [(value.name, np.asarray(x)) for value, x in zip(model.graph.input, inputs, strict=True)]
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in pairs[kept:])
        del model.graph.input[kept:]
        yield model, dict(pairs[:kept]), outputs[: len(model.graph.output)]


def test_every_case_that_native_takes(here, monkeypatch):
    from onnx.backend.test.case.node import collect_testcases

    from hotlap.native.frontend import compiling

    def only_whole(graph, *others):
        if any(part.op == "Foreign" for part in graph.parts):
            raise NotApplicable
        return partition(graph, *others)

    partition = compiling.partition
    monkeypatch.setattr(compiling, "partition", only_whole)
    monkeypatch.setattr(compiling.graphs, "session", lambda *_: (_ for _ in ()).throw(NotApplicable))
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    ran, wrong, handed_on = set(), [], []
    for case in cases:
        for model, feed, expected in forms(case):
            onnx.save(model, path := here.folder / "case.onnx")
            try:
                (actual,) = here.run(path, [feed])
            except NotApplicable:
                continue
            if actual is None:
                handed_on += [case.name] * all(np.size(x) for x in (*case.data_sets[0][0], *expected))
                continue
            ran.update(node.op_type for node in model.graph.node)
            for got, want in zip(actual, expected, strict=True):
                is_alike = (got.shape, got.dtype) == (np.shape(want), want.dtype)
                wrong += [case.name] * (
                    not (is_alike and np.allclose(got, want, case.rtol, max(case.atol, 1e-6), True))
                )
    assert not wrong
    assert sorted(set(MUST_RUN.split()) - ran) == []
    assert set(handed_on) <= {"test_gemm_high_rank_transpose"}
