"""NNCF's static int8."""

from hotlap.rewrites.job import Job
from hotlap.system.runtimes import import_runtime

_MOST_SAMPLES = 32


def apply(job: Job, transformer: bool, narrow: bool) -> None:
    ov, nncf = import_runtime("openvino"), import_runtime("nncf")
    model = ov.Core().read_model(str(job.model))
    used = {name for port in model.inputs for name in port.get_names()}
    feeds = [{name: value for name, value in feed.items() if name in used} for feed in job.calibration(_MOST_SAMPLES)]
    # The overflow fix gives the first layer 7-bit weights, which only a CPU with no int8 dot product needs.
    fix = nncf.OverflowFix.FIRST_LAYER if narrow else nncf.OverflowFix.DISABLE
    quantized = nncf.quantize(
        model,
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )
    ov.save_model(quantized, str(job.folder / "model.xml"), compress_to_fp16=False)
