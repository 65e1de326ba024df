"""The innermost loop of every product: a few rows times a panel of columns, summed in registers.

A step takes 32 bits of each row and each column: one float32, two int16 or four int8. A panel holds its columns' steps
side by side, one step after another.
"""

from itertools import pairwise
from typing import Literal, NamedTuple

from hotlap.native.codegen.builder import F32, I8, I16, I32, I64, PTR, Function, Operand, Value, joined

CODE_SIZES = {"fp32": 4, "int16": 2, "int8": 1, "narrow int8": 1}
"""In bytes. Narrow weights keep each pair's products within the 16 bits that x86 adds them in, without VNNI."""
_SUMS_IN_FLIGHT = 8  # two units, each with a delay of four cycles


def steps_for(width: int, precision: str) -> int:
    return -(-width * CODE_SIZES[precision] // 4)


Taps = Literal["none", "rows", "steps"]
"""What lies at each tap of a convolution: a row of its own, or one float."""


class Stretch(NamedTuple):
    """Some steps of a tile."""

    starts: Value
    """Each row's address."""
    offset: Operand
    """Added to all of them."""
    weights: Value
    steps: Operand
    sums: Value
    resumes: Operand = 0
    """1 to add to the sums that are there."""
    ahead: Value | None = None
    """Each step prefetches one more line from here."""
    taps: Operand = 1
    offsets: Value | None = None
    """Of each tap's rows from `starts`. Integer sums then come as floats, each tap's scaled for its own rows."""
    totals: Value | None = None
    """For each tap, the sums of its columns' int8 codes."""


def multiply(f: Function, precision: str, rows: int, panel: int, stretch: Stretch, taps: Taps = "none") -> None:
    """Write [rows, panel] sums."""
    emitter = (_tile, precision, rows, panel // f.target.lanes, stretch.ahead is not None, taps)
    f.call(emitter, *[stretch.weights if each is None else each for each in stretch])


def multiply_up_to(
    f: Function, precision: str, most: int, rows: Value, panel: int, stretch: Stretch, taps: Taps = "none"
) -> None:
    """It may take a few more rows, up to `most`, so that fewer heights need compiling."""
    heights = sorted({min(height, most) for height in (0, 1, 2, 4, most)})
    for fewer, height in pairwise(heights):
        with f.when((rows > fewer) & (rows <= height)):
            multiply(f, precision, height, panel, stretch, taps)


def _tile(f: Function, precision: str, rows: int, vectors: int, prefetches: bool, taps: Taps) -> None:
    given = f.parameters(PTR, I64, PTR, I64, PTR, I64, PTR, I64, PTR, PTR)
    starts, offset, panel, steps, sums, resumes, ahead, count, offsets, totals = given
    origins = [f.load(starts + 8 * row, PTR) for row in range(rows)]
    kind, line = F32.by(f.target.lanes), 4 * vectors * f.target.lanes
    places = [sums + at * 4 * kind.lanes for at in range(rows * vectors)]

    def take_tap(tap: Value, into: _Sums) -> Value:
        shift, before = f.load(offsets + tap * 8, I64), tap * steps
        into.take(panel + before * line, steps, shift + offset, ahead + before * 64 if prefetches else None)
        return shift

    if taps == "none" or precision == "fp32":
        running = _Sums(precision, origins, vectors)
        with f.when(resumes.differs(0)):
            running.start_from(places)
        if taps == "rows":
            with f.loop(0, count) as tap:
                take_tap(tap, running)
        elif taps == "steps":
            running.take(panel, count, offsets=offsets)
        else:
            running.take(panel, steps, offset, ahead if prefetches else None)
        for place, total in zip(places, running.results(), strict=True):
            f.store(place, total)
        return
    with f.when(resumes.equals(0)):
        for place in places:
            f.store(place, f.value(0, kind))
    with f.loop(0, count) as tap:
        shift = take_tap(tap, running := _Sums(precision, origins, vectors))
        for at, (place, total) in enumerate(zip(places, running.results(), strict=True)):
            header, total = origins[at // vectors] + shift, total.to(F32)
            if precision != "int16":
                codes = f.load(totals + (tap * line + at % vectors * 4 * kind.lanes), kind)
                total = codes.multiply_add(-f.load(header + 4, F32), total)
            f.store(place, total.multiply_add(f.load(header, F32), f.load(place, kind)))


class _Sums:
    """Of some rows by some vectors of columns, in registers."""

    def __init__(self, precision: str, origins: list[Value], vectors: int) -> None:
        self.f, self.precision, self.origins, self.vectors = origins[0].f, precision, origins, vectors
        self.kind, count = (F32 if precision == "fp32" else I32).by(self.f.target.lanes), len(origins) * vectors
        # Too few sums would each wait for their last step, so steps take turns on several sets of them.
        ways = max(1, _SUMS_IN_FLIGHT // count)
        self.totals = [[self.f.variable(0, self.kind) for _ in range(count)] for _ in range(ways)]

    def start_from(self, places: list[Value]) -> None:
        for total, place in zip(self.totals[0], places, strict=True):
            total.value = self.f.load(place, self.kind)

    def take(
        self,
        panel: Value,
        steps: Operand,
        offset: Operand = 0,
        ahead: Value | None = None,
        offsets: Value | None = None,
    ) -> None:
        """The steps of a row follow one another from `offset`, unless `offsets` lists where they are."""
        f, kind, vectors, ways = self.f, self.kind, self.vectors, len(self.totals)

        def one(step: Value, way: int) -> None:
            columns = panel + step * (vectors * 4 * kind.lanes)
            weights = [f.load(columns + vector * 4 * kind.lanes, kind) for vector in range(vectors)]
            if ahead is not None:
                f.prefetch(ahead + step * 64)
            shift = step * 4 + offset if offsets is None else f.load(offsets + step * 8, I64)
            for row, origin in enumerate(self.origins):
                codes = f.value(f.load(origin + shift, kind.by(0)), kind)
                for vector in range(vectors):
                    total = self.totals[way][row * vectors + vector]
                    total.value = dot(self.precision, total.value, codes, weights[vector])

        whole = steps - steps % ways
        with f.loop(0, whole, ways) as step:
            for way in range(ways):
                one(step + way, way)
        if ways > 1:
            with f.loop(whole, steps) as step:
                one(step, 0)

    def results(self) -> list[Value]:
        return [sum((each.value for each in rest), first.value) for first, *rest in zip(*self.totals, strict=True)]


def tile(precision: str, origins: list[Value], vectors: int, panel: Value, steps: Operand) -> list[Value]:
    """The loop itself, written in place. Returns each row's sums as one wide vector."""
    running = _Sums(precision, origins, vectors)
    running.take(panel, steps)
    sums = running.results()
    return [joined(sums[at : at + vectors]) for at in range(0, len(sums), vectors)]


def dot(precision: str, total: Value, codes: Value, weights: Value) -> Value:
    """One step. On x86 a row's int8 codes are unsigned, and elsewhere signed."""
    f, kind, way = total.f, total.type, total.f.target.dot
    if precision == "fp32":
        return codes.multiply_add(weights, total)
    if way == "vnni":
        name = "vpdpwssd" if precision == "int16" else "vpdpbusd"
        return f.intrinsic(f"llvm.x86.avx512.{name}.{32 * kind.lanes}", kind, total, codes, weights)
    if way == "madd":
        return total + _x86_pairs(precision, codes, weights)
    if way == "sdot" and precision != "int16":
        return f.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, weights.bits_as(I8), codes.bits_as(I8))
    code = I16 if precision == "int16" else I8
    depth = 4 // code.size
    for at in range(depth):
        places = range(at, depth * kind.lanes, depth)
        total += codes.bits_as(code).shuffled([at] * kind.lanes).to(I32) * weights.bits_as(code).shuffled(places).to(
            I32
        )
    return total


def _x86_pairs(precision: str, codes: Value, weights: Value) -> Value:
    f, kind = codes.f, codes.type
    words, bytes_ = (
        ("llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmaddubs.w.512")
        if kind.lanes == 16
        else ("llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw")
    )
    if precision == "int16":
        return f.intrinsic(words, kind, codes.bits_as(I16), weights.bits_as(I16))

    def summed(part: Value) -> Value:
        pairs = f.intrinsic(bytes_, I16.by(2 * kind.lanes), part.bits_as(I8), weights.bits_as(I8))
        return f.intrinsic(words, kind, pairs, f.value(1, pairs.type))

    # Weights that were fitted for a CPU with VNNI could saturate a pair, so each pair is taken apart.
    return summed(codes) if precision == "narrow int8" else summed(codes & 0x00FF00FF) + summed(codes & ~0x00FF00FF)
