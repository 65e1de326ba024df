"""The C that is written for each model: its header, its example, and what runtime.c needs to know of it."""

import math
import string
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from hotlap.model.signature import ValueSpec
from hotlap.native import threads
from hotlap.plans.export.c.image import MIXER
from hotlap.plans.export.c.layout import Layout
from hotlap.plans.export.c.limits import Limits
from hotlap.plans.export.c.toolchain import Compiler
from hotlap.plans.route import Route

MOST_AXES = 8
C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
C_TYPES |= {name: f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")}
_BOUNDS = ("lowest", "highest", "least_peak")
_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:;-+/'=()[]").encode())


def packaged(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _text(words: str) -> str:
    """As it may stand in a string or a comment. It cannot end either, nor make a trigraph."""
    return "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in words.encode(errors="replace"))


def _number(value: Any) -> str:
    if isinstance(value, float) and math.isinf(value):
        return "-" * (value < 0) + "INFINITY"
    return repr(value) if isinstance(value, float) else str(int(value))


def _braces(items: Iterable[Any]) -> str:
    return "{" + (", ".join(item if isinstance(item, str) else _number(item) for item in items) or "0") + "}"


def _strings(items: Iterable[Any]) -> str:
    return _braces([*(f'"{_text(str(item))}"' for item in items), "NULL"])


def _type(dtype: str) -> str:
    return f"HOTLAP_{dtype.upper()}"


@dataclass(frozen=True)
class Sources:
    name: str
    route: Route
    layout: Layout
    limits: list[Limits]
    compiler: Compiler

    @property
    def _outputs(self) -> list[tuple[ValueSpec, str]]:
        return list(zip(self.layout.program.signature.outputs, self.layout.output_types, strict=False))

    def header(self) -> str:
        space, lines = self.layout.space, ["Inputs, in order:"]
        for each in self.limits:
            spec = each.spec
            lines.append(f'  "{_text(spec.name)}": {_type(spec.dtype.name)} {_text(space.spelt(spec.name))}')
            lines += [f"      {words}" for words in each.in_words()]
        lines.append("Outputs, in order:")
        for at, (spec, dtype) in enumerate(self._outputs):
            shape = "?".join(map(_text, self.layout.output_shape(at).split("?"))).replace("??", "? ?")
            lines.append(f'  "{_text(spec.name)}": {_type(dtype)} {shape}')
            if spec.name in self.layout.program.labels:
                meaning = "a score for each of" if "float" in dtype else "each is a place in"
                lines.append(f"      {meaning} {self.name}_output_labels[{at}]")
        if space.axes:
            lines.append("It takes the sizes on any one of these lines. 8-64/8 is from 8 to 64 in steps of 8.")
        for sizes in self.layout.shapes if space.axes else ():
            lines.append("  " + "; ".join(f"{_text(axis)} = {x.replace('*', 'any')}" for axis, x in sizes.items()))
        return string.Template(packaged("header.h")).substitute(
            name=self.name,
            recipe=f'"{_text(self.route.recipe.name)}"',
            triple=_text(self.compiler.triple),
            cpu=self.layout.program.target.name,
            description="\n".join(f" * {line}" for line in lines),
            input_count=len(self.limits),
            output_count=len(self._outputs),
        )

    def build_command(self) -> str:
        origin = "@loader_path" if "apple" in self.compiler.triple else "'$ORIGIN'"
        return f"{self.compiler} example.c -o example -L. -l{self.name} -Wl,-rpath,{origin}"

    def example(self, values: list[np.ndarray]) -> str:
        """Each input is filled by repeating its `values`."""
        name, sizes = self.name, self.layout.example
        shapes, results = self.layout.space.shapes(sizes), self.layout.image.schedules[sizes].outputs
        arrays, inputs, outputs = [], [], []
        for at, (each, pattern) in enumerate(zip(self.limits, values, strict=True)):
            dtype, shape = each.spec.dtype.name, shapes[each.spec.name]
            count, value = math.prod(shape), _number(pattern[0].item())
            if (pattern != pattern[0]).any():
                value = f"(const {C_TYPES[dtype]}[]){_braces(pattern.tolist())}[i % {len(pattern)}]"
            arrays.append(
                f"static {C_TYPES[dtype]} x{at}[{count}]; for (int i = 0; i < {count}; i++) x{at}[i] = {value};"
            )
            inputs.append(_braces([f"x{at}", f"sizeof x{at}", _type(dtype), len(shape), _braces(shape)]))
        for at, (_, dtype) in enumerate(self._outputs):
            arrays.append(f"static {C_TYPES[dtype]} y{at}[{math.prod(results[at])}];")
            outputs.append(f"{{.data = y{at}, .bytes = sizeof y{at}}}")
        body = [
            *arrays,
            f"hotlap_input inputs[] = {_braces(inputs)};",
            f"hotlap_output outputs[] = {_braces(outputs)};",
            f"{name}_model *model;",
            f'hotlap_status status = {name}_open(argc > 1 ? argv[1] : "{name}.weights", 0, &model);',
            f"if (!status) status = {name}_run(model, inputs, {len(inputs)}, outputs, {len(outputs)});",
            f'status ? puts({name}_message(status)) : printf("The first value is %g\\n", (double)y0[0]);',
            f"{name}_close(model);",
            "return status;",
        ]
        lines = [f"/* {self.build_command().replace('*', '')} && ./example */", "#include <stdio.h>"]
        lines += [f'#include "{name}.h"', "", "int main(int argc, char **argv) {", *(f"    {x}" for x in body), "}"]
        return "\n".join(lines) + "\n"

    def model(self, numbers: dict[str, int]) -> str:
        """`numbers` describe the weights file."""
        axes, target, output_axes = self.layout.space.axes, self.layout.program.target, self.layout.output_axes
        checks = [f"values_fit(&input_forms[{at}], &inputs[{at}])" for at in range(len(self.limits))]
        defined = {
            **threads.LAYOUT,
            **numbers,
            "CHECKSUM": f"{numbers['CHECKSUM']}ULL",
            "MIXER": f"{MIXER}ULL",
            "NAMED(part)": f"{self.name}_##part",
            "CPU_NAME": f'"{target.name}"',
            "HAS_INSTRUCTIONS": " && ".join(f"HAS_{feature}" for feature in target.features) or 1,
            "PLAN_THREADS": max(int(self.route.recipe.options.get("threads", 0)), 0),
            "INPUTS": len(self.limits),
            "OUTPUTS": len(self._outputs),
            "AXES": len(axes),
            "SPLITS": int(bool(output_axes)),
            "BATCH": max(len(axes) - 1, 0),
            "LARGEST_BATCH": axes[-1].highest if axes else 0,
            "ALL_VALUES_FIT": " && ".join(checks),
        }
        lines = [f"#define {key} {value}" for key, value in defined.items()]
        signature = self.layout.program.signature
        for part, names in (("input", signature.input_names), ("output", signature.output_names)):
            lines.append(f"const char *const {self.name}_{part}_names[] = {_strings(names)};")
        labels = map(self.layout.program.labels.get, signature.output_names)
        lists = [f"(const char *const[]){_strings(each)}" if each else "NULL" for each in labels]
        lines.append(f"const char *const *const {self.name}_output_labels[] = {_braces(lists)};")
        outputs = [
            [_type(dtype), output_axes[at] if output_axes else -1] for at, (_, dtype) in enumerate(self._outputs)
        ]
        lines.append(f"static const input_form input_forms[] = {_braces(map(self._input_form, self.limits))};")
        lines.append(f"static const output_form output_forms[] = {_braces(map(_braces, outputs))};")
        return "\n".join(lines) + "\n"

    def _input_form(self, limits: Limits) -> str:
        name, route, space = limits.spec.name, self.route, self.layout.space
        form, batch = space.form(name), dict(space.axes[-1].places) if self.layout.output_axes else {}
        fields: dict[str, Any] = {"type": _type(limits.spec.dtype.name), "rank": len(form), "shape": _braces(form)}
        fields |= {"batch_axis": batch.get(name, -1), "is_finite": int(limits.is_finite)}
        if limits.bounds:
            fields |= {key: _number(float(x)) for key, x in zip(_BOUNDS, limits.bounds, strict=True)}
            fields |= {"with_nan": int(name in route.with_nan), "with_zeros": int(name in route.with_zeros)}
            fields |= {"is_bounded": 1, "row_axis": min(int(route.batch_axes.get(name, 0)), len(form) - 1)}
        if limits.columns is not None:
            lows, highs = (f"(const float[]){_braces(ends)}" for ends in limits.columns.tolist())
            fields |= {"columns": form[-1], "column_lows": lows, "column_highs": highs}
        if limits.settings is not None:
            fields |= {"settings": len(limits.settings), "setting_bytes": limits.settings[0].nbytes}
            fields |= {"seen": f"(const unsigned char[]){_braces(limits.settings.tobytes())}"}
        return _braces(f".{key} = {value}" for key, value in fields.items())
