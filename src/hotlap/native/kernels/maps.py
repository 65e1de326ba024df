"""An expression over whole tensors: activations, norms, softmax, masks, pooling and copies.

Vectors run along the axis that is fastest in memory. If that is the reduced axis, each reduction is one pass along a
row. Otherwise neighbouring rows are reduced side by side.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hotlap.native.codegen.builder import F32, I64, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import REDUCTIONS, Expression
from hotlap.native.kernels.elementwise import Evaluation, Walk, read, walk_of, write
from hotlap.native.kernels.launch import Kernel, Launch, Operation, parts_for
from hotlap.native.kernels.transposing import transposition
from hotlap.native.views import ITEM_SIZES, View, merged

_SPAN = 2048
"""Of a long row that several threads may share."""
_PLAIN_TERMS = 16


class Layout(NamedTuple):
    dtypes: tuple[str, ...]
    walks: tuple[Walk, ...]
    varies: tuple[bool, ...]
    """Along the reduced axis, or else along the lanes."""
    outer_axes: int
    is_wide: bool
    """The result has a value for every place along the row."""
    across: bool
    """The lanes are neighbouring rows."""
    lanes: int
    whole: bool


@dataclass(eq=False)
class Map(Operation):
    """The inputs have one shape. The result has that too, or size 1 along the reduced axis."""

    expression: Expression
    reduced: int | None = None
    wide: tuple[bool, ...] = ()
    """Whether each input spanned the reduced axis before it was broadcast."""
    limit: View | None = None
    """float32, broadcast like the result: where the terms of a sum end."""
    pixels: int = 0
    """Of its result, if it is to be computed in bands."""

    def launches(self, target: InstructionSet) -> list[Launch]:
        views = [*self.inputs, self.result, *([self.limit] if self.limit else [])]
        shape, reduced, strides = self.inputs[0].shape, self.reduced, [view.strides for view in views]
        order = [axis for axis in self.result.order if axis != reduced]
        axes = merged([shape[axis] for axis in order], [[each[axis] for axis in order] for each in strides])
        depth = None if reduced is None else (shape[reduced], [each[reduced] for each in strides])
        across, parted = self.is_across, self.tokens.batch * self.tokens.length if self.tokens else self.pixels
        if len(self.expression) == 1 and not parted and (launch := transposition(views[0], self.result, axes)):
            return [launch]
        if parted and axes and not depth and (width := self.result.size // parted) < axes[-1][0]:
            size, steps = axes.pop()  # a row must not run on into the next token's
            axes += [(size // width, [step * width for step in steps]), (width, steps)]
        count, is_wide = len(self.inputs), reduced is None or self.result.shape[reduced] > 1
        if depth and not across:
            size, steps = depth
        elif axes and axes[-1][1][count] == ITEM_SIZES[self.result.dtype]:
            size, steps = axes.pop()
        else:  # as when single columns are joined
            size, steps = 1, [0] * len(views)
        lanes = target.lanes * (2 if size >= 4 * target.lanes and size % (2 * target.lanes) == 0 else 1)
        span = size if depth and not across else lanes if across else _SPAN
        rows = math.prod([extent for extent, _ in axes])
        arguments: dict[str, int | View] = {"size": size, "span": span, "rows": rows}
        arguments |= {"per_token": rows // parted} if parted else {}
        arguments |= {"tokens": self.tokens.rows} if self.tokens else {}
        if depth and across:
            arguments["depth"] = depth[0]
        for axis, (extent, _) in enumerate(axes):
            arguments[f"extent{axis}"] = extent
        for at, view in enumerate(views):
            arguments[f"view{at}"], arguments[f"lane{at}"] = view, steps[at]
            if depth and across:
                arguments[f"depth{at}"] = depth[1][at]
            for axis, (_, outer) in enumerate(axes):
                arguments[f"stride{at}.{axis}"] = outer[at]
        dtypes = tuple([view.dtype for view in self.inputs])
        walks = tuple([walk_of(step, dtype) for step, dtype in zip(steps, dtypes, strict=False)])
        varies = self.wide if depth else tuple([walk != "same" for walk in walks])
        layout = Layout(dtypes, walks, varies, len(axes), is_wide, across, lanes, size % lanes == 0)
        cycles = math.prod(shape) / target.lanes * (2 + len(self.expression) / 2)
        parts = parts_for(cycles, rows * -(-size // span))
        label = "copy" if len(self.expression) == 1 else "elementwise" if reduced is None else "reduction"
        return [Launch(label, (map_kernel, self.expression, layout, self.limit is not None), dict(arguments), parts)]

    @property
    def is_across(self) -> bool:
        """Whether an axis other than the reduced one is the fastest in memory."""
        if self.reduced is None or self.result.size == self.result.shape[self.reduced]:
            return False
        guide = self.result if self.result.shape[self.reduced] > 1 else leading(self.inputs)
        return guide.order[-1] != self.reduced and guide.shape[self.reduced] > 1


def leading(views: list[View]) -> View:
    """The one whose order in memory a result follows."""
    return max(views, key=lambda view: view.ndim - view.strides.count(0))


def map_kernel(k: Kernel, expression: Expression, layout: Layout, has_limit: bool) -> None:
    f, views = k.f, range(len(layout.dtypes) + 1 + has_limit)
    size, span = k.integers("size", "span")
    count, row_at = k.rows()
    per_token = k.integer("per_token") if k.has("per_token") else 1
    spans = size.in_parts_of(span)
    first, stop = k.share(count * per_token * spans)
    done, last = f.variable(first), layout.outer_axes - 1
    with f.forever() as leave_if:
        leave_if((unit := done.value) >= stop)
        row, start, run = unit // spans, unit % spans * span, f.value(1, I64)
        row = row_at(row // per_token) * per_token + row % per_token
        origins = [k.pointer(f"view{at}") for at in views]
        for axis in reversed(range(layout.outer_axes)):
            extent = k.integer(f"extent{axis}")
            index, row = (row % extent, row // extent) if axis else (row, row)
            origins = [origin + index * k.integer(f"stride{at}.{axis}") for at, origin in enumerate(origins)]
            if axis == last and not k.has("tokens"):  # short rows would spend their time on these divisions
                run = spans.equals(1).select((extent - index).at_most(stop - unit), 1)
        strides = [k.integer(f"stride{at}.{last}") if layout.outer_axes else 0 for at in views]
        with f.loop(0, run) as step:
            moved = [origin + step * stride for origin, stride in zip(origins, strides, strict=True)]
            _Row(k, expression, layout, moved, start, (start + span).at_most(size)).compute(has_limit)
        done.value = unit + run


class _Row:
    def __init__(
        self, k: Kernel, expression: Expression, layout: Layout, origins: list[Value], start: Value, stop: Value
    ) -> None:
        self.k, self.expression, self.layout, self.origins = k, expression, layout, origins
        self.start, self.stop = start, stop
        self.mask = k.f.first_lanes(stop - start, layout.lanes) if layout.across and not layout.whole else None
        self.depth = k.integer("depth") if layout.across else stop
        self.depth_strides = [k.integer(f"depth{at}") for at in range(len(origins))] if layout.across else []
        self.lane_strides = [k.integer(f"lane{at}") for at in range(len(origins))]
        self.fixed: dict[int, Value] = {}
        """The steps that are the same all along the row."""

    def compute(self, has_limit: bool) -> None:
        f, layout, output = self.k.f, self.layout, len(self.layout.dtypes)
        if has_limit:
            self.depth = self.depth.at_most(f.load(self.origins[-1], F32).to(I64))
        varies: list[bool] = []
        for at, step in enumerate(self.expression):
            if step.op == "input":
                varies.append(layout.varies[int(step.detail)])
            else:
                varies.append(step.op not in REDUCTIONS and any(varies[source] for source in step.sources))
            if step.op in REDUCTIONS:
                self.fixed[at] = self._reduction(step.op, step.sources[0])
            elif not varies[at]:
                self.fixed[at] = self._evaluation(self.start, None, self.mask).step(at)
        dtype = self.expression[-1].dtype
        if layout.is_wide:
            for lane, depth, mask in self._positions():
                write(self._address(output, dtype, lane, depth), self._evaluation(lane, depth, mask).result(), mask)
        elif layout.across:
            write(self._address(output, dtype, self.start, None), self.fixed[len(varies) - 1], self.mask)
        else:
            write(self.origins[output], self.fixed[len(varies) - 1].lane(0))

    def _positions(self) -> Iterator[tuple[Value, Value | None, Value | None]]:
        if self.layout.across:
            with self.k.f.loop(0, self.depth) as depth:
                yield self.start, depth, self.mask
        else:
            for lane, mask in self.k.f.vectors(self.start, self.stop, self.layout.lanes, self.layout.whole):
                yield lane, None, mask

    def _address(self, view: int, dtype: str, lane: Value, depth: Value | None) -> Value:
        walk = (*self.layout.walks, "dense")[view]
        address = self.origins[view] + lane * {"dense": ITEM_SIZES[dtype], "same": 0}.get(walk, self.lane_strides[view])
        return address if depth is None else address + depth * self.depth_strides[view]

    def _evaluation(self, lane: Value, depth: Value | None, mask: Value | None) -> Evaluation:
        layout = self.layout

        def operand(at: int) -> Value:
            address = self._address(at, layout.dtypes[at], lane, depth)
            return read(address, layout.dtypes[at], layout.lanes, layout.walks[at], mask, self.lane_strides[at])

        return Evaluation(self.expression, layout.lanes, self.k.flag, operand, mask, self.fixed)

    def _reduction(self, op: str, source: int) -> Value:
        f, kind = self.k.f, F32.by(self.layout.lanes)
        neutral, combine = (-math.inf, Value.at_least) if op == "ReduceMax" else (0.0, Value.__add__)
        if self.layout.across and op != "ReduceMax":
            result = self._sum_across(source)
            return result / self.depth.to(F32) if op == "ReduceMean" else result
        total, stray = f.variable(neutral, kind), f.variable(0, kind)
        for lane, depth, mask in self._positions():
            term = self._evaluation(lane, depth, mask).step(source)
            term = term if mask is None else mask.select(term, neutral)
            if op == "ReduceMax":
                stray.value = term.differs(term).select(term, stray.value)
            total.value = combine(total.value, term)
        if op == "ReduceMax":  # whether a runtime's maximum sees a NaN depends on where it is
            self._evaluation(self.start, None, None).require(stray.value.equals(0))
        result = total.value if self.layout.across else f.value(total.value.folded(combine), kind)
        return result / self.depth.to(F32) if op == "ReduceMean" else result

    def _sum_across(self, source: int) -> Value:
        """A few terms at a time, and those sums by Kahan's method, since one chain would run the whole axis."""
        f, kind = self.k.f, F32.by(self.layout.lanes)
        total, stray = f.variable(0, kind), f.variable(0, kind)
        with f.loop(0, self.depth, _PLAIN_TERMS) as first:
            term = f.variable(-stray.value, kind)
            with f.loop(first, (first + _PLAIN_TERMS).at_most(self.depth)) as depth:
                term.value += self._evaluation(self.start, depth, self.mask).step(source)
            lost = total.value + term.value - total.value - term.value
            total.value, stray.value = total.value + term.value, (abs(lost) < math.inf).select(lost, 0)
        return total.value
