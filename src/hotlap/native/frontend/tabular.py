"""The operators of ai.onnx.ml: tree ensembles, and what converters put around them."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.model.dataflow import TREE_ENSEMBLES
from hotlap.native.expressions import EXACT
from hotlap.native.frontend.graph import Graph, Part
from hotlap.native.frontend.importer import OTHER_TYPES, Importer
from hotlap.native.frontend.trees import read_ensemble
from hotlap.native.labels import LABELLINGS
from hotlap.native.movement import MOVEMENTS
from hotlap.native.program import Segment

DOMAIN = "ai.onnx.ml"
_NUMBERS = ("float32", "int64", "int32")
_MOST_KEYS = 256
"""Each value is compared with every key."""
_SAME_BITS = {*EXACT, *MOVEMENTS, "ConstantOfShape", "Relu", "Clip", "ReduceMax"}
_SAME_BITS |= {"Scaler", "Imputer", "Binarizer", "OneHotEncoder", "LabelEncoder", "ArrayFeatureExtractor"}


def rounds_otherwise(node: ir.Node, parts: list[Part]) -> bool:
    """Whether the parts' result may differ from ONNX Runtime's in a last bit, which could take another branch."""
    return node.op_type not in _SAME_BITS or (node.op_type == "Div" and parts[0].op != "Div")


def set_labelling_aside(graph: Graph) -> None:
    """The graph then ends in the arrays that labels are made from."""
    made = {part.outputs[0]: part for part in graph.parts if part.op in LABELLINGS}
    graph.parts = [part for part in graph.parts if part.outputs[0] not in made]  # with ONNX's copies of them
    nodes = [made[name].stored() for name in graph.outputs if name in made]
    graph.outputs = list(dict.fromkeys(made[name].inputs[0] if name in made else name for name in graph.outputs))
    if nodes:
        graph.labelling = [Segment([x.inputs[0] for x in nodes], [x.outputs[0] for x in nodes], nodes)]


class TabularImporter(Importer):
    def parts(self) -> list[Part]:
        op = self.node.op_type
        self.require(not self.is_known, "it computes with shapes")
        if op in TREE_ENSEMBLES:
            self.trees(self.inputs[0])
        else:
            self.require(self.takes(op), "there is no kernel for it")
            self.require(self.graph.dtypes[self.inputs[0]] in _NUMBERS, OTHER_TYPES)
            if getattr(self, op)(*self.inputs):
                self.made[-1].outputs = self.outputs
        return self.made

    def cast(self, x: str, dtype: str = "float32") -> str:
        return x if self.graph.dtypes[x] == dtype else self.add("Cast", x, dtype=dtype)

    def rows(self, x: str, width: int = 1) -> str:
        """Inference finds few shapes here. These move nothing, and fail for any but rows of that width, if over 1."""
        x = self.add("Transpose", x, perm=[0, 1])
        return (
            self.add("Split", x, self.graph.add_constant([width], "int64"), parts=1, axis=1, is_even=True)
            if width > 1
            else x
        )

    def flags_if(self, condition: str, flags: str) -> str:
        """As floats. The source raises unless the condition holds, and casting an infinity hands the call on to it."""
        return self.cast(self.cast(self.step("Where", condition, self.cast(flags), math.inf), "int32"))

    def matches(self, x: str, keys: list[Any]) -> str:
        """Along a new last axis."""
        self.require(
            keys and len(set(keys)) == len(keys) and not np.isnan(keys).any(), "its keys are not plain numbers"
        )
        column = self.add("Unsqueeze", x, self.graph.add_constant([-1], "int64"))
        return self.step("Equal", column, self.graph.add_constant(keys, self.graph.dtypes[x]))

    def Scaler(self, x: str) -> str:
        offsets, scales = self.attribute("offset"), self.attribute("scale")
        moved = self.step("Sub", self.cast(self.rows(x, len(scales))), self.graph.add_constant(offsets))
        return self.step("Mul", moved, self.graph.add_constant(scales))

    def Imputer(self, x: str) -> str:
        kind = "float" if self.graph.dtypes[x] == "float32" else "int64"
        replaced, imputed = self.attribute(f"replaced_value_{kind}", 0), self.attribute(f"imputed_value_{kind}s", [])
        self.require(imputed, OTHER_TYPES)
        x = self.rows(x, len(imputed))
        is_missing = self.step("IsNaN", x) if math.isnan(replaced) else self.step("Equal", x, replaced)
        return self.step("Where", is_missing, self.graph.add_constant(imputed, self.graph.dtypes[x]), x)

    def Binarizer(self, x: str) -> str:
        self.require(self.graph.dtypes[x] == "float32", OTHER_TYPES)
        self.require((threshold := self.attribute("threshold")) is not None, "it has no threshold")
        return self.flags_if(self.step("Equal", x, x), self.step("Greater", x, threshold))

    def Normalizer(self, x: str) -> str:
        self.require(self.graph.dtypes[x] == "float32", OTHER_TYPES)
        x, norm = self.rows(x), self.attribute("norm", "MAX")
        terms = x if norm == "MAX" else self.step("Abs", x) if norm == "L1" else self.step("Mul", x, x)
        total = self.step("ReduceMax" if norm == "MAX" else "ReduceSum", terms, axes=[-1])
        divisor = self.step("Sqrt", total) if norm == "L2" else total
        return self.step("Where", self.step("Equal", total, 0), x, self.step("Div", x, divisor))

    def OneHotEncoder(self, x: str) -> str:
        flags = self.matches(self.cast(x, "int64"), self.attribute("cats_int64s"))
        if self.attribute("zeros", 1):
            return self.cast(flags)
        return self.flags_if(self.step("Equal", self.step("ReduceMax", self.cast(flags), axes=[-1]), 1), flags)

    def LabelEncoder(self, x: str) -> str:
        given, dtype = self.graph.dtypes[x], self.graph.dtypes[self.outputs[0]]
        keys = self.attribute("keys_floats" if given == "float32" else "keys_int64s", [])
        kind, default = ("float", -0.0) if dtype == "float32" else ("int64", -1)
        values = self.attribute(f"values_{kind}s")
        self.require(values and self.attribute("default_tensor") is None, OTHER_TYPES)
        self.require(len(keys) <= _MOST_KEYS, "it has too many keys")
        numbered = self.step("Where", self.matches(x, keys), self.graph.add_constant(np.arange(len(keys)) + 1), 0)
        found = self.add("Squeeze", self.step("ReduceMax", numbered, axes=[-1]), self.graph.add_constant([-1], "int64"))
        table = self.graph.add_constant([self.attribute(f"default_{kind}", default), *values], dtype)
        return self.add("Gather", table, self.cast(found, "int32"))

    def ArrayFeatureExtractor(self, x: str, indices: str) -> str:
        picks = self.array(indices).reshape(-1)
        self.require(picks.size and picks.min() >= 0, "it picks no columns, or counts from the end")
        return self.add("Gather", self.rows(x), self.graph.add_constant(picks, "int64"), axis=-1)

    def ZipMap(self, x: str) -> None:
        labels = self.attribute("classlabels_strings") or self.attribute("classlabels_int64s")
        self.require(len(set(labels)) == len(labels), "it has a label twice")
        self.label("ZipMap", x, self.node.outputs[0], labels)

    def label(self, op: str, x: str, value: ir.Value, labels: list[Any]) -> None:
        for reader in value.consumers():
            self.require(reader.op_type == "Identity" and reader.graph is self.node.graph, "its labels are read again")
            self.label(op, x, reader.outputs[0], labels)
        self.made.append(Part(op, [x], [str(value.name)], {"labels": labels}, [self.place], False))

    def trees(self, x: str) -> None:
        """Like ONNX Runtime, it compares an integer as a float."""
        dtypes, outputs = self.graph.dtypes, self.outputs
        self.require(dtypes[x] in (*_NUMBERS, "float64") and all(outputs), OTHER_TYPES)
        x = x if dtypes[x] == "float64" else self.cast(x)
        forest, settings = read_ensemble(self.node.op_type, self.attribute, dtypes[x])
        dtype = dtypes[x] if self.node.op_type == "TreeEnsemble" else "float32"
        self.require(dtype == "float32" or settings["transform"] == "NONE", OTHER_TYPES)
        settings |= {
            "weights": [self.graph.add_constant(table, table.dtype.name) for table in forest],
            "result_dtype": dtype,
        }
        self.add("Trees", x, dtype="int64", **settings)
        part = self.made[-1]
        if isinstance((labels := settings.get("labels", [0]))[0], str):
            self.label("Names", part.outputs[0], self.node.outputs[0], labels)
            part.settings["labels"], outputs = list(range(len(labels))), [part.outputs[0], outputs[1]]
        part.outputs = outputs
