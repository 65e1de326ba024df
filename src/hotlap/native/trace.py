"""Turning nodes into operations for one set of input shapes.

A value is an array if it depends on shapes alone, and is then computed here. Otherwise it is a view of a buffer that
some operation fills. So whatever an exporter wrote to reshape or transpose a tensor has gone by the time kernels run.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hotlap.native.expressions import REDUCTIONS, Expression, Step, part_of
from hotlap.native.kernels.launch import Operation
from hotlap.native.kernels.maps import Map, leading
from hotlap.native.views import Shape, Unsupported, View, channels_last, common_shape, merged


class Regrouped(NamedTuple):
    """A reshaped view in which some axes are several of the view's. A later reshape often takes them apart again."""

    view: View
    groups: tuple[tuple[int, ...], ...]

    @property
    def shape(self) -> Shape:
        return tuple([math.prod([self.view.shape[axis] for axis in group]) for group in self.groups])

    @property
    def ndim(self) -> int:
        return len(self.groups)


Tensor = np.ndarray | View | Regrouped


class Trace:
    def __init__(self, constants: dict[int, View]) -> None:
        """`constants` has the views of the program's own arrays, by their ids."""
        self.operations: list[Operation] = []
        self.constant_bytes = 0
        """Of the arrays that were computed for these shapes."""
        self.memo: dict[object, View] = {}
        """Results that several nodes may need."""
        self._constants, self._computed = constants, dict[int, tuple[np.ndarray, View]]()

    def add(self, operation: Operation) -> View:
        self.operations.append(operation)
        return operation.result

    def view(self, tensor: Tensor) -> View:
        if type(tensor) is View:
            return tensor
        if isinstance(tensor, Regrouped):
            view, groups = tensor
            order = (
                channels_last(len(groups)) if len(groups) > 3 and view.order[-1] in groups[1] else range(len(groups))
            )
            whole = View.new(view.dtype, view.shape, [axis for at in order for axis in groups[at]])
            return self.reshaped(self.copy(view, whole), tensor.shape)
        assert isinstance(tensor, np.ndarray)
        if (key := id(tensor)) in self._constants:
            return self._constants[key]
        if key not in self._computed:
            self._computed[key] = tensor, View.of(tensor)
            self.constant_bytes += self._computed[key][1].buffer.size
        return self._computed[key][1]

    def copy(self, source: View, result: View | None = None) -> View:
        """Into a new contiguous tensor, unless `result` is given."""
        result = result or View.new(source.dtype, source.shape)
        if result.dtype != source.dtype:
            raise Unsupported(f"{source.dtype} is copied into {result.dtype}")
        return self.add(Map([source.broadcast(result.shape)], result, (Step("input", source.dtype, (), "0"),)))

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.copy(view)

    def with_dense_rows(self, view: View) -> View:
        if view.has_dense_rows:
            return view
        if (key := ("dense rows", view)) not in self.memo:
            distinct = view.with_axes((*view.compact().shape[:-1], view.shape[-1]), view.strides)
            self.memo[key] = self.copy(distinct).broadcast(view.shape)
        return self.memo[key]

    def bordered(
        self, like: View, pads: Sequence[tuple[int, int]], value: View, fill: Callable[[View], object]
    ) -> View:
        """A new tensor that is so much larger on each side, with the value there. `fill` is given its middle."""
        shape = [before + size + after for size, (before, after) in zip(like.shape, pads, strict=True)]
        moving = [axis for axis in like.order if like.strides[axis]]
        order, edges = iter(moving), []
        whole = middle = View.new(like.dtype, shape, [next(order) if at in moving else at for at in range(like.ndim)])
        for axis, (before, after) in enumerate(pads):
            sides = [
                middle.sliced(axis, cut) for cut in (range(before), range(shape[axis] - after, shape[axis])) if cut
            ]
            if sides and before == after:  # both in one launch
                sides = [
                    sides[0].with_axes((2, *sides[0].shape), (sides[1].offset - sides[0].offset, *sides[0].strides))
                ]
            edges += sides
            middle = middle.sliced(axis, range(before, shape[axis] - after))
        fill(middle)
        for edge in edges:
            self.copy(value, edge)
        return whole

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        return view.reshaped(shape) or self.reshaped(self.copy(view), shape)

    def mapped(self, expression: Expression, inputs: list[View], axes: Sequence[int] = (), least_rank: int = 0) -> View:
        """The expression's value, with its reductions along `axes`, which they keep."""
        check_inputs(expression, inputs)
        reductions = [at for at, step in enumerate(expression) if step.op in REDUCTIONS]
        try:
            return self._in_one_kernel(expression, inputs, axes, least_rank)
        except Unsupported:  # fusion knows no sizes, and these give its rows different lengths
            if not reductions or (first := reductions[0]) == len(expression) - 1:
                raise
        reduced = self.mapped(*part_of(expression, first, inputs), axes)
        rest = (*expression[:first], Step("input", reduced.dtype, (), str(len(inputs))), *expression[first + 1 :])
        return self.mapped(*part_of(rest, len(rest) - 1, [*inputs, reduced]), axes, least_rank)

    def _in_one_kernel(self, expression: Expression, inputs: list[View], axes: Sequence[int], least_rank: int) -> View:
        shapes = tuple([view.shape for view in inputs])
        shape = common_shape([(1,) * least_rank, *shapes])
        reduced, wide_inputs, is_wide = _reduced_axes(expression, shapes, tuple(axes), shape)
        views = [view.broadcast(shape) for view in inputs]
        # What only repeats along an axis is computed once, and so is the result.
        moves = [axis in reduced or any(view.strides[axis] for view in views) for axis in range(len(shape))]
        sizes = tuple([size if moving else 1 for size, moving in zip(shape, moves, strict=True)])
        views = [view.with_axes(sizes, view.strides) for view in views] if sizes != shape else views
        dtype = expression[-1].dtype
        if not reduced:
            result = View.new(dtype, sizes, leading(views).order)
            return self.add(Map(views, result, expression)).broadcast(shape)
        first, count = reduced[0], len(reduced)
        if reduced != list(range(first, first + count)):
            raise Unsupported("the reduced axes are not neighbours")
        if count > 1:
            flat = (*sizes[:first], math.prod(sizes[first : first + count]), *sizes[first + count :])
            views = [self.reshaped(view, flat) for view in views]
        kept = list(views[0].shape)
        kept[first] = kept[first] if is_wide else 1
        result = self.add(Map(views, View.new(dtype, kept, leading(views).order), expression, first, wide_inputs))
        if not is_wide:
            sizes, shape = ((*each[:first], *(1,) * count, *each[first + count :]) for each in (sizes, shape))
        return (self.reshaped(result, sizes) if count > 1 else result).broadcast(shape)


def check_inputs(expression: Expression, inputs: Sequence[View]) -> None:
    for step in expression:
        if step.op == "input" and not (0 <= (at := int(step.detail)) < len(inputs) and inputs[at].dtype == step.dtype):
            raise Unsupported(f"an operand is not the {step.dtype} that it was compiled for")


@functools.lru_cache(64)  # one layer is like the next
def _reduced_axes(
    expression: Expression, inputs: tuple[Shape, ...], axes: tuple[int, ...], shape: Shape
) -> tuple[list[int], tuple[bool, ...], bool]:
    """The axes of `shape` that are reduced, which inputs span them, and whether the result does."""
    found, ranks = set[tuple[int, ...]](), list[int]()
    if not any(step.op in REDUCTIONS for step in expression):
        return [], (), True
    for step in expression:
        ranks.append(
            len(inputs[int(step.detail)]) if step.op == "input" else max([0, *[ranks[at] for at in step.sources]])
        )
        if step.op in REDUCTIONS:
            if not axes or not all(-ranks[-1] <= axis < ranks[-1] for axis in axes):
                raise Unsupported("an axis is outside its tensor")
            found.add(tuple(sorted([axis % ranks[-1] - ranks[-1] for axis in axes])))
    if len(found) != 1:
        raise Unsupported("reductions along different axes were fused")
    from_end = found.pop()
    whole = [shape[axis] for axis in from_end]
    extents = [[each[axis] if -axis <= len(each) else 1 for axis in from_end] for each in inputs]
    spanned: list[list[int]] = []
    for step in expression:
        given = [[1] * len(whole), *[spanned[at] for at in step.sources]]
        if step.op in REDUCTIONS and given.pop() != whole:
            raise Unsupported("a reduction is broadcast along its own axis")
        spanned.append(extents[int(step.detail)] if step.op == "input" else [*map(max, zip(*given, strict=True))])
    if (is_wide := max(spanned[-1]) > 1) and spanned[-1] != whole:
        raise Unsupported("a result spans only some of the reduced axes")
    return [axis + len(shape) for axis in from_end], tuple([max(extent) > 1 for extent in extents]), is_wide


def regrouped(view: View, shape: Shape) -> Regrouped | None:
    """None if some axis would end in the middle of one of the view's."""
    runs, axes, counts = merged(view.shape, [view.strides]), list[tuple[int, int]](), []
    for size in reversed(shape):
        before = len(axes)
        while size > 1:
            extent, (stride,) = runs.pop()
            if extent % (taken := min(extent, size)) or size % taken:
                return None
            runs += [(extent // taken, [stride * taken])] * (extent > taken)
            axes.append((taken, stride))
            size //= taken
        counts.append(len(axes) - before)
    places = iter(range(len(axes)))
    groups = tuple([tuple([next(places) for _ in range(count)]) for count in reversed(counts)])
    sizes, strides = zip(*axes[::-1], strict=True)
    return Regrouped(view.with_axes(sizes, strides), groups)
