"""What a model takes and returns, and making a caller's values fit it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.system.runtimes import import_runtime

Feed = dict[str, Any]
"""One call's inputs by name: arrays, or lists and dicts for ONNX sequences and maps."""
Shapes = dict[str, tuple[int, ...]]
CHECKS_OUTPUT = "hotlap_checks_passed"
EXACT_INTEGERS = 2**24
"""float32 holds every integer up to here, and other runtimes divide integers in float32."""

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_ML_DTYPES_PREFIXES = ("bfloat16", "float8", "float6", "float4", "int4", "uint4", "int2", "uint2")


def numpy_dtype(element: str) -> np.dtype:
    """The NumPy type of an ONNX element type, spelt as ONNX Runtime spells it."""
    if element.startswith(_ML_DTYPES_PREFIXES):
        ml_dtypes = import_runtime("ml_dtypes")
        name = element.replace("e", "_e", 1) if element.startswith("float") else element
        spellings = [name + ending for ending in ("", "fn", "fnu")]
        return np.dtype(next(getattr(ml_dtypes, each) for each in spellings if hasattr(ml_dtypes, each)))
    return np.dtype(_NUMPY_NAMES.get(element, element))


def is_native(dtype: np.dtype) -> bool:
    """Whether NumPy has the type by itself, as it does not bfloat16, float8 or int4."""
    return dtype.type.__module__ == "numpy"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


@dataclass(frozen=True)
class ValueSpec:
    """One input or output. `name`, `type` and `shape` read as they do on ONNX Runtime's NodeArg."""

    name: str
    type: str
    """For example tensor(float), seq(map(int64,tensor(float))) or optional(tensor(bool))."""
    shape: list[int | str | None] | None
    """A size, a name or None for each axis; None where even the rank is unknown."""

    @property
    def optional(self) -> bool:
        return self.type.startswith("optional(")

    @property
    def is_tensor(self) -> bool:
        return self.type.removeprefix("optional(").startswith("tensor(")

    @cached_property
    def dtype(self) -> np.dtype:
        """The element type; for a sequence or map, that of the innermost tensor."""
        return numpy_dtype(self.type.rpartition("(")[2].rstrip(")"))

    def describe(self) -> str:
        axes = "any shape" if self.shape is None else format_shape(self.shape)
        return f"{self.dtype.name} {axes}" if self.is_tensor else self.type

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == axis for size, axis in zip(shape, self.shape, strict=True) if isinstance(axis, int)
        )

    def coerce(self, value: Any) -> Any:
        """The value as this input's type, or an InputError that says why it cannot be."""
        if self.type.removeprefix("optional(").startswith("seq(tensor"):
            if not isinstance(value, list | tuple | np.ndarray):
                raise InputError(f"Input '{self.name}' takes a list of arrays, not a {type(value).__name__}.")
            return [self._cast(as_array(item, self.name)) for item in value]
        if not self.is_tensor:
            return value
        array = self._cast(as_array(value, self.name))
        if not self.fits(array.shape):
            raise InputError(f"Input '{self.name}' takes {self.describe()}, but got shape {format_shape(array.shape)}.")
        return array

    def _cast(self, array: np.ndarray) -> np.ndarray:
        wanted = self.dtype
        refusal = f"Input '{self.name}' takes {'strings' if wanted.kind == 'O' else wanted.name}"
        if wanted.kind == "O":
            return as_text(array, refusal)
        if array.dtype == wanted:
            return np.asarray(array, order="C")
        if array.dtype.kind in "OSUMm" or array.dtype.names or (array.dtype.kind == "c" and wanted.kind != "c"):
            raise InputError(f"{refusal}, but got {'text' if array.dtype.kind in 'SU' else array.dtype.name} data.")
        with np.errstate(all="ignore"):
            cast = array.astype(wanted, order="C")
            # Rounding to a narrower float is expected; any other change of value is not.
            lost = np.isfinite(array) & ~np.isfinite(cast) if is_float(wanted) else cast != array
        if lost.any():
            raise InputError(f"{refusal}, which cannot hold the {array.dtype.name} value {array[lost].flat[0]}.")
        return cast


def as_array(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, without importing torch
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    elif hasattr(value, "is_tensor") and hasattr(value, "numpy"):  # an OrtValue
        value = value.numpy()
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"Input '{name}' is not an array of one shape and type.") from error


def as_text(array: np.ndarray, refusal: str = "Expected strings") -> np.ndarray:
    """An object array of str, with bytes decoded as UTF-8."""
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise InputError(f"{refusal}, but got bytes that are not UTF-8.") from error
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{refusal}, but got {array.dtype.name} data.")
    return np.array(items, dtype=object).reshape(array.shape)


def format_shape(shape: Any) -> str:
    return "[" + ", ".join("?" if axis is None else str(axis) for axis in shape) + "]"


def shapes_of(feed: Feed) -> Shapes:
    return {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}


@dataclass(frozen=True)
class Signature:
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    defaults: tuple[ValueSpec, ...] = ()
    """Initializers that are also listed as inputs: a caller may override them, and nothing else feeds them."""

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    @property
    def is_dynamic(self) -> bool:
        return any(spec.shape is None or not all(isinstance(axis, int) for axis in spec.shape) for spec in self.inputs)

    def with_checks(self) -> "Signature":
        """As the `checks` rewrite leaves it: the last output is 1 for a call that the model can vouch for, else 0."""
        return replace(self, outputs=(*self.outputs, ValueSpec(CHECKS_OUTPUT, "tensor(float)", [])))

    def coerce(self, feed: Mapping[str, Any]) -> Feed:
        """A valid feed, in the inputs' order."""
        if not isinstance(feed, Mapping):
            raise InputError(f"The inputs must be a dict by name, not a {type(feed).__name__}.")
        self.check_names([name for name, value in feed.items() if value is not None])
        given = [spec for spec in self.inputs + self.defaults if feed.get(spec.name) is not None]
        return {spec.name: spec.coerce(feed[spec.name]) for spec in given}

    def check_output_names(self, names: Sequence[str] | None) -> None:
        if isinstance(names, str) or not set(names or ()) <= set(self.output_names):
            raise InputError(f"Ask for a list of the outputs {quoted(self.output_names)}, not {names!r}.")

    def check_names(self, names: list[str]) -> None:
        known = {spec.name for spec in self.inputs + self.defaults}
        unknown = [name for name in names if name not in known]
        missing = [spec.name for spec in self.inputs if spec.name not in names and not spec.optional]
        if unknown or missing:
            faults = [f"{label} {quoted(some)}" for label, some in (("unknown", unknown), ("missing", missing)) if some]
            raise InputError(f"The model's inputs are {quoted(self.input_names)}: {'; '.join(faults)}.")

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Feed:
        """Name the arguments of a call."""
        if len(args) > len(self.inputs):
            raise InputError(f"The model's inputs are {quoted(self.input_names)}, but {len(args)} values were given.")
        feed = dict(zip(self.input_names, args, strict=False))
        if repeated := feed.keys() & kwargs.keys():
            raise InputError(f"Input {quoted(sorted(repeated))} was given both by position and by name.")
        return {**feed, **kwargs}

    def to_json(self) -> dict[str, Any]:
        return {
            part: [{"name": spec.name, "type": spec.type, "shape": spec.shape} for spec in getattr(self, part)]
            for part in ("inputs", "outputs", "defaults")
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Signature":
        return cls(**{part: tuple(ValueSpec(**spec) for spec in specs) for part, specs in document.items()})


def quoted(names: list[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:8]) or "none"
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"
