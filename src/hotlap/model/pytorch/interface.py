"""How a module is called: the link between its own arguments and result, and flat named tensors."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import torch

from hotlap.model.pytorch.stored_trees import Access, TreeReader, constant_to_json, tree_to_json
from hotlap.model.pytorch.tensors import dtype_name
from hotlap.model.pytorch.trees import Mismatch, Tree, describe, gather, leaf_paths, rebuild, same_constant, tensors_in

Tensors = tuple[torch.Tensor, ...]
Limits = Mapping[str, tuple[int, int | None]]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def forward_signature(module: torch.nn.Module) -> inspect.Signature:
    forward = module.forward
    if schema := getattr(forward, "schema", None):  # TorchScript
        return inspect.Signature(
            [
                inspect.Parameter(
                    argument.name.replace(".", "_"),
                    inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
                )
                for argument in schema.arguments[1:]
            ]
        )
    return inspect.signature(forward)


@dataclass(frozen=True)
class Arguments:
    """One way of calling forward: which arguments are given, their structure, and their constants."""

    parameters: tuple[str, ...]  # forward's positional parameters
    defaults: Mapping[str, Any]
    trees: Mapping[str, Tree]
    by_position: int  # how many of `trees` are passed by position

    @classmethod
    def of(cls, signature: inspect.Signature, call: Call) -> Self:
        every = signature.parameters.values()
        parameters = tuple(each.name for each in every if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD)
        defaults = {e.name: e.default for e in every if e.default is not e.empty and not tensors_in(e.default)}
        given = _by_name(parameters, call.args, {})
        given |= {name: call.kwargs[name] for name in signature.parameters if name in call.kwargs} | call.kwargs
        return cls(parameters, defaults, {name: describe(value) for name, value in given.items()}, len(call.args))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, however it spells its arguments. Raises Mismatch for another kind of call."""
        given = _by_name(self.parameters, args, kwargs)
        leaves: list[Any] = []
        for name, tree in self.trees.items():
            if name in given:
                gather(tree, given.pop(name), leaves, name)
            elif name in self.defaults and tree.kind != "tensor":
                gather(tree, self.defaults[name], leaves, name)
            else:
                raise Mismatch(f"{name} is left out")
        for name, value in given.items():
            if name not in self.defaults or not same_constant(self.defaults[name], value):
                raise Mismatch(f"{name} is given, and was not in the samples")
        return leaves

    def unflatten(self, tensors: Iterable[Any]) -> Call:
        leaves = iter(tensors)
        values = [(name, rebuild(tree, leaves)) for name, tree in self.trees.items()]
        return Call(tuple(value for _, value in values[: self.by_position]), dict(values[self.by_position :]))

    def tensor_names(self) -> list[str]:
        return ["_".join(map(str, path)) for name, tree in self.trees.items() for path in leaf_paths(tree, (name,))]


def _by_name(parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(zip(parameters, args, strict=False))
    for position in range(len(parameters), len(args)):
        given[f"input_{position}"] = args[position]
    for name, value in kwargs.items():
        if name in given:
            raise Mismatch(f"{name} is given twice")
        given[name] = value
    return given


@dataclass(frozen=True)
class Port:
    """A flat input. A dynamic axis is a name, and axes of one name have one size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    on_host: bool = False  # stays on the CPU when the module is on a GPU, as sequence lengths must


@dataclass(frozen=True)
class Interface:
    """The calls that an export or a tuned recipe answers for, and the form of the answer."""

    arguments: Arguments
    inputs: tuple[Port, ...]
    result: Tree
    output_names: tuple[str, ...]
    output_dtypes: tuple[str, ...]
    limits: Limits = field(default_factory=dict)  # the smallest and largest size of a dynamic axis

    def sizes(self, tensors: Sequence[Any]) -> dict[str, int]:
        """The size of each dynamic axis. Raises Mismatch for types or sizes outside the interface."""
        sizes: dict[str, int] = {}
        for port, tensor in zip(self.inputs, tensors, strict=True):
            if dtype_name(tensor) != port.dtype:
                raise Mismatch(f"{port.name} is {dtype_name(tensor)}, not {port.dtype}")
            if len(tensor.shape) != len(port.shape) or any(
                size != (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
                for axis, size in zip(port.shape, tensor.shape, strict=True)
            ):
                raise Mismatch(f"{port.name} has shape {list(tensor.shape)}, not [{', '.join(map(str, port.shape))}]")
        for axis, size in sizes.items():
            low, high = self.limits.get(axis, (1, None))
            if size < low or (high is not None and size > high):
                raise Mismatch(f"{axis} is {size}, outside the checked range of {low} to {high or 'any size'}")
        return sizes

    def admits(self, tensors: Sequence[Any]) -> bool:
        try:
            self.sizes(tensors)
        except Mismatch:
            return False
        return True

    def axes(self) -> dict[str, list[tuple[int, int]]]:
        """Each dynamic axis with its places: (input, axis)."""
        places: dict[str, list[tuple[int, int]]] = {}
        for index, port in enumerate(self.inputs):
            for axis, name in enumerate(port.shape):
                if isinstance(name, str):
                    places.setdefault(name, []).append((index, axis))
        return places

    def flatten_result(self, result: Any) -> Tensors:
        leaves: list[Any] = []
        gather(self.result, result, leaves, "result")
        return tuple(leaves)

    def place(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Tensors:
        return tuple(t if port.on_host else t.to(device) for port, t in zip(self.inputs, tensors, strict=True))

    def to_json(self) -> dict[str, Any]:
        return {
            "parameters": list(self.arguments.parameters),
            "defaults": {name: constant_to_json(value) for name, value in self.arguments.defaults.items()},
            "arguments": [[name, tree_to_json(tree)] for name, tree in self.arguments.trees.items()],
            "by_position": self.arguments.by_position,
            "inputs": [asdict(port) | {"shape": list(port.shape)} for port in self.inputs],
            "result": tree_to_json(self.result),
            "output_names": list(self.output_names),
            "output_dtypes": list(self.output_dtypes),
            "limits": {axis: list(limit) for axis, limit in self.limits.items()},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], missing: list[str], access: Access | None = None) -> Self:
        """`missing` collects the classes and constants that had to be stood in for."""
        for dtype in (*(port["dtype"] for port in stored["inputs"]), *stored["output_dtypes"]):
            if not isinstance(vars(torch).get(dtype), torch.dtype):
                raise ValueError(f"torch has no type {dtype!r}")
        reader = TreeReader(access or Access(), missing)
        arguments = Arguments(
            tuple(stored["parameters"]),
            {name: reader.default(value) for name, value in stored["defaults"].items()},
            {name: reader.argument(tree) for name, tree in stored["arguments"]},
            stored["by_position"],
        )
        return cls(
            arguments,
            tuple(Port(**port | {"shape": tuple(port["shape"])}) for port in stored["inputs"]),
            reader.result(stored["result"]),
            tuple(stored["output_names"]),
            tuple(stored["output_dtypes"]),
            {axis: (low, high) for axis, (low, high) in stored["limits"].items()},
        )


class FlatModule(torch.nn.Module):
    """A module as a function from tensors to a tuple of tensors, which every exporter and compiler takes."""

    def __init__(self, module: torch.nn.Module, interface: Interface, copy_inputs: bool = False) -> None:
        super().__init__()
        self.module = module
        self.interface = interface
        self.copy_inputs = copy_inputs
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        if self.copy_inputs:
            tensors = tuple(tensor.clone() for tensor in tensors)
        args, kwargs = self.interface.arguments.unflatten(tensors)
        return self.interface.flatten_result(self.module(*args, **kwargs))

    def train(self, mode: bool = True) -> Self:
        return self  # the exporters set the mode, which an exported program refuses
