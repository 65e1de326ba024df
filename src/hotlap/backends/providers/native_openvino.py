"""Compiling with the `openvino` package itself on a chosen chip, under the same rules as a provider."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hotlap.backends.providers import intel
from hotlap.backends.providers.compile_cache import Built, with_compile_cache
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.provider import Obstacle, Setup
from hotlap.backends.providers.request import DeviceRequest
from hotlap.backends.providers.routes import Route
from hotlap.errors import DeviceError, InputError, brief


def compile_on(
    core: Any,
    model: Any,
    digest: Callable[[], str],
    route: Route,
    request: DeviceRequest,
    base_properties: Mapping[str, Any] | None = None,
) -> tuple[Any, dict[str, Any]]:
    """The compiled model and its report. OpenVINO runs a whole model on the named device, or refuses it."""
    setup = configure(route, request)
    device = setup.options["device_type"]
    if unknown := sorted({*setup.options, *setup.session_config} - {"device_type", "load_config"}):
        raise InputError(f"OpenVINO has no option {', '.join(unknown)}. Its properties are upper case: NUM_STREAMS=2.")
    if device != "CPU":  # listing devices wakes every driver
        wanted = intel.device_name(route.chip)
        if wanted not in {name.removesuffix(".0") for name in core.available_devices}:
            raise DeviceError(str(Obstacle(f"OpenVINO does not list {wanted}", intel.DRIVER_FIX)))

    def build(setup: Setup, _folder: Path | None, _record: object) -> Built[Any]:
        try:
            return Built(core.compile_model(model, device, {**(base_properties or {}), **intel.properties(setup)}), {})
        except RuntimeError as error:
            lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
            raise DeviceError(f"OpenVINO could not compile the model: {brief(Exception(' '.join(lines)))}") from error

    compiled, report = with_compile_cache(route, setup, digest, request, build)
    nodes = sum(op.get_type_name() not in ("Parameter", "Constant", "Result") for op in model.get_ops())
    everything = {"name": route.provider.ort_name, "nodes": nodes, "time_share": 1.0}
    return compiled, {**report, "placement": {"providers": [everything], "fell_back": {}}}
