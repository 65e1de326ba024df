"""The `openvino` package itself on a chosen chip, under the same rules as a provider."""

from pathlib import Path
from typing import Any

from hotlap.backends import openvino
from hotlap.backends.interface import Runner, Target
from hotlap.backends.providers import intel
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.compile_cache import Built, with_compile_cache
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.provider import Obstacle, Setup
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError, InputError, brief
from hotlap.system.runtimes import import_runtime


def open_native(target: Target, pairing: ProviderDevice, choice: DeviceChoice) -> Runner:
    """OpenVINO runs a whole model on the named device or refuses it, so nothing can fall back."""
    setup, core = configure(pairing, choice), import_runtime("openvino").Core()
    device, own_name = setup.options["device_type"], intel.device_name(pairing.chip)
    if unknown := sorted({*setup.options, *setup.session_config} - {"device_type", "load_config"}):
        raise InputError(f"OpenVINO has no option {', '.join(unknown)}. Its properties are upper case: NUM_STREAMS=2.")
    specs = target.signature.inputs + target.signature.outputs
    if odd := [spec for spec in specs if not (spec.type.startswith("tensor") and spec.dtype.kind in "fiub")]:
        raise DeviceError(f"OpenVINO takes only tensors of numbers, and '{odd[0].name}' is {odd[0].type}")
    # Listing the devices wakes every driver, which the CPU can do without.
    if own_name != "CPU" and own_name not in {name.removesuffix(".0") for name in core.available_devices}:
        raise DeviceError(str(Obstacle(f"OpenVINO does not list {own_name}", intel.DRIVER_FIX)))
    defaults = openvino.properties(Recipe("", openvino.NAME), target.request) if device == "CPU" else {}

    def build(sent: Setup, _folder: Path | None, _record: object) -> Built[Runner]:
        try:
            model = core.read_model(str(target.path))
            if shapes := target.shapes:
                model.reshape({name: list(shapes[name]) for name in _used_inputs(model, shapes)})
            compiled = core.compile_model(model, device, {**defaults, **intel.properties(sent)})
            run = openvino.compiled_run(compiled, target.signature)
        except Exception as error:
            lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
            raise DeviceError(f"OpenVINO could not compile the model: {brief(Exception(' '.join(lines)))}") from error
        nodes = sum(op.get_type_name() not in ("Parameter", "Constant", "Result") for op in model.get_ops())
        everything = {"name": pairing.provider.ort_name, "nodes": nodes, "time_share": 1.0}
        placement = {"providers": [everything], "fell_back": {}, "operator_times": []}
        return Built(Runner(run, {"placement": placement}), {})

    runner, report = with_compile_cache(pairing, setup, target, choice, build)
    return Runner(runner.run, {**report, **runner.details})


def _used_inputs(model: Any, names: Any) -> list[str]:
    """OpenVINO drops inputs that nothing reads."""
    return [name for name in names if any(name in port.get_names() for port in model.inputs)]
