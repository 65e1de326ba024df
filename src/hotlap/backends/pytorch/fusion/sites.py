"""Finding the layers in an exported graph, and putting other kernels in their place."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from hotlap.backends.pytorch.fusion.layers import Attention, Convolution, Layer, Linear, Way
from hotlap.backends.pytorch.fusion.nodes import (
    add_weight,
    arguments,
    name_of,
    only_user,
    shape,
    undisturbed,
    value,
    weights,
)

_HALF_TYPES = (torch.float16, torch.bfloat16)
_MOST_ELEMENTS = 1 << 27  # offsets are 32-bit, with room for padding and for strides over a wider tensor
_HEAD_WIDTHS = (16, 32, 64, 128)


class _Site(NamedTuple):
    layer: Layer
    chain: list[Node]  # each feeds only the next
    operands: list[Node | torch.Tensor | None]


def fuse(module: GraphModule, choose: Callable[[Layer, torch.dtype], Way | None]) -> int:
    """Edit the graph in place. Returns how many layers got another kernel."""
    graph, count = module.graph, 0
    for node in list(graph.nodes):
        _join_projections(module, node)
    for node in [node for node in graph.nodes if name_of(node) in _FINDERS]:
        site = _FINDERS[name_of(node)](module, node) if _is_suitable(node) else None
        if site and undisturbed(site.chain) and (way := choose(site.layer, value(node.args[0]).dtype)):
            _replace(module, site, way)
            count += 1
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return count


def _is_suitable(node: Node) -> bool:
    tensors = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return all(
        isinstance(tensor, torch.Tensor)
        and all(isinstance(size, int) for size in tensor.shape)
        and 0 < tensor.numel() <= _MOST_ELEMENTS
        for tensor in tensors
    ) and (tensors[0].dtype in _HALF_TYPES)


def _replace(module: GraphModule, site: _Site, way: Way) -> None:
    def fused_layer(*operands: Any) -> torch.Tensor:
        return way(*operands)

    graph, last = module.graph, site.chain[-1]
    with graph.inserting_before(last):
        operands = [add_weight(module, each) if isinstance(each, torch.Tensor) else each for each in site.operands]
        node = graph.call_function(fused_layer, tuple(operands))
    node.meta.update(val=value(last), fused=True)
    last.replace_all_uses_with(node)
    for old in reversed(site.chain):
        graph.erase_node(old)


def _convolution(module: GraphModule, node: Node) -> _Site | None:
    given, chain, shortcut = arguments(node), [node], None
    found = weights(module, given["weight"], given["bias"])
    if not found or given["groups"] != 1 or set(given["dilation"]) != {1} or len(shape(node)) != 4:
        return None
    if shape(node)[1] % 16:
        return None
    weight = found[0].float()
    bias = weight.new_zeros(len(weight)) if found[1] is None else found[1].float()
    if (norm := only_user(node, "batch_norm.default")) and not (settings := arguments(norm))["training"]:
        parts = weights(module, *(settings[key] for key in ("weight", "bias", "running_mean", "running_var")))
        if not parts:
            return None
        gain, offset, mean, variance = (None if part is None else part.float() for part in parts)
        factor = (variance + settings["eps"]).rsqrt() * (1 if gain is None else gain)  # type: ignore[operator]
        weight, bias = weight * factor.view(-1, 1, 1, 1), (bias - mean) * factor + (0 if offset is None else offset)
        chain.append(norm)
    if (addition := only_user(chain[-1], "add.Tensor")) and (shortcut := _shortcut(addition, chain[-1])):
        chain.append(addition)
    activation = _take_activation(chain, "relu.default")
    stride, padding = ((given[key][0], given[key][-1]) for key in ("stride", "padding"))
    layer = Convolution(
        shape(given["input"]), shape(given["weight"]), shape(node), stride, padding, bool(shortcut), activation
    )
    dtype = value(node).dtype
    weight = weight.to(dtype).contiguous(memory_format=torch.channels_last)
    return _Site(layer, chain, [given["input"], weight, bias.to(dtype), shortcut])


def _shortcut(addition: Node, own: Node) -> Node | None:
    given = arguments(addition)
    other = given["other"] if given["self"] is own else given["self"]
    if other is own or not isinstance(other, Node) or not isinstance(other.meta.get("val"), torch.Tensor):
        return None
    writes_other = addition.target._schema.is_mutable and given["self"] is other
    alike = (shape(other), value(other).dtype) == (shape(own), value(own).dtype)
    return other if alike and given["alpha"] == 1 and not writes_other else None


def _take_activation(chain: list[Node], *names: str) -> str:
    if (step := only_user(chain[-1], *names)) is None:
        return ""
    chain.append(step)
    return name_of(step).partition(".")[0]


def _linear(module: GraphModule, node: Node) -> _Site | None:
    given, chain = arguments(node), [node]
    found = weights(module, given["weight"], given["bias"])
    if not found or found[0].ndim != 2 or any(size % 16 for size in found[0].shape):
        return None
    bias = found[0].new_zeros(len(found[0])) if found[1] is None else found[1]
    if bias.shape != found[0].shape[:1] or not (activation := _take_activation(chain, "relu.default", "gelu.default")):
        return None
    layer = Linear(shape(given["input"]), shape(given["weight"]), activation)
    return _Site(layer, chain, [given["input"], given["weight"], bias])


def _attention(module: GraphModule, node: Node) -> _Site | None:
    given = arguments(node)
    query, key, mask = shape(given["query"]), shape(given["key"]), given["attn_mask"]
    if len(query) != 4 or len(key) != 4 or key != shape(given["value"]) or key[:2] != query[:2]:
        return None
    if given["dropout_p"] or query[3] not in _HEAD_WIDTHS or isinstance(given["scale"], Node):
        return None
    if mask and (len(shape(mask)) != 4 or shape(mask)[3] != key[2]):
        return None
    layer = Attention(
        query,
        key,
        mask and shape(mask),
        bool(mask) and value(mask).dtype is torch.bool,
        given["is_causal"],
        1 / math.sqrt(query[3]) if given["scale"] is None else float(given["scale"]),
        rows_first=value(node).stride(1) < value(node).stride(2),
    )
    return _Site(layer, [node], [given["query"], given["key"], given["value"], mask])


_FINDERS = {
    "conv2d.default": _convolution,
    "linear.default": _linear,
    "scaled_dot_product_attention.default": _attention,
}


def _join_projections(module: GraphModule, source: Node) -> None:
    """Linear layers that split one tensor into heads, as attention's three do, become one layer."""

    def parameters(node: Node) -> list[Any] | None:
        if name_of(node) != "linear.default" or (given := arguments(node))["input"] is not source:
            return None
        split = only_user(node, "view.default", "reshape.default") if _is_suitable(node) else None
        if not split or shape(split)[:-2] != shape(node)[:-1] or len(shape(given["weight"])) != 2:
            return None
        return weights(module, given["weight"], given["bias"])

    siblings = {node: found for node in sorted(source.users) if (found := parameters(node))}
    if len(siblings) < 2 or not undisturbed(list(siblings)):
        return
    weight = torch.cat([weight for weight, _ in siblings.values()])
    bias = torch.cat([w.new_zeros(len(w)) if b is None else b.expand(len(w)) for w, b in siblings.values()])
    graph, aten, start = module.graph, torch.ops.aten, 0
    with graph.inserting_before(next(iter(siblings))):
        whole = graph.call_function(aten.linear.default, (source, add_weight(module, weight), add_weight(module, bias)))
        whole.meta["val"] = torch.empty((*shape(source)[:-1], len(weight)), dtype=weight.dtype, device="meta")
        for node in siblings:
            part = graph.call_function(aten.slice.Tensor, (whole, -1, start, start + shape(node)[-1]))
            part.meta["val"], start = value(node), start + shape(node)[-1]
            node.replace_all_uses_with(part)
    for node in siblings:
        graph.erase_node(node)
