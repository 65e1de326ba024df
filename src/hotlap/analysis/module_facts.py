"""What `inspect` says of a PyTorch module."""

from collections import Counter
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from hotlap.backends.request import DeviceRequest
from hotlap.model.pytorch.tensors import dtype_name
from hotlap.model.signature import Feed
from hotlap.sources.module.source import ModuleSource


def static_facts(model: ModuleSource) -> dict[str, Any]:
    module, by_type = model.opened.module, Counter[str]()
    for parameter in module.parameters():
        by_type[dtype_name(parameter)] += parameter.numel()
    if isinstance(module, torch.fx.GraphModule):
        operators = Counter(str(node.target) for node in module.graph.nodes if node.op == "call_function")
    else:
        operators = Counter(type(part).__name__ for part in module.modules() if not any(part.children()))
    return {
        "parameters": by_type.total(),
        "parameters_by_type": dict(by_type.most_common()),
        "parameter_bytes": sum(parameter.nbytes for parameter in module.parameters()),
        "operators": dict(operators.most_common()),
    }


def facts_from_a_call(model: ModuleSource, feed: Feed, request: DeviceRequest, profile: bool) -> dict[str, Any]:
    def described(name: str, array: Any) -> dict[str, Any]:
        return {"name": name, "type": f"tensor({array.dtype.name})", "shape": list(array.shape)}

    candidate = model.eager(model.eager_device(request) or "cpu")
    outputs = candidate.answer(feed)
    function, arguments = candidate.call(feed)
    # Any function mode turns off the transformer layers' fused path, which the counter cannot see into.
    with (
        torch.overrides.BaseTorchFunctionMode(),
        FlopCounterMode(display=False, custom_mapping=_CPU_KERNELS) as counter,
    ):
        function(*arguments)
    flops = {str(operator): count for operator, count in counter.get_flop_counts().get("Global", {}).items()}
    facts = {
        "inputs": [described(name, array) for name, array in feed.items()],
        "outputs": [
            described(*pair)
            for pair in zip(candidate.details["output_names"], outputs, strict=True)
            if pair[0] not in candidate.details["plain_values"]
        ],
        "flops": sum(flops.values()),
        "flops_by_operator": flops,
    }
    if profile:
        function(*arguments)
        with torch.profiler.profile() as profiler:
            function(*arguments)
        on_cpu = candidate.details["device"] == "cpu"
        facts["profile"] = [
            {
                "operator": event.key,
                "count": event.count,
                "microseconds": event.self_cpu_time_total if on_cpu else event.self_device_time_total,
            }
            for event in profiler.key_averages()
            if event.key.startswith("aten::")
        ]
    return facts


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])


def _recurrence(inputs: Any, input_weights: Any, hidden_weights: Any, *_: Any, **__: Any) -> int:
    return 2 * inputs[:-1].numel() * (input_weights.numel() + hidden_weights.numel())


# PyTorch's counter has no formulas for these. Each is given its arguments' shapes.
_CPU_KERNELS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    torch.ops.aten.mkldnn_rnn_layer: _recurrence,
}
