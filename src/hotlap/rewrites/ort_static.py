"""ONNX Runtime's own static int8: weights per channel, and unsigned activations with calibrated ranges."""

from collections.abc import Collection

from hotlap.model.signature import Feed
from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job
from hotlap.rewrites.layers import find_layers, units_of
from hotlap.system.runtimes import import_runtime

_MOST_SAMPLES = 32


class _Reader:
    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def apply(job: Job, narrow: bool, modes: Collection[str] = ()) -> None:
    """`modes` names the units that stay in float."""
    units = units_of(find_layers(graphs.load(job.model), graphs.never_int8(job.model))) if modes else []
    keep = sorted(layer.name for unit in units if unit.name in modes for layer in unit.layers)
    quantization = import_runtime("onnxruntime.quantization")
    quantization.quantize_static(
        job.model,
        job.folder / graphs.MODEL_FILE,
        _Reader(job.calibration(_MOST_SAMPLES)),
        per_channel=True,
        reduce_range=narrow,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=[*graphs.protected_nodes(job.model), *keep],
        use_external_data_format=True,
    )
    if keep:
        job.remarks["layers"] = {"fp32": keep}
