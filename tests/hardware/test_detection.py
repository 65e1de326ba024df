import ctypes
import os
import shutil
import subprocess
import sys
import threading

import psutil
import pytest
from hardware.machines import ARC, GIB, IRIS, RADEON, RTX, nvml_module, pci_device, tool, write_tree

from hotlap.hardware import cuda_listing, detect, linux, macos, nvidia, windows
from hotlap.hardware.chips import Chip, npu_from_pci, visible_positions
from hotlap.system.tools import run_tool


@pytest.mark.parametrize(
    ("identity", "family"),
    [
        ((0x1022, 0x1502, 0x00), "Phoenix or Hawk Point"),
        ((0x1022, 0x17F0, 0x00), "Strix"),
        ((0x1022, 0x17F0, 0x10), "Strix"),
        ((0x1022, 0x17F0, 0x11), "Strix Halo"),
        ((0x1022, 0x17F0, 0x20), "Krackan"),
        ((0x1022, 0x17F0, 0x30), None),
        ((0x1022, 0x17F1, 0x10), None),
        ((0x8086, 0x643E, 0x04), "Lunar Lake"),
    ],
)
def test_npus_are_told_apart_by_device_and_revision(identity, family):
    npu = npu_from_pci(*identity)
    assert (npu.kind, npu.family) == ("npu", family)


def ryzen_laptop_with_a_card(root):
    pci_device(root, "0000:00:00.0", 0x1022, 0x1507, pci_class=0x060000)
    pci_device(root, "0000:03:00.1", 0x1002, 0xAB30, pci_class=0x040300, driver="snd_hda_intel")
    card = {"mem_info_vram_total": 24 * GIB, "mem_info_gtt_total": 15 * GIB, "drm/renderD128/dev": "226:128"}
    pci_device(root, "0000:03:00.0", 0x1002, 0x744C, revision=0xC8, driver="amdgpu", **card)
    built_in = {"mem_info_vram_total": GIB // 2, "mem_info_gtt_total": 15 * GIB, "drm/renderD129/dev": "226:129"}
    pci_device(root, "0000:c4:00.0", 0x1002, 0x150E, pci_class=0x038000, driver="amdgpu", **built_in)
    npu = {"fw_version": "1.0.0.63", "accel/accel0/dev": "261:0"}
    pci_device(root, "0000:c5:00.1", 0x1022, 0x17F0, pci_class=0x118000, revision=0x10, driver="amdxdna", **npu)
    nodes = "sys/class/kfd/kfd/topology/nodes"
    write_tree(
        root,
        {
            f"{nodes}/0/properties": "cpu_cores_count 24\nsimd_count 0\nlocation_id 0",
            f"{nodes}/1/properties": "simd_count 32\nlocation_id 50176\ndomain 0\ndrm_render_minor 129",
            f"{nodes}/2/properties": "simd_count 192\nlocation_id 768\ndomain 0\ndrm_render_minor 128\nunique_id 255",
            "usr/share/libdrm/amdgpu.ids": "1.0.0\n744C,\tC8,\tAMD Radeon RX 7900 XTX\n744C,\tCC,\tOther",
            "proc/sys/kernel/osrelease": "6.14.0",
            **dict.fromkeys(("dev/kfd", "dev/dri/renderD128", "dev/dri/renderD129", "dev/accel/accel0"), ""),
        },
    )


def test_sysfs_gives_kinds_memory_and_rocms_own_numbering(tmp_path):
    ryzen_laptop_with_a_card(tmp_path)
    card, built_in, npu = detect.numbered(linux.accelerators(tmp_path))
    assert (card.id, card.name, card.memory_bytes) == ("gpu:0", "AMD Radeon RX 7900 XTX", 24 * GIB)
    assert (built_in.id, built_in.memory_bytes) == ("igpu:0", 15.5 * GIB)
    assert (card.ordinals, built_in.ordinals) == ({"hip": 1}, {"hip": 0})
    assert (npu.id, npu.family, npu.driver) == ("npu:0", "Strix", "amdxdna 6.14.0 1.0.0.63")
    assert not any(chip.problem for chip in (card, built_in, npu))


@pytest.mark.parametrize(
    ("variable", "value"), [("HIP_VISIBLE_DEVICES", "1"), ("ROCR_VISIBLE_DEVICES", "GPU-00000000000000ff")]
)
def test_rocms_visibility_variables_renumber_gpus(tmp_path, monkeypatch, variable, value):
    ryzen_laptop_with_a_card(tmp_path)
    monkeypatch.setenv(variable, value)
    assert [chip.ordinals for chip in linux.accelerators(tmp_path)] == [{"hip": 0}, {}, {}]


def test_a_missing_driver_or_device_file_comes_with_its_fix(tmp_path):
    ryzen_laptop_with_a_card(tmp_path)
    (tmp_path / "sys/bus/pci/devices/0000:c5:00.1/driver").unlink()
    (tmp_path / "dev/dri/renderD129").unlink()
    pci_device(tmp_path, "0000:e1:00.0", 0x10DE, 0x2684, driver="nouveau")
    card, built_in, npu, geforce = linux.accelerators(tmp_path)
    assert (card.problem, card.ordinals) == (None, {"hip": 0})
    assert "--device /dev/dri/renderD129" in built_in.fix
    assert "amdxdna driver is not loaded" in npu.problem and "modprobe amdxdna" in npu.fix
    assert "held by nouveau" in geforce.problem


def test_a_device_file_that_the_user_may_not_open(tmp_path, monkeypatch):
    ryzen_laptop_with_a_card(tmp_path)
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "kfd")  # root may open anything
    card = linux.accelerators(tmp_path)[0]
    assert card.problem == "this user may not open /dev/kfd" and "usermod -aG render" in card.fix


def test_intel_qualcomm_and_things_that_are_no_gpu(tmp_path):
    pci_device(tmp_path, "0000:00:02.0", 0x8086, 0x7D55, driver="i915")
    pci_device(tmp_path, "0000:00:0b.0", 0x8086, 0x7D1D, pci_class=0x120000, driver="intel_vpu")
    pci_device(tmp_path, "0000:03:00.0", 0x8086, 0xE20B, driver="xe")
    pci_device(tmp_path, "0000:04:00.0", 0x1A03, 0x2000, driver="ast")  # a server's console
    pci_device(tmp_path, "0000:05:00.0", 0x1002, 0x74A1, pci_class=0x120000, driver="amdgpu")  # Instinct
    write_tree(tmp_path, {"dev/fastrpc-cdsp": "", "sys/bus/pci/devices/0000:06:00.0/vendor": "garbage"})
    found = detect.numbered(linux.accelerators(tmp_path))
    assert [(chip.id, chip.vendor) for chip in found] == [
        *(("gpu:0", "intel"), ("gpu:1", "amd"), ("igpu:0", "intel"), ("npu:0", "intel"), ("npu:1", "qualcomm"))
    ]


def test_openvino_counts_from_the_integrated_gpu():
    assert [chip.ordinals["openvino"] for chip in detect.numbered([ARC, IRIS])] == [1, 0]


@pytest.mark.parametrize(
    ("wanted", "positions"),
    [(None, [0, 1, 2]), ("", []), ("-1", []), ("2, 0", [2, 0]), ("0,7,1", [0]), ("GPU-b", [1]), ("GPU-", [])],
)
def test_visibility_variables(wanted, positions):
    assert visible_positions(["GPU-a", "GPU-b", "GPU-c"], wanted) == positions


def test_nvidia_gpus_take_cudas_numbers_not_nvmls(monkeypatch):
    gpus = [{"name": "NVIDIA H100", "bus": bus, "memory": 80 * GIB} for bus in (0x19, 0x3B, 0x4C)]
    monkeypatch.setitem(sys.modules, "pynvml", nvml_module(gpus))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-19")
    first, second, hidden = detect.numbered(nvidia.accelerators())
    assert (first.bus, first.ordinals, first.memory_bytes) == ("0000:4c:00.0", {"cuda": 0}, 80 * GIB)
    assert (second.bus, second.ordinals) == ("0000:19:00.0", {"cuda": 1})
    assert hidden.ordinals == {} and "CUDA_VISIBLE_DEVICES" in hidden.problem


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a stand-in for libcuda")
def test_unlike_nvidia_gpus_are_ordered_by_asking_cuda(tmp_path, monkeypatch):
    (tmp_path / "cuda.c").write_text("""
        #include <stdio.h>
        int cuInit(unsigned flags) { return 0; }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
        int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "GPU %d", device); return 0; }
        int cuDeviceGetPCIBusId(char *bus, int size, int device) {
            snprintf(bus, size, "0000:%02X:00.0", device ? 0x01 : 0xC1); return 0; }
        int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (device ? 4ul : 24ul) << 30; return 0; }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "cuda.c"], cwd=tmp_path, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(cuda_listing, "LIBRARY", str(tmp_path / "libcuda.so.1"))
    gpus = [{"name": "NVIDIA T400", "bus": 1, "memory": 4 * GIB}, {"name": "RTX 4090", "bus": 0xC1, "memory": 24 * GIB}]
    monkeypatch.setitem(sys.modules, "pynvml", nvml_module(gpus))
    assert [(gpu.name, gpu.ordinals["cuda"]) for gpu in nvidia.accelerators()] == [("RTX 4090", 0), ("NVIDIA T400", 1)]
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert [(gpu.name, gpu.memory_bytes) for gpu in nvidia.accelerators()] == [("GPU 0", 24 * GIB), ("GPU 1", 4 * GIB)]


def test_a_container_lists_only_the_nvidia_gpus_that_it_was_given():
    on_the_bus = [Chip("gpu", "nvidia", "NVIDIA GPU", pci_device=0x2330)] * 8
    assert len(detect._merge(on_the_bus, [RTX])) == 1
    assert "--gpus all" in detect._merge(on_the_bus, [])[0].fix


def test_windows_joins_cudas_number_to_directmls():
    from_dxgi = Chip("gpu", "nvidia", "RTX", pci_device=0x2684, ordinals={"dxgi": 1})
    from_nvml = Chip("gpu", "nvidia", "NVIDIA RTX", pci_device=0x2684, ordinals={"cuda": 0})
    assert [chip.ordinals for chip in detect._merge([from_dxgi], [from_nvml])] == [{"dxgi": 1, "cuda": 0}]


def test_dxgi_adapters_keep_their_place_in_the_enumeration():
    alive = []

    def com_object(methods):
        table = (ctypes.c_void_p * 13)()
        for slot, (function, *types) in methods.items():
            alive.append(ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, *types)(function))
            table[slot] = ctypes.cast(alive[-1], ctypes.c_void_p)
        alive.extend([table, ctypes.c_void_p(ctypes.addressof(table))])
        return ctypes.addressof(alive[-1])

    def adapter(**facts):
        def describe(_, out):
            out[0] = windows.AdapterDescription(**facts)
            return 0

        def version(_, interface, out):
            out[0] = 32 << 48 | 15 << 16 | 6094
            return 0

        return com_object(
            {
                2: (lambda _: 0,),
                9: (version, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64)),
                10: (describe, ctypes.POINTER(windows.AdapterDescription)),
            }
        )

    adapters = [
        adapter(name="AMD Radeon(TM) 890M Graphics", vendor=0x1002, video_memory=GIB, shared_memory=15 * GIB),
        adapter(name="Microsoft Basic Render Driver", vendor=0x1414, device=0x8C, flags=2),
        adapter(name="NVIDIA GeForce RTX 4070", vendor=0x10DE, video_memory=8 * GIB, shared_memory=15 * GIB),
    ]

    def enumerate_adapters(_, index, out):
        if index == len(adapters):
            return -2005270526  # DXGI_ERROR_NOT_FOUND
        out[0] = adapters[index]
        return 0

    factory = com_object({12: (enumerate_adapters, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))})
    found = [(c.kind, c.memory_bytes, c.ordinals, c.driver) for c in windows.adapters_of(ctypes.c_void_p(factory))]
    assert found == [("igpu", 16 * GIB, {"dxgi": 0}, "32.0.15.6094"), ("gpu", 8 * GIB, {"dxgi": 2}, "32.0.15.6094")]


PNPUTIL_IN_GERMAN = r"""Microsoft-PnP-Hilfsprogramm

Instanz-ID:                 PCI\VEN_1022&DEV_1507&SUBSYS_15071022&REV_00\3&2411e6fe&0&00
Treibername:                machine.inf

Instanz-ID:                 PCI\VEN_1022&DEV_17F0&SUBSYS_17F01022&REV_20\4&212d472&0&0142
Gerätebeschreibung:         NPU Compute Accelerator Device
Treibername:                oem42.inf
Hardware-IDs:               PCI\VEN_1022&DEV_17F0&SUBSYS_17F01022&REV_20
                            PCI\VEN_1022&DEV_17F0&CC_118000
Kompatible IDs:             PCI\VEN_1022&DEV_17F0&REV_20

Instanz-ID:                 PCI\VEN_8086&DEV_7D1D&SUBSYS_00000000&REV_04\3&11583659&0&58
Status:                     Problem
"""


def test_pnputil_in_any_language_and_code_page(tools):
    (tools / "pci").write_bytes(PNPUTIL_IN_GERMAN.replace("\n", "\r\n").encode("cp850"))
    (tools / "acpi").write_text("Instance ID: ACPI\\QCOM0D0A\\2&daba3ff&0\nDriver Name: oem7.inf\n")
    tool(tools, "pnputil", f'[ "$2" = /bus ] && cat "{tools}/pci" || cat "{tools}/acpi"')
    krackan, meteor_lake = windows.pci_npus()
    assert (krackan.family, krackan.driver, krackan.problem) == ("Krackan", "oem42.inf", None)
    assert "no driver" in meteor_lake.problem
    assert [(chip.kind, chip.vendor) for chip in windows.qualcomm_npus()] == [("npu", "qualcomm")]


def test_apple_silicon(tools):
    tool(tools, "sysctl", "echo Apple M3 Max; echo 38654705664")
    gpu, neural_engine = macos.accelerators()
    assert (gpu.kind, gpu.name, gpu.memory_bytes) == ("igpu", "Apple M3 Max GPU", 36 * GIB)
    assert (neural_engine.kind, neural_engine.vendor) == ("npu", "apple")


def test_an_intel_mac_has_no_neural_engine(tools):
    tool(tools, "sysctl", "echo 'Intel(R) Core(TM) i9-9880H'; echo 17179869184")
    listing = "Chipset Model: Intel UHD Graphics 630\n VRAM (Dynamic, Max): 1536 MB\n"
    tool(tools, "system_profiler", f"echo '{listing}Chipset Model: AMD Radeon Pro 5500M\n VRAM (Total): 4 GB'")
    found = [(chip.kind, chip.vendor, chip.memory_bytes) for chip in macos.accelerators()]
    assert found == [("igpu", "intel", 1.5 * GIB), ("gpu", "amd", 4 * GIB)]


def test_a_stuck_tool_is_ended_with_its_children(tools):
    result = run_tool([str(tool(tools, "stuck", f'sleep 600 & echo $! > "{tools}/child"; wait'))], timeout=1)
    assert result.status is None and "did not finish" in result.output
    child = int((tools / "child").read_text())
    if psutil.pid_exists(child):
        psutil.wait_procs([psutil.Process(child)], timeout=0.5)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_stuck_or_broken_driver_costs_only_its_own_devices(monkeypatch, caplog):
    released = threading.Event()
    probes = [
        detect._Probe("sysfs", lambda: [RADEON]),
        detect._Probe("DXGI", lambda: 1 / 0),
        detect._Probe(detect._NVIDIA, lambda: released.wait() and [RTX]),
    ]
    probes[0].result(60), probes[1].result(60)
    monkeypatch.setattr(detect, "_probes", lambda: probes)
    assert [chip.name for chip in detect.detect(wait=0.05)[1:]] == [RADEON.name]
    assert "NVIDIA's driver did not answer" in caplog.text and "asking DXGI failed" in caplog.text
    released.set()
    assert [chip.name for chip in detect.detect(wait=600)[1:]] == [RTX.name, RADEON.name]


def test_report_and_pytorch_names_lead_to_the_chip(machine):
    machine(RADEON, RTX)
    names = ("cuda", "gpu:1 (migraphx)", "npu", "cuda:4")
    assert [getattr(detect.chip_for(name), "name", None) for name in names] == [RTX.name, RADEON.name, None, None]
