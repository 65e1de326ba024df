"""Run a tiny model on one chip through one provider, and check its answer.

It is a program of its own, since a broken driver can crash or hang whatever calls it:
python -m hotlap.backends.providers.trial PROVIDER CHIP_AS_JSON RESULT_FILE
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx

from hotlap.backends.interface import Target
from hotlap.backends.providers import small_models
from hotlap.backends.providers.backend import open_on
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import provider_named
from hotlap.errors import DeviceError, HotlapError, brief
from hotlap.hardware.chips import Chip
from hotlap.model.onnx_file import read_onnx
from hotlap.system.runtimes import import_runtime

PYTORCH = "pytorch"


def main(provider: str, chip_json: str, result_file: str) -> None:
    chip, result = Chip(**json.loads(chip_json)), Path(result_file)
    try:
        precision = _try_pytorch(chip) if provider == PYTORCH else _try_pairing(provider, chip, result.parent)
        outcome = {"lower_precision": precision}
    except Exception as error:
        outcome = {"failure": str(error) if isinstance(error, HotlapError) else brief(error)}
    result.write_text(json.dumps(outcome))


def _try_pairing(provider: str, chip: Chip, folder: Path) -> str | None:
    pairing, choice = ProviderDevice(provider_named(provider), chip), DeviceChoice(compile_cache=False)
    image = small_models.images(1)[0]
    quantised = provider in ("vitisai", "qnn") and chip.kind != "igpu"  # the older of these NPUs run nothing else
    onnx.save(small_models.convolutional(quantised), folder / "trial.onnx")
    target = Target(folder / "trial.onnx", read_onnx(folder / "trial.onnx").signature)
    runner = open_on(pairing, target, choice, {"image": image})
    (output,), report = runner.run(["out"], {"image": image}, None), runner.details
    _check(output, small_models.convolved(image), exact=not (quantised or report["lower_precision"]))
    return report["lower_precision"]


def _try_pytorch(chip: Chip) -> str | None:
    torch = import_runtime("torch")
    if chip.vendor == "apple":
        device, available = "mps", torch.backends.mps.is_available()
    else:
        api = "cuda" if chip.vendor == "nvidia" else "hip"
        device = f"cuda:{chip.ordinals.get(api)}"
        available = getattr(torch.version, api) and api in chip.ordinals and torch.cuda.is_available()
    if not available:
        fix = "install PyTorch's build for this GPU and driver, from https://pytorch.org/get-started/"
        raise DeviceError(f"torch {torch.__version__} cannot use it. Fix: {fix}")
    image = small_models.images(1)[0]
    output = torch.from_numpy(image).to(device)
    for weights in small_models.filters():
        output = torch.conv2d(output, torch.from_numpy(weights).to(device), padding=1).relu()
    _check(output.cpu().numpy(), small_models.convolved(image), exact=False)  # its convolutions use tf32 by default
    return None


def _check(output: np.ndarray, expected: np.ndarray, *, exact: bool) -> None:
    error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
    if not error <= small_models.allowed_error(exact):
        raise DeviceError(f"a tiny model ran, but its answer was off by {error:.2%}. Fix: update the device's driver")


if __name__ == "__main__":
    main(*sys.argv[1:])
