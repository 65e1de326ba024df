"""Choosing a library's shapes, and laying out a schedule for each."""

from collections.abc import Sequence
from functools import partial

from hotlap.errors import InputError
from hotlap.model.signature import Feed, format_shape, shapes_of
from hotlap.native.runner import NOT_FOR_THESE_SHAPES
from hotlap.native.schedule import launches_of
from hotlap.native.threads import WORKSPACE_HEADER
from hotlap.plans.export.c import batches
from hotlap.plans.export.c.image import Image, Laid
from hotlap.plans.export.c.program import Program
from hotlap.plans.export.c.shapes import Region, ShapeSpace, Sizes, TooManyShapes, boxes
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route

_MOST_SHAPE_BYTES = 256 << 20
"""Of the constants that depend on shapes, such as a causal mask for each length."""
_BATCHES = [*range(2, 64), *(eighths << power for power in range(3, 11) for eighths in range(8, 16)), 16384]
_BATCH_LAUNCHES, _BATCH_SCHEDULES, _BATCH_BYTES = 100_000, 8000, 32 << 20
"""What is spent on batches of more than one row. The bytes are for their constants, and for each one's workspace."""


class Layout:
    def __init__(self, plan: Plan, route: Route, program: Program, flags: Sequence[str]) -> None:
        """`flags` are those of --shape."""
        self.program, self.space = program, ShapeSpace(plan, route, shapes_of(program.feeds[0]))
        self.notes: list[str] = []
        self.output_axes: list[int] | None = None
        """Set if the library splits the last free axis."""
        self.output_types: list[str] = []
        self._find_batch(self.space.regions(flags))
        self._lay_out_named(flags) if flags else self._lay_out_usual()
        if self.output_axes:
            self._add_batches()

    def _find_batch(self, regions: list[Region]) -> None:
        space = self.space

        def feed(number: int, rows: int) -> Feed:
            return self.program.feed(space.shapes((*space.tuned[:number], rows, *space.tuned[number + 1 :])))

        for number, axis in reversed(list(enumerate(space.axes))):
            if not all(number in region for region in regions):
                self.output_axes = batches.output_axes(self.program, axis, partial(feed, number))
                if self.output_axes:
                    return space.put_last(axis)
                if axis.is_batch:
                    self.notes.append(
                        f"The rows along {axis.label} were not shown to be independent, so it is limited."
                    )

    def _lay_out_named(self, flags: Sequence[str]) -> None:
        regions = self.space.regions(flags)
        try:
            self._lay_out(regions)
        except TooManyShapes as error:
            raise InputError(f"With --shape, {error}. Name fewer, and write * for a batch of any size.") from None
        for region in regions:
            if not self.image.schedules.keys() & self.space.listed([region], bool(self.output_axes)):
                raise InputError(f"The plan cannot run one of {' '.join(flags)}: {self.program.refusal}.")

    def _lay_out_usual(self) -> None:
        """All that the plan allows. If those are too many, some axes keep the samples' size."""
        axes = list(enumerate(self.space.axes))[: -1 if self.output_axes else None]
        fault = None
        for kinds in ((), (True,), (False,), (True, False)):  # none, the batch, the others, all
            region: Region = {number: [axis.tuned] for number, axis in axes if axis.is_batch in kinds}
            if fault and not region:
                continue
            try:
                self._lay_out([region])
                break
            except TooManyShapes as error:
                fault = fault or str(error)
        if not self.image.schedules:
            raise InputError(f"The plan's winner cannot be laid out for its own shapes. {self.program.refusal}")
        if fault:
            kept = " and ".join(self.space.axes[number].label for number in region)
            self.notes.append(f"It takes only the samples' {kept}: with every size, {fault}. Name others with --shape.")

    def _lay_out(self, regions: list[Region]) -> None:
        self.image, weights = Image(), 0
        for sizes in self.space.listed(regions, bool(self.output_axes)):
            if laid := self._laid(sizes):
                self.image.schedules[sizes] = laid
            weights = weights or self.image.constant_bytes
            if self.image.constant_bytes > weights + _MOST_SHAPE_BYTES:
                raise TooManyShapes(f"the constants for each shape come to over {_MOST_SHAPE_BYTES >> 20} MiB")

    def _laid(self, sizes: Sizes) -> Laid | None:
        """None for shapes that Python too would leave to the source."""
        if not (traced := self.program.traced(self.space.shapes(sizes))):
            return None
        try:
            launches, outputs = launches_of(*traced, self.program.target)  # type: ignore[arg-type]
            self.output_types = [view.dtype for view in outputs]
            return self.image.lay_out(launches, [view.shape for view in outputs])
        except NOT_FOR_THESE_SHAPES as error:
            self.program.refusal = str(error)
            return None

    def _add_batches(self) -> None:
        """Rows are quicker together, the more so the smaller they are. Powers of two can make up any batch."""
        schedules, batch, axes = self.image.schedules, self.space.axes[-1], self.output_axes or []
        usual = self.program.traced(self.space.shapes(self.space.tuned))
        ranks = usual and [view.ndim for view in usual[2]]
        wanted = [(0, self.space.tuned)] * (batch.tuned > 1 and (*self.space.tuned[:-1], 1) in schedules)
        for sizes, one in schedules.items():
            for rows in filter(batch.takes, _BATCHES):
                if (size := rows * max(one.workspace_bytes - WORKSPACE_HEADER, 1)) <= _BATCH_BYTES:
                    wanted.append((size * (1 if rows.bit_count() == 1 else 4), (*sizes[:-1], rows)))
        # Such as a Squeeze of every axis of size 1, which moves the batch's.
        unlike = {sizes[:-1] for sizes, one in schedules.items() if [*map(len, one.outputs)] != ranks}
        launches, most_bytes = 0, self.image.constant_bytes + _BATCH_BYTES
        for _, sizes in sorted(wanted)[:_BATCH_SCHEDULES]:
            if launches > _BATCH_LAUNCHES or self.image.constant_bytes > most_bytes:
                break
            laid = self._laid(sizes)
            if laid and laid.outputs == batches.scaled(schedules[*sizes[:-1], 1].outputs, axes, sizes[-1]):
                schedules[sizes], launches = laid, launches + laid.launches
            else:
                unlike.add(sizes[:-1])
        self.image.schedules = {sizes: laid for sizes, laid in schedules.items() if sizes[:-1] not in unlike}
        if not self.image.schedules:
            raise InputError("At these shapes the model's outputs do not follow its batch. Name the batch's sizes too.")

    @property
    def shapes(self) -> list[dict[str, str]]:
        """Each has the sizes of every free axis, as --shape spells them."""
        axes, listed = self.space.axes, set(self.image.schedules)
        if not self.output_axes:
            lines = boxes(listed)
        else:
            rows = f"1-{axes[-1].highest}" if axes[-1].is_limited else "*"
            lines = [[*line, rows] for line in boxes({sizes[:-1] for sizes in listed})]
        order = sorted(range(len(axes)), key=lambda number: axes[number].places[0][1])
        return [{axes[number].label: line[number] for number in order} for line in lines]

    @property
    def example(self) -> Sizes:
        """The samples' sizes if it takes them."""
        tuned = self.space.tuned
        return next((x for x in (tuned, (*tuned[:-1], 1)) if x in self.image.schedules), min(self.image.schedules))

    def output_shape(self, at: int) -> str:
        """Each axis by the free axis that it always equals, or else its size, or ? if that varies."""
        shapes, names = {sizes: laid.outputs[at] for sizes, laid in self.image.schedules.items()}, list[str]()
        if len({*map(len, shapes.values())}) > 1:
            return "of a rank that varies"
        for column in zip(*shapes.values(), strict=True):
            same = [axis.label for n, axis in enumerate(self.space.axes) if tuple(x[n] for x in shapes) == column]
            names.append(str(column[0]) if len({*column}) == 1 else same[0] if same else "?")
        if self.output_axes and names[self.output_axes[at]].isdigit():  # no batch of two was laid out
            names[self.output_axes[at]] = "?"
        return format_shape(names)
