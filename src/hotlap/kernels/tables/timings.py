"""Timings in memory, grouped by shape. This needs NumPy alone, so that `autotune` can train without pandas."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.errors import InputError, import_extra
from hotlap.kernels.values import SIZES, Columns, gemm_flops
from hotlap.model.tables.cells import plain


@dataclass(frozen=True)
class Timings:
    """One row for each problem and configuration, with the rows of a shape together. Build it with `gather`."""

    columns: Columns  # doubles or strings
    problem: list[str]
    config: list[str]
    measured: dict[str, np.ndarray]  # of "tflops", "latency" and "bandwidth"; NaN where the configuration failed
    vendor_ms: np.ndarray | None
    names: np.ndarray | None
    shape: np.ndarray  # each row's shape, counted from 0
    is_ck: bool
    is_plain_gemm: bool  # TFLOPS and latency follow from each other by 2·m·n·k
    has_unit: bool = True  # without one, the latencies give an order and no rate

    def __len__(self) -> int:
        return len(self.shape)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.shape)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def efficiency(self) -> np.ndarray:
        """Speed as a share of the best in the same shape; 0 for a failure."""
        speed = np.nan_to_num(1 / self.measured["latency"] if "latency" in self.measured else self.measured["tflops"])
        return speed / np.maximum.reduceat(speed, self.starts)[self.shape]

    @cached_property
    def config_ids(self) -> np.ndarray:
        return row_ids([self.columns[name] for name in self.config], len(self))

    def places(self, scores: np.ndarray) -> np.ndarray:
        """Each row's place within its shape, from 0 for the highest score."""
        places = np.empty(len(self), np.int64)
        places[np.lexsort((-scores, self.shape))] = np.arange(len(self)) - self.starts[self.shape]
        return places

    def row(self, at: int, names: list[str]) -> dict[str, Any]:
        return {name: plain(self.columns[name][at]) for name in names}

    def layers(self) -> list[tuple[Any, ...]]:
        """Each shape's layer. Shapes that differ only in m are near-duplicates, and must be held out together."""
        names = ["n", "k"] if {"n", "k"} <= set(self.problem) else self.problem
        return [tuple(self.row(start, names).values()) for start in self.starts]

    def never_ran(self) -> list[list[Any]]:
        """Configurations that failed on every shape. One or two failures could be the shapes' fault."""
        ids = self.config_ids
        hopeless = (np.bincount(ids, self.efficiency) == 0) & (np.bincount(ids) >= 3)
        return [list(self.row(at, self.config).values()) for at in np.unique(ids, return_index=True)[1][hopeless]]

    def of_shapes(self, wanted: np.ndarray) -> "Timings":
        rows = wanted[self.shape]
        return dataclasses.replace(
            self,
            columns={name: cells[rows] for name, cells in self.columns.items()},
            measured={name: values[rows] for name, values in self.measured.items()},
            vendor_ms=None if self.vendor_ms is None else self.vendor_ms[rows],
            names=None if self.names is None else self.names[rows],
            shape=(np.cumsum(wanted) - 1)[self.shape[rows]],
        )

    def frame(self) -> Any:
        return import_extra("pandas", "kernels").DataFrame(self.columns)


def gather(
    problem: Columns,
    config: Columns,
    measured: dict[str, np.ndarray],
    *,
    vendor_ms: np.ndarray | None = None,
    names: np.ndarray | None = None,
    is_ck: bool = False,
    has_unit: bool = True,
) -> Timings:
    """Group rows by shape, take the median of repeats, and drop shapes on which nothing ran."""
    count = len(next(iter(measured.values())))
    measured, is_plain_gemm = _completed(problem if has_unit else {}, measured)
    ran = ~np.isnan(next(iter(measured.values())))
    if not ran.any():
        raise InputError("No row has a valid timing: every time is empty or zero, or is marked invalid.")
    shape = row_ids(list(problem.values()), count)
    pair = row_ids([shape, *config.values()], count)
    first = np.unique(pair, return_index=True)[1]
    if vendor_ms is not None:
        vendor_ms = _medians(vendor_ms, shape)[shape[first]]
    columns = {name: cells[first] for name, cells in (problem | config).items()}
    medians = {name: _medians(values, pair) for name, values in measured.items()}
    kept_names = None if names is None else names[first]
    timings = Timings(
        columns,
        list(problem),
        list(config),
        medians,
        vendor_ms,
        kept_names,
        shape[first],
        is_ck,
        is_plain_gemm,
        has_unit,
    ).of_shapes(np.bincount(shape, ran) > 0)
    if timings.vendor_ms is not None and ("latency" not in measured or np.isnan(timings.vendor_ms).any()):
        return dataclasses.replace(timings, vendor_ms=None)
    return timings


def row_ids(columns: list[np.ndarray], count: int) -> np.ndarray:
    """Equal rows get equal numbers, from 0 in sorted order."""
    ids = np.zeros(count, np.int64)
    for cells in columns:
        values, codes = np.unique(cells, return_inverse=True)
        if ids.max() >= 2**62 // len(values):
            ids = np.unique(ids, return_inverse=True)[1]
        ids = ids * len(values) + codes
    return np.unique(ids, return_inverse=True)[1]


def _medians(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The median of each group's values, leaving out NaN."""
    ordered = values[np.lexsort((values, group))]  # NaN sorts last
    counts, present = np.bincount(group), np.bincount(group, ~np.isnan(values)).astype(np.int64)
    starts = np.cumsum(counts) - counts
    return np.sqrt(ordered[starts + np.maximum(present - 1, 0) // 2] * ordered[starts + present // 2])


def _completed(problem: Columns, measured: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], bool]:
    """Derive a GEMM's time from its rate or the reverse, and make every measurement NaN in the same rows."""
    measured = {name: np.where(np.isfinite(values) & (values > 0), values, np.nan) for name, values in measured.items()}
    tflops, latency = measured.get("tflops"), measured.get("latency")
    is_plain_gemm = all(name in problem and problem[name].dtype.kind == "f" for name in SIZES)
    if is_plain_gemm:
        work = gemm_flops(problem) / 1e9
        if tflops is not None and latency is not None:
            ratios = tflops * latency / work
            ratios = ratios[~np.isnan(ratios)]
            is_plain_gemm = not len(ratios) or bool(abs(np.median(ratios) - 1) < 0.05)
            if is_plain_gemm:
                # Tables round both to a few decimals, so the larger number has more digits left.
                latency = np.where(np.isnan(latency) | (tflops > latency), work / tflops, latency)
        elif tflops is not None:
            latency = work / tflops
        if is_plain_gemm and latency is not None:
            measured |= {"tflops": work / latency, "latency": latency}
    failed = np.any([np.isnan(measured[name]) for name in ("tflops", "latency") if name in measured], axis=0)
    if "bandwidth" in measured and np.isnan(measured["bandwidth"][~failed]).any():
        del measured["bandwidth"]
    return {name: np.where(failed, np.nan, measured[name]) for name in sorted(measured, reverse=True)}, is_plain_gemm
