"""WebGPU picks its own adapter, and takes a software one without a word. So check what it has to pick from."""

import os
import sys
from pathlib import Path

from hotlap.backends.providers.provider import Obstacle, Setup
from hotlap.errors import DeviceError
from hotlap.hardware import vulkan
from hotlap.hardware.chips import Chip
from hotlap.system.runtimes import import_runtime

VULKAN_FIX = "sudo apt install libvulkan1 mesa-vulkan-drivers (25 or later); NVIDIA's Vulkan driver comes with its own"
SOFTWARE_VARIABLE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"


def adjust(setup: Setup) -> None:
    ort = import_runtime("onnxruntime")
    has_buffers = hasattr(ort.InferenceSession, "create_ortvalue_from_shape_and_type")
    if setup.options.get("enableGraphCapture") == "1" and not has_buffers:
        reason = f"onnxruntime {ort.__version__} cannot make the buffers that graph capture needs"
        raise DeviceError(str(Obstacle(reason, 'pip install "onnxruntime>=1.30" onnxruntime-ep-webgpu')))
    # ONNX Runtime finds GPUs through DRM, which a container may hide while Vulkan still has them. The variable
    # only makes the plugin offer itself; it does not change which adapter is picked.
    if sys.platform == "linux" and setup.chip.kind != "cpu" and not any(Path("/sys/class/drm").glob("card*")):
        setup.environment[SOFTWARE_VARIABLE] = "1"


def cannot_reach(chip: Chip) -> Obstacle | None:
    if chip.kind == "cpu" and os.environ.get(SOFTWARE_VARIABLE) != "1":
        return Obstacle("there is no GPU for it", f"to run it on a software adapter, set {SOFTWARE_VARIABLE}=1")
    if chip.index:
        return Obstacle(f"WebGPU picks the GPU itself, and cannot be sent to {chip.id}")
    if sys.platform != "linux":
        return None
    vendors = vulkan.gpu_vendors()
    if chip.kind == "cpu":
        return Obstacle("WebGPU would pick the GPU, not the CPU") if vendors else None
    if not vendors or (chip.vendor and chip.vendor not in vendors):
        return Obstacle("Vulkan has no driver for this GPU", VULKAN_FIX)
    return None
