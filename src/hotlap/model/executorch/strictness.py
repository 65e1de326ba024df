"""Making a program give NaN, and fail, where eager mode does."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

aten = torch.ops.aten

_KEEP_FINITE = {
    "conv1d", "conv2d", "conv3d", "convolution", "linear", "batch_norm", "relu", "leaky_relu", "hardtanh", "hardswish",
    "silu", "gelu", "sigmoid", "tanh", "add", "sub", "mul", "cat", "view", "reshape", "permute", "transpose", "flatten",
    "unsqueeze", "squeeze", "contiguous", "dropout", "embedding", "avg_pool2d", "max_pool1d", "max_pool2d",
}  # fmt: skip
_EXTREMES = {"max", "min", "amax", "amin", "argmax", "argmin"}


def act_as_eager(program: torch.export.ExportedProgram, finite_inputs: Collection[int], refuse: bool) -> bool:
    """Whether it changed anything. The caller checks `finite_inputs`, or with `refuse` the program does."""
    graph, names = program.graph, program.graph_signature.user_inputs
    inputs = [node for node in graph.nodes if node.op == "placeholder" and node.name in names]
    floats = {at for at, node in enumerate(inputs) if node.meta["val"].is_floating_point()}
    size = len(graph.nodes)
    may_be_nan = {inputs[at] for at in floats - set(finite_inputs)}
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    weights = {spec.arg.name: stored.get(spec.target or "") for spec in signature.input_specs}
    may_be_nan |= {node for node in graph.nodes if _strays(weights.get(node.name), *node.args, *node.kwargs.values())}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        name = getattr(node.target, "_opname", "").rstrip("_")
        is_exposed = bool(may_be_nan.intersection(node.all_input_nodes))
        if is_exposed or name not in _KEEP_FINITE:
            may_be_nan.add(node)
        if "max_pool" in name and is_exposed:
            _keep_nan(node)
        elif name in _EXTREMES and has_free_unbacked_symbols(node.args[0].meta["val"].numel()):
            _fail_if_empty(node)
    for at in finite_inputs if refuse else ():
        _replace(inputs[at], _if_finite, after=inputs[-1])
    program.graph_module.recompile()
    return len(graph.nodes) > size


def _strays(*constants: Any) -> bool:
    return not all(torch.as_tensor(x).isfinite().all() for x in constants if isinstance(x, torch.Tensor | float))


def _replace(node: Node, change: Callable[[Any], Any], after: Node | None = None) -> None:
    readers = list(node.users)
    with node.graph.inserting_before((after or node).next):
        result = change(Proxy(node)).node
    for reader in readers:
        reader.replace_input_with(node, result)


def _if_finite(x: Any) -> Any:
    """A program has no assertions, but an index can be out of range."""
    stray = aten.any.default(aten.ne.Scalar(aten.mul.Tensor(x, 0.0), 0.0))
    index = aten.reshape.default(aten.to.dtype(stray, torch.int64), [1])
    zero = aten.index_select.default(aten.new_zeros.default(x, [1]), 0, index)
    return aten.sub.Tensor(x, aten.reshape.default(zero, []))


def _keep_nan(pool: Node) -> None:
    has_indices = isinstance(pool.meta["val"], tuple | list)

    def with_nan(pooled: Any) -> Any:
        source = Proxy(pool.args[0], pooled.tracer)
        flags = aten.to.dtype(aten.isnan.default(source), source.node.meta["val"].dtype)
        found = pool.target(flags, *pool.args[1:], **pool.kwargs)
        return aten.masked_fill.Scalar(pooled, aten.gt.Scalar(found[0] if has_indices else found, 0.0), torch.nan)

    for result in [user for user in pool.users if user.args[1] == 0] if has_indices else [pool]:
        _replace(result, with_nan)


def _fail_if_empty(extreme: Node) -> None:
    """Reading the first value fails if there is none, and that value once more changes no extreme, nor its place."""
    axes = extreme.args[1] if len(extreme.args) > 1 else None
    if isinstance(axes, Node):  # the larger of two tensors
        return
    with extreme.graph.inserting_before(extreme):
        x = Proxy(extreme.args[0])
        for axis in [axes] if isinstance(axes, int) else axes or range(x.node.meta["val"].dim()):
            first = aten.index_select.default(x, axis, aten.new_zeros.default(x, [1], dtype=torch.int64))
            x = aten.cat.default([x, first], axis)
    extreme.update_arg(0, x.node)
