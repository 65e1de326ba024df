"""Running a program on this machine, with the runtime in ExecuTorch's wheel."""

import threading
from typing import Any

import numpy as np

from hotlap.errors import DeviceError, InputError, brief, import_extra
from hotlap.model.executorch.program import Program, Tensor
from hotlap.model.signature import Feed


class HostProgram:
    """Threads take turns: a method has one set of buffers."""

    def __init__(self, program: Program) -> None:
        import_extra("torch", "executorch")
        from hotlap.model.pytorch import tensors
        from hotlap.model.pytorch.isolation import hushed

        with hushed():
            runtime = import_extra("executorch.runtime", "executorch").Runtime.get()
        if absent := [name for name in program.delegates if not runtime.backend_registry.is_available(name)]:
            raise DeviceError(
                f"{program.path.name} is lowered for {absent[0]}, which this machine's ExecuTorch lacks. "
                "Run it on its device, with --on TARGET --runner PATH."
            )
        try:
            self._loaded = runtime.load_program(program.path.read_bytes())
            self._method = self._loaded.load_method(program.method)
        except RuntimeError as error:
            raise DeviceError(f"ExecuTorch cannot load {program.path.name} here: {brief(error)}") from error
        self._program, self._tensors, self._lock = program, tensors, threading.Lock()

    def _argument(self, tensor: Tensor, array: np.ndarray) -> Any:
        # A copy in the exported memory order: any other gives a wrong answer and no error.
        stored = self._tensors.to_tensor(array.transpose(tensor.dim_order).copy())
        return stored.permute(np.argsort(tensor.dim_order).tolist())

    def run(self, names: list[str], feed: Feed, options: Any = None) -> list[Any]:
        program = self._program
        arguments = [self._argument(x, feed[x.name]) if isinstance(x, Tensor) else x.value for x in program.inputs]
        with self._lock:
            try:
                results = self._method.execute(arguments)
            except RuntimeError as error:
                raise InputError(f"{program.path.name} cannot run on this input: {brief(error)}") from error
            outputs = {
                tensor.name: self._tensors.to_array(result).copy()
                for tensor, result in zip(program.outputs, results, strict=True)
                if tensor
            }
        return [outputs[name] for name in names]
