"""Running a model over a file of samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.model.samples import Samples, read_samples
from hotlap.plans.load import open_model


@dataclass(frozen=True)
class BatchRun:
    samples: Samples
    output_names: list[str]
    outputs: list[list[Any]]
    device: str
    report: dict[str, Any]


def run_samples(model: Any, samples: Path, batch: int | None, request: DeviceRequest) -> BatchRun:
    loaded = open_model(model, samples, request)
    calls = read_samples(samples, loaded._signature, batch=batch)
    outputs = []
    for index, feed in enumerate(calls.feeds):
        try:
            outputs.append(loaded.run(None, feed))
        except InputError as error:
            raise InputError(f"Sample {index}: {error}") from error
    return BatchRun(calls, loaded._signature.output_names, outputs, loaded.report["device"], loaded.report)
