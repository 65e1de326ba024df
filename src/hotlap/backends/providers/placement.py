"""Which nodes ran where, and whether the device took a real share of the work."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotlap.backends.providers.provider import CPU_PROVIDER, NoRealShare

# Below this share of the model's work, no device could make it more than 1.1 times as fast.
LEAST_SHARE = 0.1
_RUNS, _ENOUGH_S = 6, 2.0

_COPIES = frozenset({"MemcpyToHost", "MemcpyFromHost"})
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})  # their time is their bodies', which are listed too
_BOOKKEEPING = frozenset(
    {"Identity", "Cast", "CastLike", "Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Constant"}
    | {"ConstantOfShape", "Dropout", "QuantizeLinear", "DequantizeLinear"}
)
# What providers leave on the CPU on purpose, to work out shapes.
_SHAPE_ARITHMETIC = _BOOKKEEPING | {
    *("Gather", "Concat", "Slice", "Split", "Range", "Expand", "Equal", "Where"),
    *("Add", "Sub", "Mul", "Div"),
}
_PRODUCTS = ("Conv", "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Attention", "Einsum")


@dataclass(frozen=True)
class Kernel:
    """One node's time in one run."""

    name: str
    operator: str
    provider: str
    microseconds: float


@dataclass
class Placement:
    operators: dict[str, Counter[str]] = field(default_factory=dict)
    """The operators of each provider. A compiled partition is one operator where the runtime will not say more."""
    nodes: dict[str, int] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    named_on_cpu: set[str] = field(default_factory=set)

    @property
    def on_cpu(self) -> Counter[str]:
        return self.operators.get(CPU_PROVIDER, Counter())

    def to_json(self, provider: str) -> dict[str, Any]:
        times: dict[str, float] = defaultdict(float)
        groups: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
        for kernel in self.kernels:
            times[kernel.provider] += kernel.microseconds
            groups[kernel.operator, kernel.provider].append(kernel)
        total = sum(times.values())
        return {
            "providers": [
                {"name": name, "nodes": count, "time_share": round(times[name] / total, 4) if total else None}
                for name, count in sorted(self.nodes.items(), key=lambda entry: entry[0] == CPU_PROVIDER)
                if count
            ],
            "fell_back": {} if provider == CPU_PROVIDER else dict(self.on_cpu.most_common()),
            "operator_times": [
                {
                    "operator": operator,
                    "provider": name,
                    "count": len({kernel.name for kernel in group}),
                    "microseconds": sum(kernel.microseconds for kernel in group),
                }
                for (operator, name), group in groups.items()
            ],
        }


def profile(session: Any, run: Callable[[], object]) -> list[Kernel]:
    """Run a session that was created with profiling on, end the profiling, and return its fastest run's kernels."""
    deadline = time.monotonic() + _ENOUGH_S
    try:
        for count in range(_RUNS):  # the first run compiles and allocates
            if count < 2 or time.monotonic() < deadline:
                run()
    finally:
        path = session.end_profiling()
    events = json.loads(Path(path).read_text(encoding="utf-8", errors="replace"), strict=False) if path else []
    # In any other, one node may have waited for a core, and seem to be most of the work.
    runs = [(event["dur"], event["ts"]) for event in events if event.get("name") == "model_run"]
    length, start = min(runs[1:] or runs, default=(math.inf, 0))
    return [
        Kernel(event["name"].removesuffix("_kernel_time"), about["op_name"], about["provider"], event["dur"])
        for event in events
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time")
        if start <= event["ts"] <= start + length
        if (about := event["args"])["op_name"] not in _CONTROL_FLOW
    ]


def placement_of(session: Any, kernels: list[Kernel]) -> Placement:
    """Join the runtime's assignment, which sees inside compiled partitions, with what a profile saw run."""
    ran: dict[str, Counter[str]] = defaultdict(Counter)
    for _name, operator, provider in {(kernel.name, kernel.operator, kernel.provider) for kernel in kernels}:
        if operator not in _COPIES:
            ran[provider][operator] += 1
    assigned: dict[str, Counter[str]] = defaultdict(Counter)
    names = {kernel.name for kernel in kernels if kernel.provider == CPU_PROVIDER}
    for part in getattr(session, "get_provider_graph_assignment_info", list)():  # new in ONNX Runtime 1.24
        nodes = part.get_nodes()
        assigned[part.ep_name].update(node.op_type for node in nodes)
        names.update(node.name for node in nodes if part.ep_name == CPU_PROVIDER)
    # Some versions leave out of the assignment the nodes whose layout they changed.
    operators = {name: max(assigned[name], ran[name], key=Counter.total) for name in {*assigned, *ran}}
    if assigned[CPU_PROVIDER]:
        operators[CPU_PROVIDER] = assigned[CPU_PROVIDER]  # under the model's own names, before the CPU's fusions
    return Placement(operators, {name: counts.total() for name, counts in operators.items()}, kernels, names)


def is_share_in_doubt(placement: Placement, provider: str) -> bool:
    """Judge the provider's share by its operators: raise if it is no real one, and say if only a timing can tell."""
    taken, left = placement.operators.get(provider, Counter()), placement.on_cpu
    if any(placement.nodes.values()) and not placement.nodes.get(provider):
        raise NoRealShare(f"it took none of the model's nodes{_kept(placement)}")
    if taken and taken.keys() <= _BOOKKEEPING and not left.keys() <= _BOOKKEEPING:
        raise NoRealShare(f"it took only {describe(taken)}{_kept(placement)}")
    has_products = any(product in operator for operator in taken for product in _PRODUCTS)
    return bool(left) and not (has_products and left.keys() <= _SHAPE_ARITHMETIC)


def require_measured_share(placement: Placement, on_cpu_alone: list[Kernel]) -> None:
    """The time spent on a device cannot tell its share, since a fast device spends little on much.

    So the measure is how much of a CPU-only run's time belongs to the nodes that left the CPU.
    """
    if (share := _share_moved(placement, on_cpu_alone)) < LEAST_SHARE:
        raise NoRealShare(f"it took only {share:.1%} of the model's work{_kept(placement)}")


def _kept(placement: Placement) -> str:
    return f"; the CPU kept {describe(placement.on_cpu)}" if placement.on_cpu else ""


def _share_moved(placement: Placement, on_cpu_alone: list[Kernel]) -> float:
    total = sum(kernel.microseconds for kernel in on_cpu_alone)
    if not total:
        return 1.0
    stayed = 0.0
    for operator, count in placement.on_cpu.items():
        times: dict[str, float] = defaultdict(float)
        for kernel in on_cpu_alone:
            if kernel.operator == operator:
                times[kernel.name] += kernel.microseconds
        matched = [times.pop(name) for name in placement.named_on_cpu & times.keys()]
        # Nodes that have no name to match count as average ones of their kind.
        unmatched = min(max(count - len(matched), 0), len(times))
        stayed += sum(matched) + (sum(times.values()) * unmatched / len(times) if unmatched else 0)
    return max(0.0, 1 - stayed / total)


def describe(operators: Counter[str], most: int = 6) -> str:
    listed = ", ".join(f"{count} {operator}" for operator, count in operators.most_common(most))
    return listed + (f" and {len(operators) - most} more kinds" if len(operators) > most else "")
