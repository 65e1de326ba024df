"""Stand-ins for hardware that a CPU-only machine lacks: sysfs trees, NVML, xrt-smi, and a vendor's ONNX Runtime."""

import json
import stat
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import onnxruntime

from hotlap.hardware.chips import KRACKAN, PHOENIX, STRIX, Chip

GIB = 1 << 30
CPU = "CPUExecutionProvider"

RTX = Chip("gpu", "nvidia", "NVIDIA GeForce RTX 4090", memory_bytes=24 * GIB, ordinals={"cuda": 0, "dxgi": 1})
A4000 = Chip("gpu", "nvidia", "NVIDIA RTX A4000", memory_bytes=16 * GIB, ordinals={"cuda": 1, "dxgi": 2})
RADEON = Chip("gpu", "amd", "AMD Radeon RX 7900 XTX", memory_bytes=24 * GIB, ordinals={"hip": 0, "dxgi": 3})
RADEON_890M = Chip("igpu", "amd", "AMD Radeon 890M Graphics", memory_bytes=8 * GIB, ordinals={"hip": 1, "dxgi": 0})
ARC = Chip("gpu", "intel", "Intel Arc B580", memory_bytes=12 * GIB)
IRIS = Chip("igpu", "intel", "Intel Iris Xe")
INTEL_NPU = Chip("npu", "intel", "Intel NPU (Lunar Lake)")
APPLE = (Chip("igpu", "apple", "Apple M3 GPU", memory_bytes=16 * GIB), Chip("npu", "apple", "Apple M3 Neural Engine"))
RYZEN_AI = {family: Chip("npu", "amd", family, family=family) for family in (PHOENIX, STRIX, KRACKAN)}


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def pci_device(root, bus, vendor, device, *, pci_class=0x030000, revision=0, driver=None, **files):
    folder = root / "sys/bus/pci/devices" / bus
    identity = {"vendor": f"{vendor:#06x}", "device": f"{device:#06x}", "class": f"{pci_class:#08x}"}
    write_tree(folder, {**identity, "revision": f"{revision:#04x}", **files})
    if driver:
        (folder / "driver").symlink_to(f"../../drivers/{driver}")
    return folder


def tool(folder, name, script):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(path.stat().st_mode | stat.S_IXUSR)
    return path


class XrtSmi:
    """Prints the platform report in the layout of AMD's documentation, and remembers its mode."""

    def __init__(self, folder):
        self.folder = folder
        self.install()

    def install(self, mode="Default", label="Power Mode", power="Estimated Power          : 1.277 Watts", setting=None):
        (self.folder / "mode").write_text(mode)
        setting = setting or 'printf %s "$3" > mode; echo "Power mode is set to $3"'
        tool(
            self.folder,
            "xrt-smi",
            f"""cd "{self.folder}"
if [ "$1 $2" = "configure --pmode" ]; then echo "$3" >> history; {setting}; exit; fi
[ "$*" = "examine --report platform" ] || exit 1
echo "--------------------------
[00c5:00:01.1] : NPU Strix
--------------------------
Platform
  Name                   : NPU Strix
  {label}             : $(cat mode) 

{power}"
""",  # noqa: W291 - current releases leave a space after each value
        )

    @property
    def mode(self):
        return (self.folder / "mode").read_text().lower()

    @property
    def history(self):
        file = self.folder / "history"
        return file.read_text().split() if file.exists() else []


def nvml_module(gpus):
    """What hotlap uses of pynvml, over dicts with name, bus, memory and optionally used, energy and power."""

    def by_bus(address):
        return next(gpu for gpu in gpus if f"0000:{gpu['bus']:02x}:00.0" == address)

    return SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.65.06",
        nvmlDeviceGetCount=lambda: len(gpus),
        nvmlDeviceGetHandleByIndex=gpus.__getitem__,
        nvmlDeviceGetHandleByPciBusId=by_bus,
        nvmlDeviceGetName=lambda gpu: gpu["name"],
        nvmlDeviceGetUUID=lambda gpu: f"GPU-{gpu['bus']:02x}c0ffee",
        nvmlDeviceGetPciInfo=lambda gpu: SimpleNamespace(domain=0, bus=gpu["bus"], device=0, pciDeviceId=0x268410DE),
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(total=gpu["memory"], used=gpu.get("used")),
        nvmlDeviceGetTotalEnergyConsumption=lambda gpu: gpu["energy"],
        nvmlDeviceGetPowerUsage=lambda gpu: gpu["power"],
    )


@dataclass
class VendorRuntime:
    """A vendor's build of ONNX Runtime: it records what it is sent, and does the work on the real CPU provider."""

    available: list
    behaviour: dict = field(default_factory=dict)
    """By provider: "dropped", "idle" (listed, but takes no nodes), an exception, or a function of the call.

    A function may return one of those words, and may replace `call.model`, as those in compilers.py do.
    """
    calls: list = field(default_factory=list)

    def install(self, monkeypatch):
        runtime = self

        class Session(onnxruntime.InferenceSession):
            def __init__(self, model, sess_options=None, providers=None, **keywords):
                listed = [entry if isinstance(entry, tuple) else (entry, {}) for entry in providers or [CPU]]
                self.vendor = self.worker = listed[0][0]
                if self.vendor != CPU:
                    call = SimpleNamespace(name=self.vendor, options=listed[0][1], providers=listed, **keywords)
                    call.session_options, call.model = sess_options, model
                    runtime.calls.append(call)
                    self.behave(runtime.behaviour.get(self.vendor), call)
                    self.call, model = call, call.model
                super().__init__(model, sess_options, providers=[CPU], **keywords)

            def behave(self, behaviour, call):
                if isinstance(behaviour, Exception):
                    raise behaviour
                if callable(behaviour):
                    behaviour = behaviour(call)
                self.worker = CPU if behaviour in ("dropped", "idle") else self.vendor
                self.vendor = CPU if behaviour == "dropped" else self.vendor

            def get_providers(self):
                return list(dict.fromkeys([self.vendor, CPU]))

            def get_provider_graph_assignment_info(self):
                parts = super().get_provider_graph_assignment_info()
                return [SimpleNamespace(ep_name=self.worker, get_nodes=part.get_nodes) for part in parts]

            def end_profiling(self):
                path = Path(super().end_profiling())
                path.write_text(path.read_text().replace(json.dumps(CPU), json.dumps(self.worker)))
                return str(path)

        monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*self.available, CPU])
        return self
