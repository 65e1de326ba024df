"""Energy used by a device over a stretch of time, where it has a counter.

    if meter := energy_meter("gpu:0"):
        with meter.measure() as reading:
            ...
        reading.joules

Every counter covers a whole device, other processes and idle draw included, and moves only some tens of times a
second: measure for a second or more.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hotlap.hardware import nvidia, xrt
from hotlap.hardware.chips import Chip
from hotlap.hardware.detect import chip_for
from hotlap.system.tools import read_number, read_text


@dataclass
class Reading:
    """Filled in when the measured block ends. `joules` stays None if the counter failed or did not move."""

    joules: float | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class _Counter:
    """Reads a running total in joules, which may wrap."""

    read: Callable[[], float | None]
    wraps_at: float | None = None
    interval_s: float = 5.0  # far below the minutes in which a counter can wrap

    def joules(self, earlier: float, later: float, seconds: float) -> float | None:
        if later >= earlier:
            return later - earlier
        return later + self.wraps_at - earlier if self.wraps_at else None


@dataclass(frozen=True)
class _Gauge:
    """Reads the present power in watts."""

    read: Callable[[], float | None]
    interval_s: float = 0.05

    def joules(self, earlier: float, later: float, seconds: float) -> float | None:
        return (earlier + later) / 2 * seconds


@dataclass(frozen=True)
class EnergyMeter:
    source: str
    """The counter and what it covers, for reports."""
    sensors: tuple[_Counter | _Gauge, ...]

    @property
    def estimated(self) -> bool:
        """Whether the energy is added up from samples of power, not read from an energy counter."""
        return any(isinstance(sensor, _Gauge) for sensor in self.sensors)

    @contextmanager
    def measure(self) -> Iterator[Reading]:
        reading, done = Reading(), threading.Event()
        samples = [self._sample()]

        def poll() -> None:
            while not done.wait(min(sensor.interval_s for sensor in self.sensors)):
                samples.append(self._sample())

        poller = threading.Thread(target=poll, name="hotlap-energy", daemon=True)
        poller.start()
        try:
            yield reading
        finally:
            ended = time.perf_counter()
            done.set()
            poller.join()
        # A slow tool's last answers come after the block has ended; that wait is not the block's.
        samples = [(min(at, ended), values) for at, values in (*samples, self._sample())]
        reading.seconds, reading.joules = ended - samples[0][0], self._total(samples)

    def _sample(self) -> tuple[float, list[float | None]]:
        values = [sensor.read() for sensor in self.sensors]
        return time.perf_counter(), values

    def _total(self, samples: list[tuple[float, list[float | None]]]) -> float | None:
        total = 0.0
        for (start, before), (end, after) in itertools.pairwise(samples):
            for sensor, earlier, later in zip(self.sensors, before, after, strict=True):
                step = None if earlier is None or later is None else sensor.joules(earlier, later, end - start)
                if step is None:
                    return None
                total += step
        return total or None


def energy_meter(device: str, root: Path = Path("/")) -> EnergyMeter | None:
    """A meter for a device such as cpu, gpu:0, npu or cuda:1; None if it has no counter that this user can read."""
    chip = chip_for(device)
    if chip is None:
        return None
    for meter in _meters(chip, root):
        if meter.sensors and all(sensor.read() is not None for sensor in meter.sensors):
            return meter
    return None


def _meters(chip: Chip, root: Path) -> Iterator[EnergyMeter]:
    if chip.kind == "cpu":
        yield EnergyMeter("RAPL, all CPU packages", _rapl(root, "package-"))
    elif chip.vendor == "nvidia":
        yield from _nvml_meters(chip)
    else:
        whole = "with the CPU" if chip.kind == "igpu" else f"the whole {chip.kind.upper()}"
        for folder in sorted(root.glob(f"sys/bus/pci/devices/{chip.bus}/hwmon/hwmon*")):
            yield EnergyMeter(f"hwmon, {whole}", (_Counter(_millionths(folder / "energy1_input")),))
            for name in ("power1_input", "power1_average"):
                yield EnergyMeter(f"hwmon, {whole}", (_Gauge(_millionths(folder / name)),))
        if (chip.vendor, chip.kind) == ("intel", "igpu"):
            yield EnergyMeter("RAPL, the graphics domain", _rapl(root, "uncore"))
        if (chip.vendor, chip.kind) == ("amd", "npu"):
            yield EnergyMeter("xrt-smi's estimate, the whole NPU", (_Gauge(xrt.read_watts, interval_s=0.5),))


def _rapl(root: Path, zone_name: str) -> tuple[_Counter, ...]:
    # Zones overlap (psys holds the packages, which hold the cores), so only one level is added up.
    zones = sorted(root.glob("sys/class/powercap/intel-rapl:*"))
    return tuple(
        _Counter(_millionths(zone / "energy_uj"), _millionths(zone / "max_energy_range_uj")())
        for zone in zones
        if read_text(zone / "name").startswith(zone_name)
    )


def _nvml_meters(chip: Chip) -> Iterator[EnergyMeter]:
    try:
        library, handle = nvidia.nvml(), nvidia.handle_of(chip)
    except Exception:
        return

    def thousandths(query: Callable[[object], int]) -> Callable[[], float | None]:
        return lambda: nvidia.optional(lambda: query(handle) / 1e3)

    yield EnergyMeter("NVML, the whole GPU", (_Counter(thousandths(library.nvmlDeviceGetTotalEnergyConsumption)),))
    yield EnergyMeter("NVML, the whole GPU", (_Gauge(thousandths(library.nvmlDeviceGetPowerUsage)),))


def _millionths(path: Path) -> Callable[[], float | None]:
    return lambda: None if (value := read_number(path)) is None else value / 1e6
