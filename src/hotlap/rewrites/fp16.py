"""float16 for accelerators, layer by layer. Inputs, outputs and whatever float16 cannot hold stay in float32."""

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job, NotApplicable

_MOST_SAMPLES = 16
LARGEST = 65504 / 4  # room for inputs larger than the samples
_SMALLEST_PEAK = 1e-4  # float16 loses digits below 6e-5

# Operators whose float inputs and outputs are all of one type, which may be float16.
_CONVERTIBLE = frozenset(
    {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
    | {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Abs", "Min", "Max", "Sum", "Clip", "Where"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Erf", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softmax"}
    | {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "ReduceMean", "ReduceMax", "Resize"}
    | {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "DepthToSpace", "SpaceToDepth"}
    | {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather", "Expand", "Pad"}
)
_FIRST_INPUT_ONLY = {"Resize"}  # its scales are always float32


def apply(job: Job) -> None:
    model, protected = graphs.load(job.model), graphs.protected(job.model)
    candidates = [node for node in model.graph if node.domain == "" and node.op_type in _CONVERTIBLE]
    peaks = float_peaks(job, candidates)
    chosen, kept = [], []
    for node in candidates:
        outputs = [value.name for value in node.outputs if value.name]
        if not all(name in peaks for name in outputs):
            continue
        names = outputs + [value.name for value in _typed_inputs(node) if value and value.name in peaks]
        if protected.isdisjoint(outputs) and all(_fits(peaks[name]) for name in names):
            chosen.append(node)
        else:
            kept.append(node.name)
    if not chosen:
        raise NotApplicable("no layer can run in float16")
    converter = _Converter(model, set(peaks))
    for node in chosen:
        converter.convert(node)
    graphs.save(model, job.folder)
    if kept:
        job.remarks["layers"] = {"fp32": kept}


def _fits(peak: float) -> bool:
    return peak == 0 or _SMALLEST_PEAK <= peak <= LARGEST


def _typed_inputs(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs[:1] if node.op_type in _FIRST_INPUT_ONLY else node.inputs)


def float_peaks(job: Job, nodes: list[ir.Node]) -> dict[str, float]:
    """The largest magnitude of each float32 value that these nodes read or write."""
    peaks: dict[str, float] = {}

    def note(name: str, array: object) -> None:
        if isinstance(array, np.ndarray) and array.dtype == np.float32:
            peak = np.nan_to_num(np.abs(array).max(initial=0), nan=np.inf, posinf=np.inf)
            peaks[name] = max(peaks.get(name, 0), float(peak))

    computed = []
    for name, value in {v.name: v for node in nodes for v in (*node.inputs, *node.outputs) if v and v.name}.items():
        if graphs.is_constant(value):
            note(name, graphs.constant(value))
        elif not value.is_graph_input():
            computed.append(name)
    session = graphs.session(job.model, computed, optimize=False)
    for feed in job.feeds[:_MOST_SAMPLES] if computed else ():
        for name, array in (*feed.items(), *zip(computed, session.run(computed, feed), strict=True)):
            note(name, array)
    return peaks


class _Converter:
    """Gives each node a float16 twin and a cast back. Twins read each other, so only the casts at the edges stay."""

    def __init__(self, model: ir.Model, floats: set[str]) -> None:
        self._editor, self._floats = graphs.Editor(model, "fp16"), floats
        self._halves: dict[str | None, ir.Value] = {}

    def convert(self, node: ir.Node) -> None:
        typed = _typed_inputs(node)
        inputs = [self._half(value) if value and value.name in self._floats else value for value in typed]
        twin = self._editor.node(node.op_type, [*inputs, *node.inputs[len(typed) :]], outputs=len(node.outputs))
        twin.attributes.update(node.attributes)
        twin.name, node.name = node.name, twin.name
        for old, half in zip(node.outputs, twin.outputs, strict=True):
            if old.name:
                self._halves[old.name] = half
                self._editor.replace(old, self._editor.add("Cast", half, to=int(ir.DataType.FLOAT)))
        self._editor.graph.remove(node, safe=True)

    def _half(self, value: ir.Value) -> ir.Value:
        if value.name not in self._halves:
            array = graphs.constant(value)
            self._halves[value.name] = (
                self._editor.add("Cast", value, to=int(ir.DataType.FLOAT16))
                if array is None
                else self._editor.constant(array, np.float16)
            )
        return self._halves[value.name]
