"""Small graphs with awkward but valid layers, and calls for them. `pick(*options)` makes every choice."""

import itertools
import math
import tempfile
from dataclasses import dataclass, field

import numpy as np
import toy
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from toy import normal

_HOME = tempfile.TemporaryDirectory()
set_hypothesis_home_dir(_HOME.name)


def examples(count):
    """The same examples on every run. They are small already, and shrinking would take minutes."""
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def drawn(*families):
    @st.composite
    def graphs(draw):
        return draw(st.sampled_from(families))(lambda *options: draw(st.sampled_from(options)))

    return graphs()


@dataclass
class Graph:
    opset: int
    inputs: str
    nodes: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    samples: list = field(default_factory=list)
    others: list = field(default_factory=list)
    """Valid calls unlike the samples: other sizes, and other masks."""

    def _repr_pretty_(self, printer, cycle):
        """What hypothesis shows of a failing graph."""
        printer.text(f"opset {self.opset}: {self.text}")

    @property
    def text(self):
        outputs = ", ".join(f"float[] {name}" for name in dict.fromkeys(self.outputs))
        return f"({self.inputs}) => ({outputs}) {{ {' '.join(self.nodes)} }}"

    def add(self, op, *inputs):
        """Inputs are names, or arrays that become initializers. Returns the result's name."""
        name = f"v{len(self.nodes)}"
        self.nodes.append(f"{name} = {op}({', '.join(map(self.name_of, inputs))})")
        return name

    def name_of(self, value):
        if isinstance(value, str):
            return value
        name = f"w{len(self.weights)}"
        self.weights[name] = value
        return name

    def random(self, *shape, scale=1.0):
        return normal(*shape, seed=len(self.weights), scale=scale)

    def with_axes(self, op, value, axes, attributes=""):
        if self.opset >= (13 if op in ("Unsqueeze", "ReduceSum") else 18):
            return self.add(f"{op}<{attributes}>" if attributes else op, value, axes)
        return self.add(f"{op}<{', '.join(filter(None, [f'axes={axes}', attributes]))}>", value)

    def linear(self, value, width, outputs):
        product = self.add("MatMul", value, self.random(width, outputs, scale=width**-0.5))
        return self.add("Add", product, self.random(outputs, scale=0.3))

    def norm(self, value, width):
        gain, shift = 1 + self.random(width, scale=0.1), self.random(width, scale=0.1)
        if self.opset >= 17:
            return self.add("LayerNormalization", value, gain, shift)
        centred = self.add("Sub", value, self.with_axes("ReduceMean", value, [-1]))
        variance = self.with_axes("ReduceMean", self.add("Pow", centred, np.float32(2)), [-1])
        unit = self.add("Div", centred, self.add("Sqrt", self.add("Add", variance, np.float32(1e-5))))
        return self.add("Add", self.add("Mul", unit, gain), shift)

    def write(self, folder):
        return toy.write(folder / "m.onnx", self.text, opset=self.opset, ir_version=8, **self.weights)


def _with_calls(graph, shape, *other_shapes):
    graph.samples = [{"x": normal(*shape, seed=seed)} for seed in range(24)]
    graph.others = [{"x": normal(*other, seed=99)} for other in other_shapes]
    return graph


def _matrix(graph, pick, *shape):
    weights = graph.random(*shape, scale=(math.prod(shape[1:]) if len(shape) > 2 else shape[0]) ** -0.5)
    oddity = pick(*["none"] * 6, "zero", "dead rows", "dead columns", "denormal")
    if oddity == "dead columns":
        weights[:, ::2] = 0
    elif oddity != "none":
        weights[:: 1 if oddity == "zero" else 2] *= 1e-40 if oddity == "denormal" else 0
    return weights


def _activation(graph, pick, value):
    op = pick("Relu", "Tanh", "Identity", "LeakyRelu", "Sigmoid", "Relu", "Tanh", "constant")
    if op == "constant":
        return graph.add("Add", graph.add("Relu", graph.add("Sub", value, np.float32(1e3))), np.float32(pick(0, 2)))
    return graph.add(op, value)


def _gemm(graph, pick, value, width, outputs):
    turn_a, turn_b, weights = pick(0, 0, 1), pick(0, 1), _matrix(graph, pick, width, outputs)
    bias = pick(None, (outputs,), (1, outputs), (), (1,))
    return graph.add(
        f"Gemm<transA={turn_a}, transB={turn_b}, alpha={pick(1.0, -0.5)}, beta={pick(1.0, 2.0, 0.0)}>",
        graph.add("Transpose", value) if turn_a else value,
        np.ascontiguousarray(weights.T) if turn_b else weights,
        *([] if bias is None else [graph.random(*bias)]),
    )


def dense(pick, ranks=(2, 3, 1, 4)):
    """Linear layers on an input of rank 1 to 4, of which one row may be picked at the end."""
    rank, width = pick(*ranks), pick(16, 17)
    graph = Graph(pick(17, 11, 13, 21), f"float[{', '.join([*'abc'[: rank - 1], str(width)])}] x")
    _with_calls(graph, *((*sizes[: rank - 1], width) for sizes in ((2, 5, 3), (1, 1, 1), (3, 2, 7), (1, 9, 2))))
    value, square = "x", None
    for _ in range(pick(2, 1, 3)):
        before, outputs = value, pick(width, width, 24, 33)
        if rank == 2 and pick(True, False):
            value = _gemm(graph, pick, value, width, outputs)
        else:
            weights = square if square and outputs == width else graph.name_of(_matrix(graph, pick, width, outputs))
            square = weights if outputs == width and pick(True, False) else None  # for the next layer to share
            value = graph.add("MatMul", value, weights)
            graph.outputs += [value] * pick(0, 0, 0, 1)
            bias = graph.random(*pick((outputs,), (outputs,), (1,) * (rank - 1) + (outputs,), ()))
            value = graph.add("Add", *pick((value, bias), (bias, value)))
        graph.outputs += [value] * pick(0, 0, 0, 1)
        if pick(False, False, True):
            value = graph.add("Add", value, graph.linear(before, width, outputs))
        value = _activation(graph, pick, value)
        if outputs == width and pick(True, False):
            value = graph.norm(graph.add("Add", value, before), width)
        if rank > 1 and pick(False, False, True):  # rows meet, so that a pick cannot move past here
            value = graph.add("Add", value, graph.with_axes("ReduceMean", value, [pick(0, rank - 2)]))
        width, square = outputs, square if outputs == width else None
    if rank > 2 and (how := pick("Gather", "Slice", "Gather one", None)):
        axis, index = pick(1, 0), pick(0, -1)
        if how == "Slice":
            value = graph.add("Slice", value, [index], [1 if index == 0 else 2**63 - 1], [axis])
        else:
            value = graph.add(f"Gather<axis={axis}>", value, index if how == "Gather" else [index])
    graph.outputs.append(value)
    return graph


def one_row_read(pick):
    """Mostly without inner outputs or mixing of rows, which would leave a pick nowhere to move."""
    plain = pick(True, True, False)
    return dense(lambda *options: options[0] if plain and options[:2] == (0, 0) else pick(*options), ranks=[3])


def convolutional(pick):
    axes, channels = pick(2, 1, 2, 3), pick(16, 18)
    graph = Graph(pick(17, 11, 21), f"float[n, {channels}, {', '.join('hwd'[:axes])}] x")
    _with_calls(graph, *((n, channels, *sizes[:axes]) for n, *sizes in ((1, 13, 14, 13), (2, 16, 13, 13))))
    value = "x"
    for _ in range(pick(2, 1)):
        before, outputs = value, pick(channels, 2 * channels)
        groups, size, padding = (
            pick(1, 1, 2, channels),
            pick(3, 1, 2),
            pick("pads", "SAME_UPPER", "SAME_LOWER", "VALID"),
        )
        stride, dilation = pick(1, 1, 2), 1 if "SAME" in padding else pick(1, 2)
        pads = f"pads={[size - 1] * axes + [0] * axes}" if padding == "pads" else f'auto_pad="{padding}"'
        value = graph.add(
            f"Conv<group={groups}, strides={[stride] * axes}, dilations={[dilation] * axes}, {pads}>",
            value,
            _matrix(graph, pick, outputs, channels // groups, *[size] * axes),
            *[graph.random(outputs)] * pick(1, 0),
        )
        graph.outputs += [value] * pick(0, 0, 1)
        if pick(False, True):
            moments = graph.random(outputs), 1 + graph.random(outputs) ** 2
            value = graph.add(
                "BatchNormalization", value, 1 + graph.random(outputs, scale=0.2), graph.random(outputs), *moments
            )
        if outputs == channels and stride == 1 and "SAME" in padding:
            value = graph.add("Add", value, before)
        if pick(False, False, True):  # a second reader, of another geometry
            graph.outputs.append(graph.add("Conv", before, graph.random(32, channels, *[1] * axes, scale=0.2)))
        value, channels = _activation(graph, pick, value), outputs
    graph.outputs.append(value)
    return graph


def recurrent(pick):
    hidden, width, direction = pick(8, 9), pick(12, 9), pick("forward", "reverse", "bidirectional")
    ways, graph = 1 + (direction == "bidirectional"), Graph(pick(17, 11), f"float[steps, 2, {width}] x")
    _with_calls(graph, (6, 2, width), (2, 2, width), (11, 2, width))
    state = (ways, 2, hidden)
    optional = [(ways, 8 * hidden), None, state, state, (ways, 3 * hidden)]  # bias, lengths, h, c and peepholes
    extras = [
        (graph.random(*shape, scale=0.3) if shape else np.int32([2, 1])) if pick(False, True) else '""'
        for shape in optional
    ]
    weights = [graph.random(ways, 4 * hidden, columns, scale=0.3) for columns in (width, hidden)]
    results = pick(("y", "h", "c"), ("y",), ('""', "h"), ('""', '""', "c"))
    settings = f'hidden_size={hidden}, direction="{direction}"' + pick("", ", clip=0.8", ", input_forget=1")
    inputs = ", ".join(map(graph.name_of, ["x", *weights, *extras]))
    graph.nodes.append(f"{', '.join(results)} = LSTM<{settings}>({inputs})")
    graph.outputs += [name for name in results if name != '""']
    return graph


def _attention(graph, value, bias, width):
    """As BERT's exports spell it, which is what ONNX Runtime's fusion looks for."""

    def heads(order):
        return graph.add(f"Transpose<perm={order}>", graph.add("Reshape", graph.linear(value, width, width), split))

    split = [0, 0, 2, width // 2]
    query, key, values = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    scores = graph.add("Div", graph.add("MatMul", query, key), np.float32(math.sqrt(width // 2)))
    mixed = graph.add("MatMul", graph.add("Softmax<axis=3>", graph.add("Add", scores, bias)), values)
    joined = graph.add("Reshape", graph.add("Transpose<perm=[0, 2, 1, 3]>", mixed), [0, 0, width])
    return graph.norm(graph.add("Add", graph.linear(joined, width, width), value), width)


HEADS = ("first", "masked mean", "sum", "first three", "last", "tokens")


def encoder(pick, head=None, layers=None):
    """Token ids and a mask. The samples are padded on the right with id 0, whose embedding is zero."""
    graph, width = Graph(pick(17, 13), "int64[batch, tokens] ids, int64[batch, tokens] mask"), 16
    table = graph.random(50, width)
    table[0] = 0
    value, layers = graph.add("Gather", table, "ids"), pick(1, 0, 2) if layers is None else layers
    if layers:
        kept = graph.add("Cast<to=1>", graph.with_axes("Unsqueeze", graph.with_axes("Unsqueeze", "mask", [1]), [2]))
        bias = graph.add("Mul", graph.add("Sub", np.float32(1), kept), np.float32(pick(-1e4, -3.4028234e38)))
        value = graph.norm(value, width)
    for _ in range(layers):
        value = _attention(graph, value, bias, width)
        wide = graph.add("Relu", graph.linear(value, width, 2 * width))
        value = graph.norm(graph.add("Add", graph.linear(wide, 2 * width, width), value), width)
    head = head or pick(*HEADS)
    if head in ("first", "last"):
        value = graph.add("Gather<axis=1>", value, 0 if head == "first" else -1)
    elif head == "first three":
        value = graph.with_axes("ReduceMean", graph.add("Slice", value, [0], [3], [1]), [1])
    elif head != "tokens":
        weights = graph.with_axes("Unsqueeze", graph.add("Cast<to=1>", "mask"), [2])
        total = graph.with_axes("ReduceSum", value if head == "sum" else graph.add("Mul", value, weights), [1])
        value = graph.add("Div", total, graph.add("Max", graph.with_axes("ReduceSum", weights, [1]), np.float32(1)))
    graph.outputs.append(graph.linear(value, width, 16))
    graph.samples = toy.calls(toy.sentences(24, tokens=16))
    places, rng = np.arange(12), np.random.default_rng(1)
    masks = np.int64([places >= 5, (places % 3 != 1) & (places < 9), places < 1, places < 7, places >= 0, places < 0])
    batches = [*([mask] for mask in masks), *itertools.pairwise(masks[1:])]
    graph.others = [{"ids": rng.integers(1, 50, (len(rows), 12)), "mask": np.stack(rows)} for rows in batches]
    return graph


def worst_error(expected, actual):
    """Of any output over the calls, worked out without hotlap. Outputs under 0.1 in size count as 0.1."""
    errors = []
    for wanted, got in zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True):
        assert [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in wanted]
        want, have = (np.concatenate([array.ravel() for array in arrays]) for arrays in (wanted, got))
        errors.append(np.linalg.norm(have - want) / max(np.linalg.norm(want), 0.1 * math.sqrt(want.size)))
    return np.max(errors)
