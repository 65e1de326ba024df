"""An ONNX Runtime session that is known to run on the provider it was asked for."""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotlap.backends.interface import Run, Runner, Target
from hotlap.backends.onnxruntime_session import plain_message, session_options, session_run
from hotlap.backends.providers import coreml, installed, vitisai
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.compile_cache import Built, content_digest, setup_identity, with_compile_cache
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.placement import (
    Kernel,
    Placement,
    is_share_in_doubt,
    placement_of,
    profile,
    require_measured_share,
)
from hotlap.backends.providers.provider import CPU_PROVIDER, NoRealShare, Obstacle, Provider, Setup
from hotlap.backends.providers.runners import GraphReplay, OwnThread, blaming_the_device, one_at_a_time
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import COREML, CPU, OPENVINO, QNN, VITISAI, WEBGPU, provider_named
from hotlap.backends.providers.verdicts import remembered
from hotlap.errors import DeviceError, HotlapError
from hotlap.hardware.chips import PHOENIX
from hotlap.model.signature import Feed
from hotlap.system.inference import new_session
from hotlap.system.runtimes import import_runtime

_CONTEXT_FILE = "compiled.onnx"

_changing_environment = threading.Lock()
_unloadable: dict[str, str] = {}  # so that a pool's later sessions do not repeat the runtime's own error lines


def open_session(target: Target, pairing: ProviderDevice, choice: DeviceChoice, probe: Feed | None) -> Runner:
    """Create a session, or raise DeviceError with the cause. It never settles for another provider.

    With `probe`, one call's inputs, the model is also run, which proves the device and times the placement.
    """
    provider, setup = pairing.provider, configure(pairing, choice, target.path)
    if provider.ort_name in _unloadable:
        raise DeviceError(_unloadable[provider.ort_name])

    def build(sent: Setup, folder: Path | None, record: dict[str, Any] | None) -> Built[Runner]:
        try:
            with tempfile.TemporaryDirectory(prefix="hotlap-profile-", ignore_cleanup_errors=True) as scratch:
                attempt = _Attempt(target, provider, sent, probe, Path(scratch))
                runner, placement = attempt.build(folder, record)
                if provider is not CPU:
                    attempt.require_real_share(placement, choice, lambda: setup_identity(provider, setup))
        except NoRealShare as refusal:
            raise NoRealShare(str(Obstacle(str(refusal), _how_to_reach(pairing, target)))) from None
        except HotlapError:
            raise
        except Exception as error:  # ONNX Runtime's own errors have no common base but this
            raise _diagnosed(provider, _cause(error)) from error
        return Built(runner, {"nodes": placement.nodes})

    runner, report = with_compile_cache(pairing, setup, target, choice, build)
    return replace(runner, run=blaming_the_device(runner.run, str(pairing)), details={**report, **runner.details})


@dataclass
class _Attempt:
    target: Target
    provider: Provider
    setup: Setup
    probe: Feed | None
    scratch: Path

    def build(self, folder: Path | None, record: dict[str, Any] | None) -> tuple[Runner, Placement]:
        provider = self.provider
        with _environment(self.setup.environment):
            session, run, run_plainly = self._open(folder)
            try:
                kernels = self._profile(session, run_plainly)
            except Exception:
                if self._profile_on_cpu():
                    raise
                kernels = []  # the CPU refuses this input too, so the device is not at fault
        placement = placement_of(session, kernels)
        if record and provider.caches_as_context:
            placement.nodes = record["nodes"]  # the compiled file shows each partition as one node
        elif folder and provider is VITISAI and (counts := vitisai.reported_nodes(folder)):
            placement.nodes = dict(zip((provider.ort_name, CPU_PROVIDER), counts, strict=True))
        return Runner(run, {"placement": placement.to_json(provider.ort_name)}, session=session), placement

    def require_real_share(self, placement: Placement, choice: DeviceChoice, identity: Callable[[], Any]) -> None:
        def measured() -> None:
            require_measured_share(placement, self._profile_on_cpu())

        if is_share_in_doubt(placement, self.provider.ort_name) and placement.kernels:
            remembered(lambda: ["share", content_digest(self.target), identity()], choice, measured)

    def _profile(self, session: Any, run: Run) -> list[Kernel]:
        probe, names = self.probe, self.target.signature.output_names
        return [] if probe is None else profile(session, lambda: run(names, probe, None))

    def _create(self, folder: Path | None, *, profiling: bool) -> Any:
        ort, provider, model = import_runtime("onnxruntime"), self.provider, self.target.path
        if provider.prepare:
            provider.prepare()
        options = self._session_options(profiling=profiling)
        config = {"session.record_ep_graph_assignment_info": "1", **self.setup.session_config}
        if folder and provider.caches_as_context:
            if (folder / _CONTEXT_FILE).exists():
                model = folder / _CONTEXT_FILE
            else:
                config |= {"ep.context_enable": "1", "ep.context_file_path": str(folder / _CONTEXT_FILE)}
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        if provider.one_at_a_time or self._records_graphs:
            options.enable_mem_pattern = False
            options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        if self.setup.is_plugin:
            options.add_provider_for_devices([self._plugin_device()], self._plugin_options())
            listed = {}  # `providers=` would silently replace the plugin
        else:
            listed = {"providers": self._built_in_providers()}
        source = coreml.readable(model) if provider is COREML else str(model)
        session = new_session(source, options, enable_fallback=0, **listed)
        session.disable_fallback()  # for builds that predate the argument
        if provider.ort_name not in session.get_providers():
            raise _diagnosed(provider, f"ONNX Runtime dropped {provider.ort_name} when it made the session")
        return session

    def _session_options(self, *, profiling: bool) -> Any:
        options = session_options(self.target, {})
        options.enable_profiling, options.profile_file_prefix = profiling, str(self.scratch / "profile")
        return options

    def _built_in_providers(self) -> list[tuple[str, dict[str, str]]]:
        providers = [(self.provider.ort_name, self.setup.options)]
        if self.provider.behind:
            second = provider_named(self.provider.behind)
            providers.append(
                (second.ort_name, configure(ProviderDevice(second, self.setup.chip), DeviceChoice()).options)
            )
        return providers

    def _plugin_options(self) -> dict[str, str]:
        return {key: value for key, value in self.setup.options.items() if key != "device_type"}

    def _plugin_device(self) -> Any:
        """A plugin is told its device by an object, not by an option."""
        chip, offered = self.setup.chip, installed.plugin_devices(self.provider)
        kind = "GPU" if chip.kind == "igpu" else chip.kind.upper()
        matches = [found for found in offered if found.device.type.name == kind]
        if self.provider is OPENVINO:
            wanted = self.setup.options["device_type"].removesuffix(".0")
            matches = [
                found for found in offered if found.ep_metadata.get("ov_device", "").removesuffix(".0") == wanted
            ]
        elif self.provider in (WEBGPU, QNN):
            matches = matches or offered  # their options pick the device
        elif len(matches) > 1 and chip.kind != "cpu":
            matches = [found for found in matches if _is_same_chip(found.device, chip.bus, chip.pci_device)]
        if not matches:
            raise DeviceError(str(_not_offered(self.provider, self.setup)))
        return matches[0]

    @property
    def _records_graphs(self) -> bool:
        return self.setup.options.get(self.provider.graph_key or "") in ("1", "True")

    def _open(self, folder: Path | None) -> tuple[Any, Run, Run]:
        """The session to profile, how users will call the model, and how to run it so that a profile sees each node."""
        provider, profiling = self.provider, self.probe is not None
        if not self._records_graphs:
            session = self._create(folder, profiling=profiling)
            run = session_run(session, self.target.signature)
            return session, one_at_a_time(run) if provider.one_at_a_time else run, run
        plain = None
        if provider.keeps_one_graph:
            options = {**self.setup.options, str(provider.graph_key): provider.booleans[1]}
            plain = replace(self, setup=replace(self.setup, options=options))._create(folder, profiling=profiling)
        session = self._create(folder, profiling=profiling and not plain)
        replay = GraphReplay(session, provider.buffer_device, int(self.setup.options.get("device_id", 0)), plain)
        if provider.buffer_device != "cuda":
            return session, replay.run, replay.run_unrecorded
        # Each thread that ran it would get graphs and library handles of its own, and keep them on the GPU for good.
        thread = OwnThread()
        return plain or session, thread.running(replay.run), thread.running(replay.run_unrecorded)

    def _profile_on_cpu(self) -> list[Kernel]:
        if self.probe is None:
            return []
        ort, options = import_runtime("onnxruntime"), self._session_options(profiling=True)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # the graph that providers see
        try:
            session = new_session(str(self.target.path), options, providers=[CPU_PROVIDER], enable_fallback=0)
            return self._profile(session, session_run(session, self.target.signature))
        except Exception:  # the model needs operators that only the device has, or the input is not valid
            return []


def _how_to_reach(pairing: ProviderDevice, target: Target) -> str | None:
    """The usual reasons why an NPU leaves a model to the CPU."""
    if pairing.chip.family == PHOENIX:
        return "this NPU runs only int8 convolutional models, so tune the model with samples and a --tolerance for int8"
    if pairing.needs_fixed_shapes and target.signature.is_dynamic and not target.shapes:
        return "an NPU takes fixed shapes, so tune the model with samples, or export it with --static"
    return None


def _is_same_chip(device: Any, bus: str | None, pci_device: int | None) -> bool:
    address = device.metadata.get("pci_bus_id")
    return address.lower() == bus if address and bus else device.device_id == pci_device


def _not_offered(provider: Provider, setup: Setup) -> Obstacle:
    reason = f"the {provider.name} plugin does not offer {setup.options.get('device_type', setup.chip.id)}"
    if provider is OPENVINO and setup.chip.vendor != "intel":
        return Obstacle(f"{reason}: it accepts only Intel's processors", "use --provider openvino-native")
    return Obstacle(reason, provider.libraries_fix)


def _diagnosed(provider: Provider, cause: str) -> DeviceError:
    if missing := installed.missing_libraries(provider):
        fix = "install NVIDIA's driver" if "libcuda.so.1" in missing else provider.libraries_fix
        _unloadable[provider.ort_name] = str(Obstacle(f"{provider.ort_name} cannot find {', '.join(missing)}", fix))
        return DeviceError(_unloadable[provider.ort_name])
    if re.search(r"dropped|load library|LoadLibrary|cannot open shared|No supported adapters", cause):
        return DeviceError(str(Obstacle(cause, provider.libraries_fix)))
    return DeviceError(cause)


def _cause(error: Exception) -> str:
    """OpenVINO puts a template's signature and a line for each stack frame before the point."""
    text = re.sub(r"\[with .*?\] |Exception from \S+:\d+:", "", str(error))
    return plain_message(Exception(text)).rstrip(".")


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    if not changes:
        yield
        return

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    with _changing_environment:
        before = {name: os.environ.get(name) for name in changes}
        apply(changes)
        try:
            yield
        finally:
            apply(before)
