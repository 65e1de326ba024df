"""The GPUs that Vulkan has a driver for."""

import ctypes
import functools
from dataclasses import dataclass

from hotlap.hardware.chips import GPU_VENDORS

_INSTANCE_CREATE_INFO, _TYPE_CPU = 1, 4
_PROPERTIES_WORDS = 512  # VkPhysicalDeviceProperties takes 824 bytes
_MOST_ADAPTERS = 64


@dataclass(frozen=True)
class Adapter:
    vendor_id: int
    is_software: bool


def gpu_vendors() -> set[str]:
    return {GPU_VENDORS.get(adapter.vendor_id, "other") for adapter in adapters() if not adapter.is_software}


@functools.cache
def adapters() -> tuple[Adapter, ...]:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return ()
    instance, create_info = ctypes.c_void_p(), (ctypes.c_uint32 * 16)(_INSTANCE_CREATE_INFO)
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)):
        return ()
    try:
        count, devices = ctypes.c_uint32(_MOST_ADAPTERS), (ctypes.c_void_p * _MOST_ADAPTERS)()
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0:
            return ()
        found = []
        for device in devices[: count.value]:
            words = (ctypes.c_uint32 * _PROPERTIES_WORDS)()
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), words)
            _api, _driver, vendor_id, _device_id, device_type = words[:5]
            found.append(Adapter(vendor_id, device_type == _TYPE_CPU))
        return tuple(found)
    finally:
        vulkan.vkDestroyInstance(instance, None)
