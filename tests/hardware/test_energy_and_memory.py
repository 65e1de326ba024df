import sys
import time
from dataclasses import replace

import pytest
from hardware.machines import GIB, RADEON, RADEON_890M, RTX, RYZEN_AI, nvml_module, write_tree

from hotlap.errors import InputError
from hotlap.hardware.energy import energy_meter
from hotlap.hardware.memory import MIB, MemoryBudget, used_bytes

BUS = "0000:03:00.0"


def rapl(root, **energies):
    zones = {"0": "package-0", "0:0": "core", "1": "package-1", "2": "psys"}
    for zone, name in zones.items():
        files = {"name": name, "energy_uj": energies.get(name.replace("-", ""), 0), "max_energy_range_uj": 100_000_000}
        write_tree(root / f"sys/class/powercap/intel-rapl:{zone}", files)


def test_rapl_adds_packages_only_and_survives_a_wrap(tmp_path):
    rapl(tmp_path, package0=1_000_000, package1=99_000_000)
    meter = energy_meter("cpu", tmp_path)
    with meter.measure() as reading:
        rapl(tmp_path, package0=4_000_000, package1=1_000_000, core=2_000_000, psys=9_000_000)
    assert reading.joules == pytest.approx(3 + 2) and not meter.estimated


def test_no_counter_or_a_dead_one_gives_no_figure(tmp_path, machine):
    machine()
    assert energy_meter("cpu", tmp_path) is None and energy_meter("gpu", tmp_path) is None
    rapl(tmp_path)
    with energy_meter("cpu", tmp_path).measure() as reading:
        pass
    assert reading.joules is None
    (tmp_path / "sys/class/powercap/intel-rapl:1/energy_uj").unlink()  # as unreadable as it is without root
    assert energy_meter("cpu", tmp_path) is None


def test_nvml_prefers_its_energy_counter_to_its_power(machine, monkeypatch):
    gpu = {"name": RTX.name, "bus": 3, "memory": 24 * GIB, "used": GIB, "energy": 5_000, "power": 250_000}
    monkeypatch.setitem(sys.modules, "pynvml", nvml_module([{"bus": 1}, gpu]))
    machine(replace(RTX, bus=BUS))
    with energy_meter("cuda:0").measure() as reading:
        gpu["energy"] += 12_500
    assert reading.joules == pytest.approx(12.5) and used_bytes("gpu:0") == GIB
    del gpu["energy"]  # before Volta
    with energy_meter("gpu:0").measure() as reading:
        time.sleep(0.06)
    assert reading.joules == pytest.approx(250 * reading.seconds)


@pytest.mark.parametrize(("chip", "scope", "used"), [(RADEON, "whole GPU", 3), (RADEON_890M, "with the CPU", 7)])
def test_amd_gpus_through_hwmon(machine, tmp_path, chip, scope, used):
    machine(replace(chip, bus=BUS))
    files = {"hwmon/hwmon3/power1_average": 40_000_000, "mem_info_vram_used": 3, "mem_info_gtt_used": 4}
    write_tree(tmp_path / "sys/bus/pci/devices" / BUS, files)
    meter = energy_meter(chip.kind, tmp_path)
    with meter.measure() as reading:
        time.sleep(0.01)
    assert reading.joules == pytest.approx(40 * reading.seconds) and meter.estimated and scope in meter.source
    assert used_bytes(chip.kind, tmp_path) == used


@pytest.mark.parametrize(
    ("line", "watts"),
    [("Estimated Power   : 1.277 Watts", 1.277), ("Power   : 2 Watts", 2), ("Estimated Power   : N/A", None)],
)
def test_xrt_smis_estimate(machine, xrt_smi, line, watts):
    machine(RYZEN_AI["Strix"])
    xrt_smi.install(power=line)
    meter = energy_meter("npu")
    if watts is None:
        assert meter is None
        return
    with meter.measure() as reading:
        time.sleep(0.01)
    assert reading.joules == pytest.approx(watts * reading.seconds)


@pytest.mark.parametrize(
    ("memory", "total", "budget"),
    [
        ("efficient", 1000 * MIB, 550 * MIB),
        ("Balanced", 1000 * MIB, 700 * MIB),
        ("aggressive", 1000 * MIB, 850 * MIB),
        (None, 1000 * MIB, 700 * MIB),
        ("efficient", 300 * MIB, 256 * MIB),
        ("efficient", None, None),
        ("100MiB", 24 * GIB, 100 * MIB),
        ("1.5 GB", None, 1_500_000_000),
        ("2g", GIB, 2 * GIB),
        (64 * MIB, GIB, 64 * MIB),
    ],
)
def test_budgets(memory, total, budget):
    assert MemoryBudget.parse(memory).bytes_of(total) == budget


@pytest.mark.parametrize("memory", ["lots", "", "-1GiB", 0, "4096", "70%", "nan", "99999999999TiB", True])
def test_bad_budgets(memory):
    with pytest.raises(InputError, match="4GiB"):
        MemoryBudget.parse(memory)


def test_the_keyword_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("HOTLAP_MEMORY", "1GiB")
    assert (MemoryBudget.parse().limit, MemoryBudget.parse("efficient").limit) == (GIB, None)
