"""`collect`: timing every configuration of the GEMM on many shapes, into a table that is also its checkpoint."""

import random
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hotlap.errors import DeviceError, InputError, brief, import_extra
from hotlap.kernels.choice import CONFIG_KEYS
from hotlap.kernels.tables.formats import read_sheet
from hotlap.kernels.tables.read import read_column
from hotlap.kernels.values import SIZES, TRITON_HINT, dtype_name, size
from hotlap.system.files import replacing_file
from hotlap.system.settings import StrPath

Shape = tuple[int, int, int]

COLUMNS = [*SIZES, "dtype", "device", "hw_num_cus", *CONFIG_KEYS, "latency_ms", "cublas_ms", "is_valid", "error"]
_SAVE_EVERY_S = 10
_TRANSFORMER_WIDTHS = [
    *((384, 1536), (512, 2048), (768, 3072), (896, 4864), (1024, 4096), (1280, 5120), (1536, 8960), (2048, 8192)),
    *((2560, 9728), (3584, 18944), (4096, 11008), (4096, 14336), (5120, 13824), (7168, 2048), (8192, 28672)),
]
_USUAL_ROWS = [1, 4, 8, 16, 32, 64, 128, 197, 256, 384, 512, 1024, 1500, 2048, 4096, 8192]
_MOST_FLOPS = 3e11


def collect(
    table: StrPath,
    shapes: Iterable[Shape] | None = None,
    *,
    dtype: str = "bf16",
    budget: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Check and time `linear`'s kernel on (m, n, k) shapes. Rows that `table` already has are not timed again.

    `budget` is in seconds, and is looked at between shapes.
    """
    path, dtype = Path(table).expanduser(), dtype_name(dtype)
    wanted = default_shapes() if shapes is None else list(dict.fromkeys(map(_checked_shape, shapes)))
    if path.suffix.lower() not in (".parquet", ".csv"):
        raise InputError(f"The table's name must end in .parquet or .csv, and is {path.name}.")
    if dtype not in ("bf16", "fp16"):
        raise InputError(f"collect takes the dtype bf16 or fp16, not {dtype}.")
    if not wanted or (budget is not None and not budget > 0):
        raise InputError("collect needs at least one shape, and a budget above 0 seconds.")
    import_extra("torch", "torch")
    try:
        from hotlap.kernels import gemm, gpu_timer
    except ImportError as error:
        raise DeviceError(f"collect needs Triton ({brief(error)}). {TRITON_HINT}") from error
    if huge := [shape for shape in wanted if not gemm.is_addressable(*shape, 4)]:
        raise InputError(f"The shape {'x'.join(map(str, huge[0]))} is too large for the kernel's 32-bit offsets.")
    gpu = gpu_timer.Gpu()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0):
            return _sweep(path, gpu, wanted, dtype, budget, progress)
    except Timeout as error:
        raise InputError(f"Another collect is writing {path}. Wait for it, or choose another table.") from error


def _sweep(
    path: Path, gpu: Any, shapes: list[Shape], dtype: str, budget: float | None, progress: Callable[[str], None] | None
) -> dict[str, Any]:
    from hotlap.kernels import gemm, gpu_timer

    rows, configs = _read_rows(path, gpu.name), gemm.all_configs()
    done = {tuple(row[name] for name in (*SIZES, *CONFIG_KEYS)) for row in rows if row["dtype"] == dtype}
    pending = [shape for shape in shapes if any((*shape, *config) not in done for config in configs)]
    started = saved = time.monotonic()
    finished = 0
    try:
        for shape in pending:
            if budget is not None and finished and time.monotonic() - started > budget:
                break
            label = "x".join(map(str, shape))
            if progress:
                progress(f"Shape {len(shapes) - len(pending) + finished + 1} of {len(shapes)}: {label}")
            common = dict(zip(SIZES, shape, strict=True), dtype=dtype, device=gpu.name, hw_num_cus=gpu.compute_units)
            config = None
            try:
                operands = gpu_timer.ShapeRig(gpu, *shape, dtype)
                common["cublas_ms"] = operands.vendor_ms()
                for config in (config for config in configs if (*shape, *config) not in done):
                    rows.append(_row(common, config, operands.measure(config)))
                del operands
            except RuntimeError as error:
                # A fault poisons the CUDA context, so only a new process can go on. Memory is not the kernel's fault.
                if config is not None and not isinstance(error, gpu_timer.torch.OutOfMemoryError):
                    rows.append(_row(common, config, gpu_timer.Result(error=f"crashed: {brief(error, 100)}")))
                raise DeviceError(
                    f"The GPU failed on {label}: {brief(error)} Run the command again to resume."
                ) from error
            finished += 1
            if time.monotonic() - saved > _SAVE_EVERY_S:
                _write_rows(path, rows)
                saved = time.monotonic()
    finally:
        if rows and pending:
            _write_rows(path, rows)
    return {
        "table": str(path),
        "device": gpu.name,
        "shapes_timed": finished,
        "shapes_resumed": len(shapes) - len(pending),
        "shapes_left": len(pending) - finished,
        "rows": len(rows),
        "failed_rows": sum(not row["is_valid"] for row in rows),
    }


def _row(common: dict[str, Any], config: Any, result: Any) -> dict[str, Any]:
    return {
        **common,
        **config._asdict(),
        "latency_ms": result.latency_ms,
        "is_valid": not result.error,
        "error": result.error,
    }


def _read_rows(path: Path, device: str) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    sheet = read_sheet(path)
    if list(sheet.cells) != COLUMNS:
        raise InputError(f"{path} exists, and is not a table from `hotlap kernels collect`. Choose another name.")
    if others := set(sheet.cells["device"]) - {device}:
        raise InputError(f"{path} was timed on {min(others)}, and this is {device}. Choose another name.")
    columns = {name: sheet.cells[name] for name in ("dtype", "device", "error")}
    columns |= {name: read_column(sheet, name).astype(int) for name in (*SIZES, "hw_num_cus", *CONFIG_KEYS)}
    columns |= {name: sheet.numbers(name) for name in ("latency_ms", "cublas_ms")}
    columns["is_valid"] = sheet.numbers("is_valid", flags=True) > 0
    return [dict(zip(columns, row, strict=True)) for row in zip(*(c.tolist() for c in columns.values()), strict=True)]


def _write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    frame = import_extra("pandas", "kernels").DataFrame(rows, columns=COLUMNS)
    with replacing_file(path) as scratch:
        if path.suffix.lower() == ".csv":
            frame.to_csv(scratch, index=False)
        else:
            frame.to_parquet(scratch, compression="zstd")


def _checked_shape(shape: Iterable[Any]) -> Shape:
    sizes = [int(size(value, "Each of a shape's m, n and k")) for value in shape]
    if len(sizes) != 3:
        raise InputError(f"A shape is three sizes, such as 128x4096x4096, and this has {len(sizes)}.")
    return sizes[0], sizes[1], sizes[2]


def read_shapes(path: Path) -> list[Shape]:
    sheet = read_sheet(path, lambda name: name in SIZES)
    if missing := [name for name in SIZES if name not in sheet.cells]:
        raise InputError(f"{path} has no column {missing[0]}. A table of shapes has m, n and k.")
    return list(zip(*(read_column(sheet, name).astype(int).tolist() for name in SIZES), strict=True))


def default_shapes() -> list[Shape]:
    """Layers of common transformers and of random sizes, shuffled so that a sweep cut short is still a fair sample."""
    draw = random.Random(0)
    layers = {layer for h, wide in _TRANSFORMER_WIDTHS for layer in ((h, h), (3 * h, h), (wide, h), (h, wide))}
    layers |= {(16 * round(2 ** draw.uniform(2, 10)), 16 * round(2 ** draw.uniform(2, 10))) for _ in range(70)}
    shapes = {
        (m, n, k)
        for n, k in sorted(layers)
        for m in draw.sample(_USUAL_ROWS, 5) + [round(2 ** draw.uniform(0, 13)) for _ in range(3)]
        if 2 * m * n * k <= _MOST_FLOPS
    }
    return draw.sample(sorted(shapes), len(shapes))
