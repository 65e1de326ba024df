"""Run a tiny model on one chip through one provider, and check its answer.

It is a program of its own, since a broken driver can crash or hang whatever calls it:
python -m hotlap.backends.providers.trial PROVIDER CHIP_AS_JSON RESULT_FILE
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hotlap.backends.interface import Target
from hotlap.backends.providers.backend import open_on
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import provider_named
from hotlap.errors import DeviceError, HotlapError, brief
from hotlap.hardware.chips import Chip
from hotlap.model.onnx_file import read_onnx
from hotlap.system.runtimes import import_runtime

PYTORCH = "pytorch"
_CHANNELS, _SIDE = 16, 16
_SCALE = 1 / 32  # a power of two, which every NPU's int8 accepts
_FULL_PRECISION_ERROR, _LOWER_PRECISION_ERROR = 1e-4, 0.05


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
    image, weights, expected = _example()
    quantised = provider in ("vitisai", "qnn") and chip.kind != "igpu"  # the older of these NPUs run nothing else
    onnx.save(_model(weights, quantised), folder / "trial.onnx")
    target = Target(folder / "trial.onnx", read_onnx(folder / "trial.onnx").signature)
    runner = open_on(pairing, target, choice, {"image": image})
    (output,), report = runner.run(["out"], {"image": image}, None), runner.details
    _check(output, expected, exact=not (quantised or report["lower_precision"]))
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
    image, weights, expected = _example()
    output = torch.conv2d(torch.from_numpy(image).to(device), torch.from_numpy(weights).to(device), padding=1).relu()
    _check(output.cpu().numpy(), expected, exact=False)  # its convolutions use tf32 by default
    return None


def _example() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An image, 3×3 weights that int8 holds exactly, and their convolution's positive part."""
    rng = np.random.default_rng(0)
    image = rng.uniform(-1, 1, (1, _CHANNELS, _SIDE, _SIDE)).astype(np.float32)
    weights = (rng.integers(-6, 7, (_CHANNELS, _CHANNELS, 3, 3)) * _SCALE).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image[0], ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
    return image, weights, np.einsum("chwij,ocij->ohw", windows, weights.astype(np.float64)).clip(0)[None]


def _model(weights: np.ndarray, quantised: bool) -> onnx.ModelProto:
    def node(operator: str, inputs: str, output: str, **attributes: list[int]) -> onnx.NodeProto:
        return helper.make_node(operator, inputs.split(), [output], output, **attributes)  # type: ignore[arg-type]

    def through_int8(before: str, after: str) -> list[onnx.NodeProto]:
        quantise = node("QuantizeLinear", f"{before} scale middle", f"{before}_q")
        return [quantise, node("DequantizeLinear", f"{before}_q scale middle", after)]

    def layer(before: str, after: str) -> list[onnx.NodeProto]:
        return [node("Conv", f"{before} w", "sums", pads=[1] * 4, kernel_shape=[3, 3]), node("Relu", "sums", after)]

    constants = {"w": weights}
    nodes = layer("image", "out")
    if quantised:
        constants = {"w_q": (weights / _SCALE).astype(np.int8), "scale": np.array(_SCALE, np.float32)}
        constants |= {"middle": np.array(128, np.uint8), "zero": np.array(0, np.int8)}
        read_weights = node("DequantizeLinear", "w_q scale zero", "w")
        nodes = [*through_int8("image", "x"), read_weights, *layer("x", "y"), *through_int8("y", "out")]
    shape = [1, _CHANNELS, _SIDE, _SIDE]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in ("image", "out")]
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "trial", ends[0], ends[1], tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _check(output: np.ndarray, expected: np.ndarray, *, exact: bool) -> None:
    error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
    if not error <= (_FULL_PRECISION_ERROR if exact else _LOWER_PRECISION_ERROR):
        raise DeviceError(f"a tiny model ran, but its answer was off by {error:.2%}. Fix: update the device's driver")


if __name__ == "__main__":
    main(*sys.argv[1:])
