"""ONNX Runtime's values and IO binding, for a model that is not one plain session of it."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.backends.onnxruntime_session import array_of, ort_value_of, plain_message
from hotlap.errors import InputError
from hotlap.model.signature import Feed, Signature, ValueSpec, format_shape, is_native, quoted
from hotlap.system.runtimes import import_runtime


def read_value(value: Any, spec: ValueSpec) -> np.ndarray | None:
    """An OrtValue as an array, which on the CPU may share its memory."""
    if not hasattr(value, "has_value"):
        raise InputError(f"'{spec.name}' must be an OrtValue, not a {type(value).__name__}.")
    if not value.has_value():
        return None
    if not value.is_tensor():
        raise InputError(f"'{spec.name}' is an OrtValue that holds no tensor, which hotlap cannot read. Use run.")
    return value.numpy() if is_native(spec.dtype) else array_of(value)


def as_value(output: Any, name: str, device: tuple[str, int] = ("cpu", 0)) -> Any:
    if not isinstance(output, np.ndarray) or output.dtype.kind == "O":
        raise InputError(
            f"Output '{name}' is not a tensor of numbers, so Python cannot make an OrtValue of it. Use run."
        )
    if device[0] == "cpu":
        return ort_value_of(output)
    try:
        return import_runtime("onnxruntime").OrtValue.ortvalue_from_numpy(np.asarray(output, order="C"), *device)
    except Exception as error:
        raise InputError(f"Output '{name}' cannot be put on {device[0]}: {plain_message(error)}") from error


def lasting(value: Any) -> Any:
    """An OrtValue's inner object, with memory of its own. That of an array would be freed with the array."""
    ort = import_runtime("onnxruntime")
    if value.device_name().lower() == "cpu":
        copy = ort.OrtValue.ortvalue_from_shape_and_type(value.shape(), value.element_type())
        ctypes.memmove(copy.data_ptr(), value.data_ptr(), value.tensor_size_in_bytes())
        value = copy
    return value._get_c_value()


def write_value(target: Any, output: Any, name: str) -> None:
    """Into an OrtValue that the caller allocated."""
    value = as_value(output, name)
    if (target.data_type(), target.shape()) != (value.data_type(), value.shape()):
        raise InputError(
            f"Output '{name}' is {value.data_type()} {format_shape(value.shape())}, "
            f"and its buffer is {target.data_type()} {format_shape(target.shape())}."
        )
    if target.device_name().lower() == "cpu":
        ctypes.memmove(target.data_ptr(), value.data_ptr(), value.tensor_size_in_bytes())
    else:
        target.update_inplace(np.asarray(output, order="C"))


@dataclass
class _Output:
    device: tuple[str, int] = ("cpu", 0)
    buffer: Any = None
    """The caller's OrtValue, if there is one."""
    result: Any = None


class Binding:
    """As ONNX Runtime's IOBinding. Inputs are read at each run, and outputs are copied into their buffers."""

    def __init__(self, owner: object, signature: Signature) -> None:
        self._owner, self._signature = owner, signature
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._input_spec(name)
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, _value_at(name, device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._input_spec(name)
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._output_spec(name)
        if buffer_ptr is None:
            self._outputs[name] = _Output((device_type.lower(), device_id))
        elif element_type is None or shape is None:
            raise InputError(f"The buffer for '{name}' needs its element_type and shape.")
        else:
            self.bind_ortvalue_output(name, _value_at(name, device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._output_spec(name)
        self._outputs[name] = _Output(buffer=ortvalue)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Every copy has ended by the time that a run returns, so there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        return [
            as_value(each.result, name, each.device) if each.buffer is None else each.buffer
            for name, each in self._made().items()
        ]

    def get_outputs_as_ortvaluevector(self) -> Any:
        vector = import_runtime("onnxruntime.capi._pybind_state").OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(lasting(value))
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        outputs = [
            each.result if each.buffer is None else read_value(each.buffer, self._output_spec(name))
            for name, each in self._made().items()
        ]
        return [output.copy() if isinstance(output, np.ndarray) else output for output in outputs]

    def _made(self) -> dict[str, _Output]:
        if waiting := [name for name, each in self._outputs.items() if each.buffer is None and each.result is None]:
            raise InputError(f"There is no result for {quoted(waiting)} yet. Call run_with_iobinding first.")
        return self._outputs

    def _run(self, run: Callable[[list[str], Feed], list[Any]]) -> None:
        if not self._outputs:
            raise InputError("No output is bound. Call bind_output first.")
        feed = {
            name: read_value(value, self._input_spec(name)) if hasattr(value, "has_value") else value
            for name, value in self._inputs.items()
        }
        results = run(list(self._outputs), feed)
        for (name, output), result in zip(self._outputs.items(), results, strict=True):
            if output.buffer is None:
                output.result = result
            else:
                write_value(output.buffer, result, name)

    def _input_spec(self, name: str) -> ValueSpec:
        return spec_named(self._signature.inputs + self._signature.defaults, name, "inputs")

    def _output_spec(self, name: str) -> ValueSpec:
        return spec_named(self._signature.outputs, name, "outputs")


def spec_named(specs: Sequence[ValueSpec], name: str, part: str) -> ValueSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise InputError(f"The model's {part} are {quoted([spec.name for spec in specs])}, not '{name}'.")


def _value_at(name: str, device_type: str, element_type: Any, shape: Sequence[int], address: int) -> Any:
    """An OrtValue over the caller's memory. `element_type` is NumPy's type, or ONNX's number for one."""
    if device_type.lower() != "cpu":
        raise InputError(
            f"'{name}' is bound by its address on {device_type}, which only a plain session can read. "
            "Bind an OrtValue, or load the ONNX file with providers=."
        )
    make, count = import_runtime("onnxruntime").OrtValue, math.prod(shape)
    is_onnx_type = isinstance(element_type, int)
    if is_onnx_type:
        dtype = np.dtype(f"V{make.ortvalue_from_shape_and_type([1], element_type).tensor_size_in_bytes()}")
    else:
        dtype = np.dtype(element_type)
    if dtype.kind in "OSU" or (count and not address) or min(shape, default=0) < 0:
        raise InputError(f"'{name}' needs the address of numbers, and a shape with no negative size.")
    memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address) if count else bytearray()
    array = np.frombuffer(memory, dtype).reshape(tuple(shape))
    if is_onnx_type:
        return make.ortvalue_from_numpy_with_onnx_type(array, element_type)
    return make.ortvalue_from_numpy(array)
