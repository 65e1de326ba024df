"""An untuned ONNX file on the best device that works, and that gives the CPU's answers."""

from dataclasses import replace
from typing import Any

from hotlap.backends import onnxruntime
from hotlap.backends.interface import Runner, Target
from hotlap.backends.providers import backend
from hotlap.backends.providers.selection import ProviderDevice, first_working, log_once
from hotlap.backends.providers.table import CPU
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.model.onnx_file import OnnxFile
from hotlap.plans.device_check import DeviceCheck


def place(source: OnnxFile, samples: Any, request: DeviceRequest) -> tuple[Recipe, Runner]:
    """The recipe that describes where the model ended up, and the model there."""
    choice, target = request.choice, Target(source.path, source.signature, request=request)
    check = DeviceCheck(source, samples, target)

    def attempt(pairing: ProviderDevice) -> tuple[Recipe, Runner]:
        if pairing.provider is CPU and not choice.options:
            notes = ["The CPU cannot enforce a memory limit, so none was set."] if choice.memory else []
            run = onnxruntime.build(target, onnxruntime.BASELINE).run
            return onnxruntime.BASELINE, Runner(run, {"device": "cpu", "provider": CPU.name, "device_notes": notes})
        try:
            runner = backend.open_on(pairing, target, choice, next(iter(check.feeds), None))
        except DeviceError:
            check.blame_the_model()
            raise
        if request.verify and pairing.provider is not CPU:
            runner = check.checked(runner, pairing)
        return backend.recipe_for(pairing, choice), runner

    (recipe, runner), fallbacks = first_working(choice, attempt)
    for note in runner.details["device_notes"]:
        log_once(note)
    return recipe, replace(runner, details={**runner.details, "fallbacks": [vars(entry) for entry in fallbacks]})
