"""A unit's int8 form as ONNX nodes, in the pattern that a runtime turns into its integer kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.rewrites.graphs import MICROSOFT, Editor
from hotlap.rewrites.int8.fitting import Fit
from hotlap.rewrites.int8.scales import CENTRED, LEVELS
from hotlap.rewrites.layers import Unit
from hotlap.rewrites.pointwise import as_image, as_rows

_ONE = np.float32(1)


def emit_linear(editor: Editor, unit: Unit, fit: Fit, mode: str, form: str) -> list[ir.Value]:
    """Each layer's new result. Forms: "onnxruntime", "openvino", and "pointwise" for OpenVINO's convolution."""
    source = unit.layers[0].source
    counted = source if np.all(fit.step == 1) else editor.add("Mul", source, 1 / fit.step)
    shift = -fit.origin / fit.step
    if mode == "groups":
        counted = editor.add("Add", counted, shift)
        return [grouped(editor, counted, *part) for part in zip(fit.codes, fit.scales, fit.biases, strict=True)]
    if not fit.least_stretch:
        return _products(editor, source, counted, shift, fit, fit.biases, form)
    if shift.any():
        counted = editor.add("Add", counted, shift)
    sizes = editor.add("Abs", counted) if fit.zero_point == CENTRED else counted
    largest, levels = editor.with_axes("ReduceMax", sizes, [-1]), LEVELS - fit.zero_point
    if form == "onnxruntime":  # it runs each node by itself, so the fewest are quickest
        stretch = editor.add("Max", largest, np.float32(fit.least_stretch * levels))
        parts = [(codes, scale, None) for codes, scale in zip(fit.codes, fit.scales, strict=True)]
        products = _integer_products(editor, editor.add("Div", counted, stretch), 1 / levels, fit.zero_point, parts)
    else:
        stretch = editor.add("Max", editor.add("Mul", largest, np.float32(1 / levels)), np.float32(fit.least_stretch))
        stretched = editor.add("Mul", counted, editor.add("Div", _ONE, stretch))
        no_biases = [np.zeros_like(bias) for bias in fit.biases]
        products = _products(editor, source, stretched, np.zeros_like(shift), fit, no_biases, form)
    restored = [editor.add("Mul", product, stretch) for product in products]
    return [editor.add("Add", x, bias) if bias.any() else x for x, bias in zip(restored, fit.biases, strict=True)]


def _integer_products(editor: Editor, value: ir.Value, step: float, zero: int, parts: list[Any]) -> list[ir.Value]:
    """ONNX Runtime's form. `parts` has each layer's codes, scales and bias."""
    size, zero_point = editor.constant(np.float32(step)), editor.constant(np.uint8(zero))
    rounded = editor.add("QuantizeLinear", value, size, zero_point)
    return [
        editor.add("MatMulIntegerToFloat", rounded, codes, size, scale, zero_point, None, bias, domain=MICROSOFT)
        for codes, scale, bias in parts
    ]


def _products(
    editor: Editor,
    source: ir.Value,
    counted: ir.Value,
    shift: np.ndarray,
    fit: Fit,
    biases: list[np.ndarray],
    form: str,
) -> list[ir.Value]:
    """Round `counted + shift` to codes, and multiply them by each layer's weights."""
    parts = list(zip(fit.codes, fit.scales, biases, strict=True))
    if form != "onnxruntime":
        # OpenVINO merges a shift into its quantiser, so the zero point, which its kernels pay for, moves into the bias.
        shift = shift + fit.zero_point
        parts = [
            (codes, scale, bias - fit.zero_point * codes.sum(0, dtype=np.float32) * scale)
            for codes, scale, bias in parts
        ]
    if shift.any():
        counted = editor.add("Add", counted, shift if np.ptp(shift) else shift[0])
    if form == "onnxruntime":
        return _integer_products(editor, counted, 1, fit.zero_point, parts)
    restored = _through_codes(editor, counted, _ONE, 0)
    if form == "pointwise":
        return _pointwise(editor, source, restored, parts)
    return [
        editor.add("Add", editor.add("MatMul", restored, _weights(editor, codes, scale, axis=1)), bias)
        for codes, scale, bias in parts
    ]


def _through_codes(editor: Editor, value: ir.Value, scale: np.float32, zero_point: int) -> ir.Value:
    grid = editor.constant(scale), editor.constant(np.uint8(zero_point))
    return editor.add("DequantizeLinear", editor.add("QuantizeLinear", value, *grid), *grid)


def _weights(editor: Editor, codes: np.ndarray, scale: np.ndarray, axis: int) -> ir.Value:
    return editor.add("DequantizeLinear", codes, scale, np.zeros(len(scale), np.int8), axis=axis)


def grouped(editor: Editor, counted: ir.Value, codes: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> ir.Value:
    """The pattern that OpenVINO takes for compressed weights: unsigned, with a zero point and scale for each row."""
    rows = editor.add("Cast", (codes.T.astype(np.int16) + 128).astype(np.uint8), to=ir.DataType.FLOAT)
    centre = editor.add("Cast", np.full((len(scale), 1), 128, np.uint8), to=ir.DataType.FLOAT)
    weights = editor.add("Transpose", editor.add("Mul", editor.add("Sub", rows, centre), scale[:, None]), perm=[1, 0])
    return editor.add("Add", editor.add("MatMul", counted, weights), bias)


def _pointwise(editor: Editor, source: ir.Value, restored: ir.Value, parts: list[Any]) -> list[ir.Value]:
    image, results = as_image(editor, restored, len(parts[0][0])), []
    for codes, scale, bias in parts:
        convolved = editor.add("Conv", image, _weights(editor, codes.T[:, :, None, None], scale, axis=0), bias)
        results.append(as_rows(editor, convolved, source, len(scale)))
    return results


def emit_convolutions(editor: Editor, unit: Unit, fit: Fit) -> tuple[list[ir.Value], ir.Value]:
    """Each layer's new result, and what they read: with one step for all channels, that is the input rounded."""
    source = unit.layers[0].source
    level = not np.ptp(fit.step)
    step = fit.step[0] if level else _ONE
    if not level:
        source = editor.add("Mul", source, (1 / fit.step).reshape(1, -1, *[1] * (fit.codes[0].ndim - 2)))
    restored = _through_codes(editor, source, step, fit.zero_point)
    results = []
    for layer, codes, scale, bias in zip(unit.layers, fit.codes, fit.scales, fit.biases, strict=True):
        settings = {name: attribute.value for name, attribute in layer.node.attributes.items()}
        results.append(editor.add("Conv", restored, _weights(editor, codes, scale / step, axis=0), bias, **settings))
    return results, restored
