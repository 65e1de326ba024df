"""`hotlap.inspect`."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import onnx
from onnx.inliner import inline_local_functions

from hotlap.analysis.flops import Step, count_flops, inferred_steps
from hotlap.analysis.process import CandidateProcess
from hotlap.analysis.profiling import Profiler
from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest, device_request
from hotlap.errors import DeviceError, HotlapError, InputError, brief
from hotlap.model.dataflow import all_nodes, subgraphs
from hotlap.model.generate import ShapeRequest
from hotlap.model.onnx_file import OnnxFile, read_graph, read_onnx
from hotlap.model.samples import check_batch
from hotlap.model.signature import Feed, Signature, numpy_dtype, shapes_of
from hotlap.plans.plan import Plan
from hotlap.report import destinations
from hotlap.sources.kinds import open_source
from hotlap.sources.source import InputRequest, Source
from hotlap.system.settings import StrPath
from hotlap.system.worker import Worker, WorkerError

if TYPE_CHECKING:
    from hotlap.sources.module.source import ModuleSource

_PLAIN_DOMAINS = ("", "ai.onnx")
_MOST_BYTES_FOR_NATIVE = 1 << 30
"""Finding what native takes writes a few copies of the weights."""


def inspect(
    model: Any,
    samples: Any = None,
    *,
    profile: bool = False,
    html: StrPath | None = None,
    device: str | None = None,
    shapes: ShapeRequest | None = None,
    batch: int | None = None,
    columns: str | Sequence[str] | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
    allow_code: bool = False,
    provider: str | None = None,
    options: dict[str, Any] | None = None,
    memory: str | int | None = None,
    vai_config: StrPath | None = None,
    cache_path: StrPath | None = None,
    compile_cache: bool | None = None,
    cache_dir: StrPath | None = None,
) -> dict[str, Any]:
    """Describe a model as `hotlap inspect --json` does. Placement is shown if a device is named, or with `profile`."""
    request = device_request(locals())
    check_batch(batch)
    page = None if html is None else destinations.check(html, ".html")
    named = open_source(model, weights, allow_pickle).fetched(request)
    placed = bool(device or provider or options or profile)
    report: dict[str, Any] = {"model": named.name, "kind": "plan" if named.plan else named.kind, "notes": []}
    feed = None
    try:
        inputs = InputRequest(samples, shapes, batch, to_inputs=to_inputs, columns=columns, count=1)
        calls = named.read_calls(replace(inputs, most=1) if named.takes_as_raw(inputs) else inputs)
        feed, report["notes"] = calls.feeds[0], list(calls.notes)
    except InputError as error:
        if profile or samples is not None or shapes or batch or (placed and named.kind == "module"):
            raise
        report["notes"].append(f"FLOPs were not estimated. {error}")
    report["shapes"] = None if feed is None else {name: list(shape) for name, shape in shapes_of(feed).items()}
    report |= {"inputs": [], "outputs": [], "opset": None, "parameters": None, "operators": {}, "flops": None}
    if named.signature:
        report |= {part: named.signature.to_json()[part] for part in ("inputs", "outputs")}
    if kept := named.preprocessing:
        report["preprocessing"] = {
            key: getattr(kept, key) for key in ("kind", "pairs", "columns", "classes", "most_tokens")
        }
    if named.graph:
        report |= _graph_facts(named.graph, feed, report["notes"])
        report |= _native_facts(named.graph, feed, report["file_bytes"], profile)
    if named.plan and named.plan.report.get("tuned", True):
        report["plan"] = _plan_facts(named.plan)
    if named.kind == "module":
        report |= _module_facts(cast("ModuleSource", named), feed, request, profile)
    if placed:
        report |= _device_facts(named, feed, request, profile, report["notes"])
    if times := report.get("profile"):
        total = sum(entry["microseconds"] for entry in times) or 1
        ranked = sorted(times, key=lambda entry: -entry["microseconds"])
        report["profile"] = [{**entry, "share": entry["microseconds"] / total} for entry in ranked]
    if page:
        from hotlap.report.page.inspection import inspection_page

        destinations.write(page, inspection_page(report))
    return report


def _graph_facts(source: OnnxFile, feed: Feed | None, notes: list[str]) -> dict[str, Any]:
    proto = read_graph(source.path)
    opsets = {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}
    proto = inline_local_functions(proto) if proto.functions else proto
    by_type = Counter[str]()
    for tensor in _weights(proto.graph):
        element = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
        by_type[numpy_dtype(element).name] += math.prod(tensor.dims)
    operators = Counter(
        node.op_type if node.domain in _PLAIN_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in all_nodes(proto.graph.node)
    )
    facts = {
        "opset": source.opset or None,
        "opsets": opsets,
        "ir_version": source.ir_version,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip() or None,
        "file_bytes": sum(file.stat().st_size for file in source.files),
        "parameters": by_type.total(),
        "parameters_by_type": dict(by_type.most_common()),
        "operators": dict(operators.most_common()),
    }
    return facts if feed is None else facts | _flops(source, proto, feed, notes)


def _native_facts(source: OnnxFile, feed: Feed | None, file_bytes: int, may_take_long: bool) -> dict[str, Any]:
    if feed is None:
        reason = "it needs inputs. Give --shape or --samples"
    elif file_bytes > _MOST_BYTES_FOR_NATIVE and not may_take_long:
        reason = "the model is over 1 GiB. Add --profile to look all the same"
    else:
        try:
            with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
                arguments = (source.path, Path(scratch))
                return {"native": _in_profiler(source.path.name, source.signature, feed, "native", *arguments)}
        except (HotlapError, OSError) as error:
            reason = str(error).rstrip(".")
    return {"native": {"whole": None, "stretches": None, "takes": {}, "leaves": [], "reason": reason}}


def _weights(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Constants other than scalars, shapes, indices, masks and text."""
    graphs = [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]
    constants = [node for node in all_nodes(graph.node) if node.op_type == "Constant" and node.attribute]
    tensors = [tensor for each in graphs for tensor in each.initializer] + [node.attribute[0].t for node in constants]
    tensors += [sparse.values for sparse in graph.sparse_initializer]
    bookkeeping = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL, onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED)
    return (tensor for tensor in tensors if tensor.dims and tensor.data_type not in bookkeeping)


def _flops(source: OnnxFile, proto: onnx.ModelProto, feed: Feed, notes: list[str]) -> dict[str, Any]:
    steps, unknown = inferred_steps(proto, shapes_of(feed))
    if unknown:  # their shapes depend on values, or they lie in a loop or a branch: one run tells
        nodes = {node.name: node for node in all_nodes(proto.graph.node)}
        try:
            ran = _in_profiler(source.path.name, source.signature, feed, "shapes", source.path)
        except HotlapError as error:
            notes.append(str(error))
        else:
            steps, unknown = [Step(kind, inputs, output, nodes.get(name)) for name, kind, inputs, output in ran], 0
    flops, uncounted = count_flops(steps)
    if missed := unknown + uncounted:
        notes.append(f"The FLOPs leave out {missed} product(s) whose shapes are not known.")
    return {"flops": flops.total() if flops or not missed else None, "flops_by_operator": dict(flops.most_common())}


def _in_profiler(label: str, signature: Signature, feed: Feed, method: str, *arguments: Any) -> Any:
    feed = {name: value for name, value in feed.items() if name in signature.input_names}
    try:
        with Worker().host(Profiler, signature, feed) as worker:
            return worker.call(method, *arguments)
    except WorkerError as error:
        if isinstance(error.cause, HotlapError):
            raise error.cause from None
        raise InputError(f"{label} could not be run ({brief(error, 200)}). Give --shape or --samples.") from error


def _plan_facts(plan: Plan) -> dict[str, Any]:
    recipe, evidence = plan.routes[0].recipe, {key: value for key, value in plan.report.items() if key != "machine"}
    return {
        "recipe": recipe.name,
        "backend": recipe.backend,
        "device": recipe.device,
        "rewrites": [step["name"].rpartition(".")[2] for step in recipe.rewrites],
        "options": {key: value for key, value in recipe.options.items() if key != "files"},
        "routes": [
            {"recipe": route.recipe.name, "device": route.recipe.device, "shapes": route.buckets}
            for route in plan.routes
        ],
        "evidence": {"fast_route_sizes": plan.routes[0].size_limits(), **evidence},
        "machine": plan.machine,
    }


def _module_facts(model: "ModuleSource", feed: Feed | None, request: DeviceRequest, profile: bool) -> dict[str, Any]:
    from hotlap.analysis.module_facts import facts_from_a_call, static_facts

    try:
        called = {} if feed is None else facts_from_a_call(model, feed, request, profile)
    except HotlapError:
        raise
    except Exception as error:
        raise InputError(f"{model.name} fails on its first input: {brief(error)}") from error
    return static_facts(model) | called


def _device_facts(
    model: Source, feed: Feed | None, request: DeviceRequest, profile: bool, notes: list[str]
) -> dict[str, Any]:
    feeds = [] if feed is None else [feed]
    with CandidateProcess(model.name, model.opener(request, feeds), model.in_process) as running:
        facts = running.call("facts")
    notes += dict.fromkeys(facts["notes"])
    where = {**facts.get("device_facts", {}), "device": facts["device"]}
    if not profile or feed is None or "routes" not in facts:
        return where
    build = model.build_for(feeds, facts)
    if backend_of(build.recipe).profile:
        is_onnx = build.path.suffix not in (".xml", ".json") or not model.plan
        signature = read_onnx(build.path).signature if is_onnx else cast(Plan, model.plan).signature
        return {**where, "profile": _in_profiler(model.name, signature, feed, "times", build)}
    if not (times := (where.get("placement") or {}).get("operator_times")):
        raise DeviceError(
            f"'{build.recipe.name}' gives no times by operator. Leave out --profile, or use --device cpu."
        )
    return {**where, "profile": times}
