"""Each unit's share of the model's error, with no model rebuilt for any of them.

One model gives every layer's own error on a sample. A second adds an input to each layer's result, so that feeding it
one unit's error shows what that error alone does to the outputs.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from hotlap.model.signature import CHECKS_OUTPUT, is_float
from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job
from hotlap.rewrites.layers import Unit, find_layers, measure_rows, units_of

_MOST_SAMPLES, _LEAST_SAMPLES = 32, 3
_ENOUGH_OUTPUT_VALUES = 20_000

Forms = Callable[[graphs.Editor, Unit], dict[str, list[ir.Value]]]
"""Adds a unit's lossy forms to a graph, and returns each form's results by its mode. The first is the coarsest."""


@dataclass(frozen=True)
class Sensitivity:
    name: str
    kind: str
    layers: list[str]
    work: float
    """Its time in a call, in multiply-adds."""
    values: float
    """How many values go in and come out, for a linear unit."""
    squared_errors: dict[str, float]
    """By mode: the outputs' relative error, squared and summed, with this unit alone in that mode."""


def measure(job: Job, forms: Forms, seconds: float) -> list[Sensitivity]:
    protected = graphs.never_int8(job.model)

    def fresh() -> tuple[ir.Model, list[Unit]]:
        model = graphs.load(job.model)
        return model, units_of(find_layers(model, protected))

    errors_model, error_names = _errors_model(*fresh(), forms, job.folder / "errors")
    units = [unit for unit in fresh()[1] if error_names[unit.name]]
    injection_model, input_names, watched = _injection_model(*fresh(), job.folder / "injection")
    wanted = [name for modes in error_names.values() for names in modes.values() for name in names]
    local, injected = graphs.session(errors_model), graphs.session(injection_model, watched)
    silent = {name: np.zeros((), np.float32) for names in input_names.values() for name in names}
    squared, size = np.zeros((len(units), len(watched))), np.zeros(len(watched))
    energies = [dict.fromkeys(error_names[unit.name], 0.0) for unit in units]
    deadline, values_seen = time.monotonic() + seconds, 0
    for number, feed in enumerate(job.feeds[:_MOST_SAMPLES]):
        started = time.monotonic()
        errors = dict(zip(wanted, local.run(wanted, feed), strict=True))
        clean = injected.run(watched, {**feed, **silent})
        size += [_energy(output) for output in clean]
        for index, unit in enumerate(units):
            for mode, names in error_names[unit.name].items():
                energies[index][mode] += sum(_energy(errors[name]) for name in names)
            coarsest = next(iter(error_names[unit.name].values()))
            noise = {name: errors[error] for name, error in zip(input_names[unit.name], coarsest, strict=True)}
            moved = injected.run(watched, {**feed, **silent, **noise})
            squared[index] += [_energy(after - before) for after, before in zip(moved, clean, strict=True)]
        values_seen += min(output.size for output in clean)
        enough = number + 1 >= _LEAST_SAMPLES and values_seen >= _ENOUGH_OUTPUT_VALUES
        if enough or 2 * time.monotonic() - started > deadline:
            break
    del local, injected
    shares = np.nan_to_num((squared / np.where(size > 0, size, 1)).sum(1))
    layers = [layer for unit in units for layer in unit.layers]
    rows = measure_rows(job.model, layers, job.feeds[0])
    results = []
    for unit, share, energy in zip(units, shares, energies, strict=True):
        # A finer mode's error reaches the outputs as the coarsest's does, in proportion to its size.
        by_mode = {mode: float(share * value / (next(iter(energy.values())) or 1)) for mode, value in energy.items()}
        values = sum(rows[layer.name] * sum(layer.weight_shape[:2]) for layer in unit.layers)
        work = sum(layer.work(rows[layer.name]) for layer in unit.layers)
        names = [layer.name for layer in unit.layers]
        results.append(Sensitivity(unit.name, unit.kind, names, work, values, by_mode))
    return results


def _energy(array: np.ndarray) -> float:
    flat = np.nan_to_num(array, posinf=0, neginf=0).ravel() if not np.isfinite(array.sum()) else array.ravel()
    return float(np.dot(flat, flat.astype(np.float64)))


def _errors_model(
    model: ir.Model, units: list[Unit], forms: Forms, folder: Path
) -> tuple[Path, dict[str, dict[str, list[str]]]]:
    editor = graphs.Editor(model, "probe")
    names: dict[str, dict[str, list[str]]] = {unit.name: {} for unit in units}
    for unit in units:
        for mode, results in forms(editor, unit).items():
            errors = [editor.add("Sub", new, layer.result) for layer, new in zip(unit.layers, results, strict=True)]
            for error in errors:
                error.type = ir.TensorType(ir.DataType.FLOAT)
            model.graph.outputs.extend(errors)
            names[unit.name][mode] = [str(error.name) for error in errors]
    folder.mkdir()
    return graphs.save(model, folder), names


def _injection_model(model: ir.Model, units: list[Unit], folder: Path) -> tuple[Path, dict[str, list[str]], list[str]]:
    editor = graphs.Editor(model, "probe")
    inputs: dict[str, list[str]] = {unit.name: [] for unit in units}
    for unit in units:
        for layer in unit.layers:
            noise = ir.Value(name=f"probe_noise_{len(model.graph.inputs)}", type=ir.TensorType(ir.DataType.FLOAT))
            model.graph.inputs.append(noise)
            disturbed = editor.node("Add", [None, noise])
            editor.replace(layer.result, disturbed.outputs[0])
            disturbed.replace_input_with(0, layer.result)
            inputs[unit.name].append(str(noise.name))
    watched = [str(value.name) for value in _float_outputs(model)]
    folder.mkdir()
    return graphs.save(model, folder), inputs, watched


def _float_outputs(model: ir.Model) -> list[ir.Value]:
    """The outputs or, for one such as a label, the nearest floats that it comes from."""
    found, frontier, seen = [], [v for v in model.graph.outputs if v.name != CHECKS_OUTPUT], set()
    while frontier:
        value = frontier.pop()
        node = value.producer()
        if node is None or value in seen:
            continue
        seen.add(value)
        if isinstance(value.type, ir.TensorType) and is_float(value.type.dtype.numpy()):
            found.append(value)
        elif node.op_type in ("ArgMax", "ArgMin", "TopK", "ZipMap", "Greater", "Less") and node.inputs[0]:
            found.append(node.inputs[0])
        else:
            frontier += [source for source in node.inputs if source is not None]
    return list(dict.fromkeys(found))
