"""Print CUDA's own list of GPUs as JSON. It is run as a script: starting CUDA would break the caller's forks."""

import ctypes
import json
import sys

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def main() -> None:
    cuda = ctypes.CDLL(LIBRARY)

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            sys.exit(f"{function} failed with CUDA error {status}")

    count, device, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, bus = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    gpus = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetName", name, len(name), device)
        call("cuDeviceGetPCIBusId", bus, len(bus), device)
        call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        gpus.append({"name": name.value.decode(), "bus": bus.value.decode(), "memory": memory.value})
    print(json.dumps(gpus))


if __name__ == "__main__":
    main()
