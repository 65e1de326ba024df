"""`hotlap.load(module, samples)`: the drop-in with no search."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hotlap.backends.pytorch.options import Options
from hotlap.backends.request import DeviceRequest
from hotlap.errors import CheckError, DeviceError, brief
from hotlap.measure.exports import export_tolerance, judge_within
from hotlap.model.pytorch.checking import judge_answers
from hotlap.model.pytorch.inputs import read_inputs
from hotlap.model.pytorch.interface import Tensors
from hotlap.model.pytorch.loading import Opened
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.signature import Feed
from hotlap.plans.carried_code import record_as_own
from hotlap.plans.device_check import MOST_SAMPLES
from hotlap.plans.module.eager import KIND, ONNX_FILE
from hotlap.plans.module.model import TunedModule
from hotlap.plans.module.opening import as_it_is
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route
from hotlap.plans.untuned import open_untuned
from hotlap.sources.module.staging import ExportedModule, stage

log = logging.getLogger("hotlap")


def open_untuned_module(
    opened: Opened, samples: Any, request: DeviceRequest, to_inputs: Callable[[Any], Any] | None = None
) -> TunedModule:
    """The module's export on the best device that works, or eager mode if no export passes."""
    given = read_inputs(opened, samples, to_inputs=to_inputs)
    staged = stage(opened, given.calls, request, check_all=True, one_shape=True)
    staged.notes.extend(given.notes)
    eager = Route(Options(staged.device).recipe(), staged.source_model)
    report = {"model": staged.name, "device": eager.recipe.device, "tuned": False, "notes": staged.notes}
    plan = Plan(staged.folder, staged.signature, [eager], KIND, staged.files, this_machine(), report=report)
    plan = replace(plan, extra=staged.plan_extra(), readers=opened.readers)
    try:
        result = _exported(staged, plan, request)
    except (CheckError, DeviceError) as error:
        if staged.device == "cpu" and not request.allows_cpu:
            raise DeviceError(f"{staged.name} cannot run on {request.choice}. {error}") from error
        notes = [*staged.notes, f"{staged.name} stays in eager mode. {error}"]
        result = as_it_is(replace(plan, report={**report, "notes": notes}), request, staged.live)
    for note in result.report["notes"]:
        log.warning(note)
    return result


def _exported(staged: ExportedModule, eager: Plan, request: DeviceRequest) -> TunedModule:
    if not staged.onnx:
        raise CheckError(staged.no_onnx)
    profile, signature = staged.profile, eager.signature
    if profile.writes_inputs:
        raise CheckError("No export can write into its input.")

    def feed(inputs: Tensors) -> Feed:
        return dict(zip(signature.input_names, map(to_array, inputs), strict=True))

    def run(inputs: Tensors) -> list[Any]:
        return runner.run(signature.output_names, feed(inputs), None)

    others = [*(case.inputs for case in (*profile.probes, *profile.samples[1:])), *profile.unkept]
    untuned = open_untuned(staged.onnx, request, [*map(feed, [profile.samples[0].inputs, *others][:MOST_SAMPLES])])
    route, runner = untuned._router.plan.routes[0], untuned._router.start()
    if route.recipe.device == "cpu" and staged.device != "cpu":
        raise DeviceError("ONNX Runtime cannot use the module's GPU.")
    # The export was checked against eager mode on the CPU with optimisation off, which is not how it now runs.
    if untuned.report.get("lower_precision"):
        measured = untuned.report.get("error")  # from the device's own check, which allows for rounding and near ties
    else:
        try:
            measured, fault = judge_answers(profile, run, judge_within(export_tolerance(profile)))
        except Exception as error:
            raise CheckError(f"Its export fails on {route.recipe.device}: {brief(error)}") from error
        if fault:
            raise CheckError(f"Its export is wrong on {route.recipe.device}: {fault}.")
    report = {**untuned.report, **eager.report, "device": route.recipe.device, "error": measured}
    plan = replace(eager, routes=[replace(route, model=ONNX_FILE), *eager.routes], report=report)
    return TunedModule(record_as_own(plan), request, profile.interface, lambda: staged.live, runner)
