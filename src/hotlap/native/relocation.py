"""Sparing the copies that join or pad pictures, by having each part computed where it would be copied to."""

from collections import defaultdict

from hotlap.native.kernels.launch import Operation
from hotlap.native.kernels.maps import Map
from hotlap.native.kernels.products import Product
from hotlap.native.kernels.rounding import RoundRows
from hotlap.native.kernels.windows import Windows
from hotlap.native.kernels.winograd import Winograd
from hotlap.native.views import ITEM_SIZES, Buffer, View, merged


def without_copies(operations: list[Operation]) -> list[Operation]:
    users: dict[Buffer, list[Operation]] = defaultdict(list)
    for operation in operations:
        for view in (*operation.inputs, operation.result):
            users[view.buffer].append(operation)
    kept = []
    for operation in operations:
        is_copy = isinstance(operation, Map) and len(operation.expression) == 1 and not operation.tokens
        if not (is_copy and _relocate(operation, users)):
            kept.append(operation)
    return kept


def _relocate(copy: Operation, users: dict[Buffer, list[Operation]]) -> bool:
    source, target = copy.inputs[0], copy.result
    buffer, size = source.buffer, ITEM_SIZES[source.dtype]
    if (
        buffer.base
        or buffer.array is not None
        or source.size * size != buffer.size
        or target.buffer.size <= buffer.size
    ):
        return False
    order = source.order
    axes = merged([source.shape[at] for at in order], [[view.strides[at] for at in order] for view in (source, target)])
    if not 0 < len(axes) < 3 or axes[-1][1] != [size, size] or source.offset:
        return False
    old = axes[-1][0] * size
    new = old if len(axes) == 1 else axes[0][1][1]
    others = [each for each in dict.fromkeys(users[buffer]) if each is not copy]
    if new < old or (len(axes) == 2 and axes[0][1][0] != old):
        return False
    moved = {
        view: _moved(view, old, new, target)
        for each in others
        for view in (*each.inputs, each.result)
        if view.buffer is buffer
    }
    if None in moved.values() or not all(_takes_strides(each, buffer) for each in others):
        return False
    for each in others:
        each.inputs, each.result = (
            [moved.get(view) or view for view in each.inputs],
            moved.get(each.result) or each.result,
        )
    users[target.buffer] = [each for each in users[target.buffer] if each is not copy] + others
    return True


def _takes_strides(operation: Operation, buffer: Buffer) -> bool:
    if isinstance(operation, Product) and operation.offsets and operation.inputs[0].buffer is buffer:
        return False
    return isinstance(operation, Map | Product | RoundRows | Windows | Winograd) and not operation.tokens


def _moved(view: View, old: int, new: int, target: View) -> View | None:
    """As it is once rows of `old` bytes lie `new` bytes apart. None if an axis runs on from one row into the next."""
    within = view.with_axes(view.shape, [stride * (stride < old) for stride in view.strides])
    if min(view.strides, default=0) < 0 or any(stride % old for stride in view.strides if stride >= old):
        return None
    if within.reach - view.offset + view.offset % old > old:
        return None
    strides = tuple([stride // old * new if stride >= old else stride for stride in view.strides])
    return View(
        target.buffer, view.dtype, view.shape, strides, target.offset + view.offset // old * new + view.offset % old
    )
