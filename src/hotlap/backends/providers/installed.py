"""Which providers this environment has, in which form, and what is wrong with the installation."""

import ctypes
import functools
import importlib
import importlib.util
import re
import sys
import threading
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from hotlap.backends.providers.provider import Obstacle, Provider
from hotlap.errors import DeviceError, brief
from hotlap.system.runtimes import import_runtime
from hotlap.system.tools import run_tool

# The packages that each install the whole `onnxruntime` module, the most specialised first.
_BUILDS = ("vitisai", "migraphx", "rocm", "gpu", "windowsml", "directml", "openvino", "qnn", "webgpu", "silicon")

_registering = threading.Lock()
_registered: set[str] = set()


def form_of(provider: Provider) -> Literal["built in", "plugin", "native"] | None:
    if provider.backend != "onnxruntime":
        return "native" if importlib.util.find_spec(provider.backend) else None
    ort = import_runtime("onnxruntime")
    # A registered plugin is listed as available too, but cannot be reached by its name.
    if provider.ort_name in ort.get_available_providers():
        return "plugin" if _registered_devices(provider) or provider.ort_name in _registered else "built in"
    if provider.plugin and hasattr(ort, "get_ep_devices") and importlib.util.find_spec(provider.plugin):
        return "plugin"
    return None


def plugin_devices(provider: Provider) -> list[Any]:
    """The devices that a plugin offers, registering it first unless hotlap or its caller already has."""
    with _registering:
        if provider.plugin and provider.ort_name not in _registered and not _registered_devices(provider):
            library = _library_of(importlib.import_module(provider.plugin), provider)
            try:
                import_runtime("onnxruntime").register_execution_provider_library(provider.ort_name, library)
            except Exception as error:
                if "already registered" not in str(error):
                    raise
            _registered.add(provider.ort_name)
    return _registered_devices(provider)


def _library_of(plugin: ModuleType, provider: Provider) -> str:
    if hasattr(plugin, "get_library_path"):
        return plugin.get_library_path()
    if hasattr(plugin, "get_library_paths") and (paths := plugin.get_library_paths()):
        return dict(zip(plugin.get_ep_names(), paths, strict=False)).get(provider.ort_name, paths[0])
    raise DeviceError(str(Obstacle(f"{plugin.__name__} holds no library", "install it as its vendor's guide says")))


def _registered_devices(provider: Provider) -> list[Any]:
    listed: list[Any] = getattr(import_runtime("onnxruntime"), "get_ep_devices", list)()
    named = [found for found in listed if found.ep_name == provider.ort_name]
    # Built-in providers can be listed too; only a plugin has a library of its own.
    return [found for found in named if provider.ort_name in _registered or "library_path" in found.ep_metadata]


def versions(provider: Provider) -> dict[str, str | None]:
    """Everything installed whose change could spoil a compiled model."""
    if provider.backend != "onnxruntime":
        return {provider.backend: version_of(provider.backend)}
    found = {**dict(installed_builds()), "onnxruntime": import_runtime("onnxruntime").__version__}
    if provider.plugin_package:
        found[provider.plugin_package] = version_of(provider.plugin_package)
    return found


@functools.cache
def installed_builds() -> tuple[tuple[str, str], ...]:
    packages = ((name, version_of(name)) for name in (*(f"onnxruntime-{build}" for build in _BUILDS), "onnxruntime"))
    # From 2.0, onnxruntime-qnn is a plugin, which sits beside a build.
    return tuple((name, v) for name, v in packages if v and not (name.endswith("qnn") and not v.startswith("1.")))


def clash() -> Obstacle | None:
    """Builds of ONNX Runtime overwrite each other's files, and uninstalling one takes the others' with it."""
    builds = installed_builds()
    if len(builds) < 2:
        return None
    names, (keep, version) = [name for name, _ in builds], builds[0]
    wheel = f'"{keep}[cuda,cudnn]=={version}"' if keep.endswith("-gpu") else f"{keep}=={version}"
    source = "  # take this one from AMD, as before" if keep.endswith(("vitisai", "migraphx", "rocm")) else ""
    return Obstacle(
        f"{' and '.join(names)} are installed over each other",
        f"pip uninstall -y {' '.join(names)} && pip install {wheel}{source}",
    )


def not_installed(provider: Provider) -> Obstacle:
    if not provider.install:
        available = ", ".join(import_runtime("onnxruntime").get_available_providers())
        return Obstacle(f"ONNX Runtime has no provider of that name; this build has {available}")
    reason = f"{provider.ort_name} is not installed"
    if provider.backend != "onnxruntime" or "uninstall" not in provider.install:
        return Obstacle(reason, provider.install)
    if overwritten := clash():
        return Obstacle(f"{reason}: {overwritten.reason}", overwritten.fix)
    present = installed_builds()[0][0] if installed_builds() else "onnxruntime"
    return Obstacle(reason, provider.install.replace("-y onnxruntime ", f"-y {present} "))


def runtime_obstacle() -> Obstacle | None:
    """Why ONNX Runtime itself cannot be used."""
    try:
        import_runtime("onnxruntime").get_available_providers()
    except (DeviceError, AttributeError) as error:  # a half-removed build leaves an empty package behind
        builds, cause = installed_builds(), brief(error.__cause__ or error)
        package = builds[0][0] if builds else "onnxruntime"
        package += "[cuda,cudnn]" if package.endswith("-gpu") else ""
        fix = (clash() or Obstacle("", f'pip install --force-reinstall "{package}"')).fix
        if package.endswith("vitisai"):  # only AMD's installer has it, and up to 1.7 it was built for NumPy 1
            is_numpy_1 = (version_of("numpy") or "").startswith("1.")
            fix = "run AMD's Ryzen AI installer again" if is_numpy_1 else 'pip install "numpy<2"'
        return Obstacle(f"ONNX Runtime cannot be imported ({cause})", fix)
    return None


def missing_libraries(provider: Provider) -> list[str]:
    """The shared libraries that a built-in provider needs and cannot find. ONNX Runtime only logs the first."""
    folder = Path(import_runtime("onnxruntime").__file__).parent / "capi"
    library = folder / f"libonnxruntime_providers_{provider.name}.so"
    if sys.platform != "linux" or not library.is_file():
        return []
    unresolved = re.findall(r"(\S+) => not found", run_tool(["ldd", str(library)], timeout=10).output)
    return [name for name in dict.fromkeys(unresolved) if not (folder / name).exists() and not _loads(name)]


def _loads(library: str) -> bool:
    """ldd cannot see what this process has preloaded."""
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
