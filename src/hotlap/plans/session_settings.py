"""A plan under the arguments of an InferenceSession: each is honoured, or refused by name."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from hotlap.backends import onnxruntime
from hotlap.backends.onnxruntime_session import plain_message
from hotlap.backends.providers import installed
from hotlap.backends.providers.provider import CPU_PROVIDER
from hotlap.backends.providers.table import CPU, provider_named
from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest
from hotlap.backends.session_request import SessionRequest
from hotlap.backends.threads import thread_count
from hotlap.errors import DeviceError, InputError
from hotlap.model.signature import Signature
from hotlap.plans.metadata import source_facts
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.plans.session import provider_for
from hotlap.system.runtimes import import_runtime

_LOGGING = {"log_severity_level", "log_verbosity_level", "logid", "profile_file_prefix"}
_IDLE = {*_LOGGING, "inter_op_num_threads"}
"""They change neither speed nor answers. The last matters only to parallel execution."""
_MEMORY = {"enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"}
"""Another backend has none of these to switch off, except in the parts that it leaves to ONNX Runtime."""
# ONNX Runtime cannot list the entries of a SessionOptions, so it is asked for each that can matter on the CPU.
_ENTRIES = {
    "session": "disable_prepacking use_env_allocators set_denormal_as_zero force_spinning_stop dynamic_block_base "
    "intra_op.allow_spinning inter_op.allow_spinning intra_op.spin_duration_us intra_op.spin_backoff_max "
    "intra_op_thread_affinities disable_quant_qdq disable_double_qdq_remover enable_quant_qdq_cleanup qdqisint8allowed "
    "x64quantprecision qdq_matmulnbits_accuracy_level disable_cpu_ep_fallback record_ep_graph_assignment_info "
    "strict_shape_type_inference disable_aot_function_inlining use_device_allocator_for_initializers "
    "collect_node_memory_stats_to_file graph_optimizations_loop_level kernel_dispatch_policy max_shape_override",
    "optimization": "enable_gelu_approximation enable_cast_chain_elimination disable_specified_optimizers",
    "mlas": "enable_gemm_fastmath_arm64_bfloat16 disable_kleidiai use_lut_gemm",
    "ep": "context_enable",
}


def open_as_asked(plan: Plan, request: DeviceRequest, open_with: Callable[[DeviceRequest], Model]) -> Model:
    if not (asked := request.session):
        return open_with(request)
    winner = plan.routes[0].recipe
    if plan.kind == "onnx" and len(plan.routes) == 1 and winner.backend == onnxruntime.NAME:
        # The source alone, which any arguments can run.
        return honoured(open_with(request if asked.providers is None else replace(request, device="cpu")))
    request = replace(request, session=with_copied_options(asked, plan.signature, plan))
    return on_first_provider(request, open_with, winner)


def on_first_provider(
    request: DeviceRequest, open_with: Callable[[DeviceRequest], Model], winner: Recipe | None = None
) -> Model:
    """`providers` as a choice of device: the winner's if it is listed, and then the first that works."""
    asked = request.session
    if not asked or asked.providers is None:
        return honoured(open_with(request))
    listed = dict(asked.providers)
    if asked.falls_back or not listed:
        listed.setdefault(CPU_PROVIDER, {})
    own, reasons = provider_for(winner) if winner else None, dict[str, str]()
    for name in sorted(listed, key=lambda name: name != own):
        if provider_named(name) is CPU:
            attempt = replace(request, device="cpu", session=replace(asked, providers={name: listed[name]}))
        elif name == own or installed.form_of(provider_named(name)):
            provider = winner.options.get("provider", name) if winner and name == own else name
            attempt = replace(request, provider=provider, options=listed[name], session=replace(asked, providers=None))
        else:
            reasons[name] = onnxruntime.NOT_INSTALLED
            continue
        try:
            model = open_with(attempt)
        except DeviceError as error:
            reasons[name] = str(error).rstrip(".")
            continue
        for ahead in list(listed)[: list(listed).index(name)]:
            is_there = installed.form_of(provider_named(ahead))
            reasons.setdefault(ahead, f"the plan was tuned for {name}" if is_there else onnxruntime.NOT_INSTALLED)
        if reasons:
            model.report["fallbacks"] = [*onnxruntime.passed_over(reasons), *model.report.get("fallbacks", [])]
        return honoured(model)
    raise onnxruntime.none_usable(reasons)


def with_copied_options(asked: SessionRequest, signature: Signature, plan: Plan | None = None) -> SessionRequest:
    """For a model of several sessions. Refuses options that describe one graph, which a rewrite may have changed."""
    if asked.options is None:
        return asked

    def refuse(what: str) -> NoReturn:
        raise InputError(
            f"{what} is for one plain session, and this model has several routes. "
            "Load the ONNX file with sess_options and no device."
        )

    if asked.has_providers:
        refuse("sess_options.add_provider")
    if "optimized_model_filepath" in asked.fields:
        refuse("sess_options.optimized_model_filepath")
    axes = sorted({axis for spec in signature.inputs for axis in spec.shape or () if isinstance(axis, str)})
    try:
        asked = asked if asked.holder else asked.copied(axes)
    except Exception as error:
        refuse(f"A setting of sess_options ({plain_message(error)})")
    shape = asked.holder.get_inputs()[0].shape
    if fixed := [axis for axis, size in zip(axes, shape, strict=True) if size != axis]:
        refuse(f"sess_options.add_free_dimension_override_by_name('{fixed[0]}')")
    if plan and (name := _replaced_initializer(asked, plan)):
        refuse(f"sess_options.add_initializer('{name}')")
    return asked


def _replaced_initializer(asked: SessionRequest, plan: Plan) -> str | None:
    """Options cannot list theirs, but they refuse a second of one name."""
    options = asked.holder._sess.session_options
    value = import_runtime("onnxruntime").OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    for name in dict.fromkeys(source_facts(plan).initializers):
        try:
            options.add_initializer(name, value)
        except Exception:
            return name
    return None


def _entries(asked: SessionRequest) -> list[str]:
    found = []
    for key in (f"{group}.{name}" for group, names in _ENTRIES.items() for name in names.split()):
        with contextlib.suppress(RuntimeError):
            if asked.options is not None and asked.options.get_session_config_entry(key):
                found.append(key)
    return found


def honoured(model: Model) -> Model:
    """The model, once it is known to do what was asked. Its report keeps only the figures that still hold."""
    router, report = model._router, model.report
    if not (asked := router.request.session):
        return model
    recipe, has_session = router.plan.routes[0].recipe, router.start().session is not None
    keywords = [name for name, value in asked.keywords.items() if value]
    settings = [f"sess_options.{name}" for name in sorted(asked.fields.keys() - _IDLE - _MEMORY)]
    settings += [f"the config entry {key}" for key in _entries(asked)] + keywords
    settings += [f"the provider option {key}" for options in (asked.providers or {}).values() for key in options]
    refused = [] if has_session else list(settings)
    if has_session and recipe.backend != onnxruntime.NAME:  # hotlap profiles a device as it loads, to see what it runs
        refused = [*keywords, *["sess_options.enable_profiling"] * ("enable_profiling" in asked.fields)]
    if asked.threads and not backend_of(recipe).takes_threads:
        refused.append("threads" + " (use torch.set_num_threads)" * (recipe.backend == "pytorch"))
    if refused:
        raise InputError(
            f"This model runs '{recipe.name}', which cannot honour {' or '.join(refused)}. "
            "Leave that out, or load the source."
        )
    if asked.falls_back:
        model.enable_fallback()
    slowing = [f"sess_options.{name}" for name in sorted(asked.fields.keys() & _MEMORY) if has_session]
    if asked.threads and asked.threads != thread_count(recipe.options):
        slowing.append(f"threads={asked.threads}")
    if recipe.backend == onnxruntime.NAME and (provider := model.get_providers()[0]) != CPU_PROVIDER:
        settings.append(provider)
    if (slowing or settings) and report.get("speedup") is not None:
        _withdraw(report, [*settings, *slowing], keeps_error=not settings)
    return model


def _withdraw(report: dict[str, Any], causes: list[str], keeps_error: bool) -> None:
    figures = {"speedup", "speedup_interval", "latency_ms", "memory_bytes", "energy_joules"}
    figures |= set() if keeps_error else {"error", "needed_tolerance"}
    report |= dict.fromkeys(figures & report.keys())
    if isinstance(winner := report.get("winner"), dict):
        report["winner"] = winner | dict.fromkeys(figures & winner.keys())
    what = "speed was" if keeps_error else "speed and error were"
    report["notes"] = [*report.get("notes", []), f"Its {what} not measured with {', '.join(causes)}."]
