"""The innermost loop of every product: a few rows times a panel of columns, summed in registers.

A step takes 32 bits of each row and each column: one float32, two int16 or four int8. A panel holds its columns' steps
side by side, one step after another.
"""

from hotlap.native.codegen.builder import F32, I8, I16, I32, I64, PTR, Function, Operand, Value, joined

CODE_SIZES = {"fp32": 4, "int16": 2, "int8": 1, "narrow int8": 1}
"""In bytes. Narrow weights keep each pair's products within the 16 bits that x86 adds them in, without VNNI."""
_SUMS_IN_FLIGHT = 8  # two units, each with a delay of four cycles


def steps_for(width: int, precision: str) -> int:
    return -(-width * CODE_SIZES[precision] // 4)


def multiply(
    f: Function,
    precision: str,
    rows: int,
    vectors: int,
    starts: Value,
    offset: Operand,
    panel: Value,
    steps: Operand,
    sums: Value,
    resumes: Operand = 0,
    ahead: Value | None = None,
) -> None:
    """Write [rows, vectors] sums, added to those that are there if `resumes` is 1.

    `starts` holds each row's address, and `offset` is added to all. Each step prefetches one more line from `ahead`.
    """
    emitter = (_tile, precision, rows, vectors, ahead is not None)
    f.call(emitter, starts, offset, panel, steps, sums, resumes, panel if ahead is None else ahead)


def _tile(f: Function, precision: str, rows: int, vectors: int, prefetches: bool) -> None:
    starts, offset, panel, steps, sums, resumes, ahead = f.parameters(PTR, I64, PTR, I64, PTR, I64, PTR)
    origins = [f.load(starts + 8 * row, PTR) + offset for row in range(rows)]
    earlier = (resumes.differs(0), sums)
    for row, total in enumerate(
        tile(precision, origins, vectors, panel, steps, earlier, ahead if prefetches else None)
    ):
        f.store(sums + row * 4 * total.type.lanes, total)


def tile(
    precision: str,
    origins: list[Value],
    vectors: int,
    panel: Value,
    steps: Operand,
    earlier: tuple[Value, Value] | None = None,
    ahead: Value | None = None,
) -> list[Value]:
    """The loop itself, written in place. Returns each row's sums as one wide vector.

    `earlier` is a condition, and the sums to start from if it holds.
    """
    f = panel.f
    kind = (F32 if precision == "fp32" else I32).by(f.target.lanes)
    size, places = 4 * kind.lanes, [(row, vector) for row in range(len(origins)) for vector in range(vectors)]
    # Too few sums would each wait for their last step, so steps take turns on several sets of them.
    ways = max(1, _SUMS_IN_FLIGHT // len(places))
    totals = [{place: f.variable(0, kind) for place in places} for _ in range(ways)]
    if earlier:
        with f.when(earlier[0]):
            for at, place in enumerate(places):
                totals[0][place].value = f.load(earlier[1] + at * size, kind)

    def take(step: Value, way: int) -> None:
        columns = panel + step * (vectors * size)
        weights = [f.load(columns + vector * size, kind) for vector in range(vectors)]
        if ahead is not None:
            f.prefetch(ahead + step * 64)
        for row, origin in enumerate(origins):
            codes = f.value(f.load(origin + step * 4, kind.by(0)), kind)
            for vector in range(vectors):
                total = totals[way][row, vector]
                total.value = dot(precision, total.value, codes, weights[vector])

    whole = steps - steps % ways
    with f.loop(0, whole, ways) as step:
        for way in range(ways):
            take(step + way, way)
    if ways > 1:
        with f.loop(whole, steps) as step:
            take(step, 0)
    sums = [sum((each[place].value for each in totals[1:]), totals[0][place].value) for place in places]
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
