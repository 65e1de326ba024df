"""What a graph's wiring says about its inputs and outputs, read without running it."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

import onnx
from onnx import TensorProto

_FLOATS = {code for name, code in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"}
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_QUANTISES = {
    "QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits",
    "QLinearConv", "QLinearMatMul",
}  # fmt: skip
_READS_SHAPE_ONLY = {"Shape", "Size"}
_KEEPS_VALUES = {"Cast", "Reshape", "Squeeze", "Unsqueeze", "Identity", "Flatten", "Transpose", "Expand", "Slice"}
LAYERS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Einsum"}
TREE_ENSEMBLES = {"TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"}
_COMPUTES_IN_FLOAT = {"TreeEnsembleClassifier", "LinearClassifier", "SVMClassifier", "DequantizeLinear"}
# For each operator, the inputs whose values (not shapes) decide an output's shape or the path taken.
_SHAPE_DECIDERS = {
    "NonZero": (0,), "Unique": (0,), "NonMaxSuppression": (0, 1, 2, 3, 4), "Compress": (1,), "If": (0,),
    "Reshape": (1,), "Expand": (1,), "Tile": (1,), "Range": (0, 1, 2), "ConstantOfShape": (0,), "TopK": (1,),
    "Slice": (1, 2, 3, 4), "Pad": (1,), "Resize": (2, 3), "Upsample": (1,), "Split": (1,), "OneHot": (1,),
    "SplitToSequence": (1,), "MaxUnpool": (2,), **dict.fromkeys(TREE_ENSEMBLES, (0,)),
}  # fmt: skip


@dataclass(frozen=True)
class GraphFacts:
    table_sizes: dict[str, int]
    """For each input used as an index into a constant table, the smallest such table's rows."""
    whole_table_sizes: dict[str, int]
    """Likewise, where every value of the input is looked up as it is, and not only a slice of it."""
    from_floats: frozenset[str]
    """Outputs computed from float values, whatever their own type."""
    random: frozenset[str]
    """Outputs that a random operator feeds."""
    has_protected_floats: bool
    """Whether lowering the whole graph's precision would reach something that must stay exact."""
    low_precision: bool
    """The graph is quantised or in half precision, so that two correct runs of it can differ by a rounding step."""


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def read_facts(model: onnx.ModelProto) -> GraphFacts:
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    flow = _Flow(model.graph)
    outputs = {value.name for value in model.graph.output}
    inputs = [value.name for value in model.graph.input]
    from_floats = flow.downstream(flow.origins(_FLOATS, _COMPUTES_IN_FLOAT))
    return GraphFacts(
        table_sizes={name: size for name in inputs if (size := flow.table_size(name))},
        whole_table_sizes={name: size for name in inputs if (size := flow.table_size(name, whole=True))},
        from_floats=frozenset(outputs & from_floats),
        random=frozenset(outputs & flow.random_values()),
        has_protected_floats=bool(flow.protected_values() & from_floats & flow.data_values()),
        low_precision=any(node.op_type in _QUANTISES for node in all_nodes(model.graph.node))
        or bool(flow.origins(_FLOATS - {TensorProto.FLOAT, TensorProto.DOUBLE})),
    )


def random_values(graph: onnx.GraphProto) -> set[str]:
    return _Flow(graph).random_values()


def protected_values(graph: onnx.GraphProto, is_silenced: bool = False) -> set[str]:
    """Values that must stay exact: they decide a shape, an index or a branch, or feed an unchecked output."""
    return _Flow(graph).protected_values(is_silenced)


def values_before_trees(graph: onnx.GraphProto) -> set[str]:
    trees = [node for node in graph.node if any(each.op_type in TREE_ENSEMBLES for each in all_nodes([node]))]
    return _Flow(graph).upstream(name for node in all_nodes(trees) for name in node.input)


def values_without_data(graph: onnx.GraphProto) -> set[str]:
    """Computed from constants and the inputs' shapes alone, as a detector's first queries are."""
    flow = _Flow(graph)
    return set(flow.writers) - flow.data_values() - {""}  # the name of an omitted output


class _Flow:
    """The graph as edges between value names. A node with subgraphs counts as reading all that they read."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.writers = {name: node for node in graph.node for name in node.output}
        self.constant_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
        for node in graph.node:
            for name in self._reads(node):
                self.readers[name].append(node)
            if node.op_type == "Constant" and node.attribute:
                self.constant_shapes[node.output[0]] = node.attribute[0].t.dims

    @staticmethod
    def _reads(node: onnx.NodeProto) -> set[str]:
        if node.op_type in _READS_SHAPE_ONLY:
            return set()
        names = {name for inner in all_nodes([node]) for name in inner.input if name}
        return names | {value.name for graph in subgraphs(node) for value in graph.output}

    @staticmethod
    def _reach(start: Iterable[str], step: Callable[[str], Iterable[str]]) -> set[str]:
        seen, frontier = set(), list(start)
        while frontier:
            if (name := frontier.pop()) and name not in seen:
                seen.add(name)
                frontier.extend(step(name))
        return seen

    def downstream(self, start: Iterable[str]) -> set[str]:
        return self._reach(start, lambda name: [out for node in self.readers.get(name, ()) for out in node.output])

    def upstream(self, start: Iterable[str]) -> set[str]:
        return self._reach(start, lambda name: self._reads(self.writers[name]) if name in self.writers else ())

    def data_values(self) -> set[str]:
        return self.downstream(value.name for value in self.graph.input if value.name not in self.constant_shapes)

    def origins(self, types: Container[int], operators: Container[str] = ()) -> list[str]:
        """Where values of these element types enter the graph, and the results of these operators."""

        def makes_them(node: onnx.NodeProto) -> bool:
            return node.op_type in operators or any(
                attribute.t.data_type in types or (attribute.name == "to" and attribute.i in types)
                for attribute in node.attribute
            )

        origins = [tensor.name for tensor in self.graph.initializer if tensor.data_type in types]
        origins += [value.name for value in self.graph.input if value.type.tensor_type.elem_type in types]
        return origins + [
            out for node in self.graph.node if any(map(makes_them, all_nodes([node]))) for out in node.output
        ]

    def random_values(self) -> set[str]:
        constants = [(tensor.name, tensor) for tensor in self.graph.initializer]
        constants += [(node.output[0], node.attribute[0].t) for node in self.graph.node if node.op_type == "Constant"]
        flags = [(name, tensor) for name, tensor in constants if tensor.data_type == TensorProto.BOOL]
        false = {"", *(name for name, tensor in flags if not any(tensor.raw_data) and not any(tensor.int32_data))}

        def is_random(node: onnx.NodeProto) -> bool:
            is_training = node.op_type == "Dropout" and len(node.input) > 2 and node.input[2] not in false
            return is_training or node.op_type in _RANDOM

        nodes = [node for node in self.graph.node if any(map(is_random, all_nodes([node])))]
        return self.downstream(name for node in nodes for name in node.output)

    def protected_values(self, is_silenced: bool = False) -> set[str]:
        deciders: set[str] = set()
        for node in self.graph.node:
            inner = {other.op_type for graph in subgraphs(node) for other in all_nodes(graph.node)}
            if node.op_type == "Loop" or inner & {"NonZero", "Unique", "NonMaxSuppression", "Compress", "Loop"}:
                deciders |= self._reads(node) | set(node.output)
            for graph in subgraphs(node):
                within = _Flow(graph).protected_values()
                deciders |= within  # the outer values that it reads are among them
                if within.intersection(value.name for value in graph.input):
                    deciders |= self._reads(node) | set(node.output)
            deciders.update(node.input[at] for at in _SHAPE_DECIDERS.get(node.op_type, ()) if at < len(node.input))
        # An id that arrives as a float must reach its table whole. One that layers computed is a result.
        computed = self.downstream(node.output[0] for node in self.graph.node if node.op_type in LAYERS)
        deciders.update({node.input[1] for node in self.graph.node if node.op_type.startswith("Gather")} - computed)
        outputs = {value.name for value in self.graph.output}
        random = outputs & self.random_values()
        return self.upstream(deciders if is_silenced and random == outputs else deciders | random)

    def copies_of(self, names: list[str], through: set[str]) -> set[str]:
        def step(value: str) -> list[str]:
            readers = self.readers.get(value, ())
            return [node.output[0] for node in readers if node.op_type in through and node.input[0] == value]

        return self._reach(names, step)

    def table_size(self, name: str, whole: bool = False) -> int | None:
        sizes = []
        copies = self.copies_of([name], _KEEPS_VALUES - {"Slice"} if whole else _KEEPS_VALUES)
        # A module's export moves each negative index beyond its table, with Where(index < 0, far, index).
        readers = [] if whole else [node for value in copies for node in self.readers.get(value, ())]
        tests = self.copies_of([node.output[0] for node in readers if node.op_type == "Less"], {"Cast"})
        moved = [node.output[0] for node in readers if node.op_type == "Where" and node.input[0] in tests]
        for value in copies | self.copies_of(moved, _KEEPS_VALUES):
            for node in self.readers.get(value, ()):
                if node.op_type in ("Gather", "GatherElements") and node.input[1] == value:
                    shape = self.table_shape(node.input[0])
                    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
                    if -len(shape) <= axis < len(shape):
                        sizes.append(shape[axis])
                elif node.op_type == "EmbedLayerNormalization" and value in node.input[:2]:
                    sizes.extend(self.table_shape(node.input[list(node.input).index(value) + 2])[:1])
        return min(sizes, default=None)

    def table_shape(self, name: str) -> list[int]:
        while name in self.writers and self.writers[name].op_type in ("Cast", "Identity", "DequantizeLinear"):
            name = self.writers[name].input[0]
        for value in self.graph.input:
            if value.name == name and all(axis.dim_value > 0 for axis in value.type.tensor_type.shape.dim):
                return [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        return list(self.constant_shapes.get(name, ()))
