"""Reading and editing the graph of an exported program, in which operations may still work in place."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node


def name_of(node: Node) -> str:
    """The operator, whether or not it works in place: "add.Tensor", "relu.default"."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return ""
    return node.target.__name__.replace("_.", ".")


def arguments(node: Node) -> dict[str, Any]:
    declared = node.target._schema.arguments
    given = dict(zip((each.name for each in declared), node.args, strict=False))
    return {each.name: each.default_value for each in declared} | given | dict(node.kwargs)


def value(node: Node) -> Any:
    """A tensor of the node's shape and type, with no content."""
    return node.meta["val"]


def shape(node: Node) -> tuple[int, ...]:
    return tuple(value(node).shape)


def only_user(node: Node, *names: str) -> Node | None:
    user = next(iter(node.users), None)
    return user if len(node.users) == 1 and name_of(user) in names else None


def weights(module: GraphModule, *nodes: Node | None) -> list[Any] | None:
    """The tensors behind these nodes, or None unless each is absent or a weight that nothing else could write to."""
    given = [node for node in nodes if node is not None]
    if any(node.op != "get_attr" or any(map(_may_write_or_alias, node.users)) for node in given):
        return None
    return [node and operator.attrgetter(node.target)(module).detach() for node in nodes]


def add_weight(module: GraphModule, tensor: torch.Tensor) -> Node:
    name = f"fused_{len(dict(module.named_buffers(recurse=False, remove_duplicate=False)))}"
    module.register_buffer(name, tensor)
    node = module.graph.get_attr(name)
    node.meta["val"] = tensor
    return node


def undisturbed(chain: Sequence[Node]) -> bool:
    """Whether nothing else writes to any tensor between these nodes, so that their work may move among them."""
    node = chain[0]
    while (node := node.next) is not chain[-1] and len(chain) > 1:
        if node not in chain and _may_write(node):
            return False
    return True


def _may_write(node: Node) -> bool:
    if node.op == "get_attr" or node.target is operator.getitem or node.meta.get("fused"):
        return False
    return not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable


def _may_write_or_alias(node: Node) -> bool:
    return _may_write(node) or getattr(node.target, "is_view", False)
