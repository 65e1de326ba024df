"""NNCF's int8 weights. OpenVINO then quantises the activations beside them at run time, in groups."""

from hotlap.rewrites.job import Job
from hotlap.system.runtimes import import_runtime


def apply(job: Job) -> None:
    ov, nncf = import_runtime("openvino"), import_runtime("nncf")
    model = nncf.compress_weights(ov.Core().read_model(str(job.model)), mode=nncf.CompressWeightsMode.INT8_ASYM)
    ov.save_model(model, str(job.folder / "model.xml"), compress_to_fp16=False)
