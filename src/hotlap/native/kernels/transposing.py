"""Copying words from one order into another, without reading or writing them one by one."""

from hotlap.native.codegen.builder import F32, I64, PTR, Function
from hotlap.native.kernels.launch import Arguments, Kernel, Launch, parts_for
from hotlap.native.views import View

_LEAST_SIDE, _ROWS = 6, 32


def transposition(source: View, result: View, axes: list[tuple[int, list[int]]]) -> Launch | None:
    """For a copy along these merged axes, the last of which is the result's fastest. None if it is not the kind."""
    if len(axes) < 2 or axes[-1][1][0] in (0, 4) or axes[-1][1][1] != 4 or source.dtype not in ("float32", "int32"):
        return None
    *outer, (rows, (source_stride, _)) = axes
    if not (dense := [axis for axis in outer if axis[1][0] == 4]) or len(outer) > 3:
        return None
    outer.remove(dense[0])
    columns, (_, result_stride) = dense[0]
    arguments: Arguments = {"source": source, "result": result, "rows": rows, "columns": columns}
    arguments |= {"source_stride": source_stride, "result_stride": result_stride}
    for at, (size, (taken, given)) in enumerate([(1, [0, 0])] * (2 - len(outer)) + outer):
        arguments |= {f"size{at}": size, f"source{at}": taken, f"result{at}": given}
    parts = parts_for(source.size / 4, source.size // rows // columns * -(-rows // _ROWS))
    return (
        Launch("transposition", (transposing_kernel,), arguments, parts) if min(rows, columns) >= _LEAST_SIDE else None
    )


def transposing_kernel(k: Kernel) -> None:
    rows, columns, groups, each = k.integers("rows", "columns", "size0", "size1")
    blocks = rows.in_parts_of(_ROWS)
    with k.f.loop(*k.share(groups * each * blocks)) as unit:
        group, member, top = unit // blocks // each, unit // blocks % each, unit % blocks * _ROWS
        source, result = (
            k.pointer(name) + (group * k.integer(f"{name}0") + member * k.integer(f"{name}1"))
            for name in ("source", "result")
        )
        taken, given = k.integers("source_stride", "result_stride")
        k.f.call(
            (transpose,), source + top * taken, taken, (rows - top).at_most(_ROWS), columns, result + top * 4, given
        )


def transpose(f: Function) -> None:
    """[rows, columns] words of 32 bits, a square of vectors at a time."""
    source, source_stride, rows, columns, result, result_stride = f.parameters(PTR, I64, I64, I64, PTR, I64)
    lanes = f.target.lanes
    kind, spare = F32.by(lanes), f.local(F32.by(lanes))
    low = [at // 2 + at % 2 * lanes for at in range(lanes)]
    high = [at + lanes // 2 for at in low]
    with f.loop(0, rows, lanes) as top, f.loop(0, columns, lanes) as left:
        height, width = rows - top, columns - left
        across, down = f.first_lanes(width, lanes), f.first_lanes(height, lanes)
        # Past the last row it reads that row again, and past the last column it writes to a spare vector.
        corner = source + (top * source_stride + left * 4)
        vectors = [f.load(corner + (height - 1).at_most(at) * source_stride, kind, across) for at in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(vectors[: lanes // 2], vectors[lanes // 2 :], strict=True)
            vectors = [one.shuffled(half, other) for one, other in pairs for half in (low, high)]
        corner = result + (left * result_stride + top * 4)
        for at, vector in enumerate(vectors):
            f.store((width > at).select(corner + result_stride * at, spare), vector, down)
