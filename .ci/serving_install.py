"""Serve plans with the smallest install. Give it the folder that bare_install.py has filled."""

import os
import pickle
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime

import hotlap

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
RANDOM = np.random.default_rng(0)


def assert_right(model: hotlap.Model, plan: Path, feed: dict) -> None:
    (expected,) = onnxruntime.InferenceSession(plan / "source" / "model.onnx").run(None, feed)
    assert np.linalg.norm(model.run(None, feed)[0] - expected) <= 0.05 * np.linalg.norm(expected)


def check_the_packages() -> None:
    of_onnxruntime = {"onnxruntime", "numpy", "flatbuffers", "packaging", "protobuf"}
    assert {each.name for each in metadata.distributions()} - of_onnxruntime == {"hotlap", "psutil", "filelock"}


def check_a_new_plan() -> None:
    assert_right(hotlap.load("model.lap"), Path("model.lap"), dict(np.load("samples.npz")))


def check_separate_weights_on_another_machine() -> None:
    plan = FIXTURES / "version-1.lap"
    with mock.patch("platform.system", return_value="Another"):
        model = hotlap.load(plan)
    assert "'ort fitted int8' passed its probes" in model.report["notes"][-1], model.report["notes"]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_right(each, plan, {"ids": RANDOM.integers(1, 50, (1, 12)), "mask": np.ones((1, 12), np.int64)})
        assert each.calls["ort fitted int8"] == 1


def check_that_a_missing_runtime_is_named() -> None:
    plan = FIXTURES / "nncf" / "weights.lap"
    model = hotlap.load(plan)
    assert "pip install openvino" in model.report["notes"][-1] and model.report["speedup"] is None, model.report
    assert_right(model, plan, {"x": RANDOM.standard_normal((1, 32), np.float32)})
    try:
        hotlap.load("bfloat16.lap")
    except hotlap.DeviceError as error:
        assert "pip install ml_dtypes" in str(error), error
    else:
        raise AssertionError("A plan with bfloat16 inputs opened without ml_dtypes.")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["HOTLAP_CACHE"] = str(Path("serving-cache").absolute())
    check_the_packages()
    check_a_new_plan()
    check_separate_weights_on_another_machine()
    check_that_a_missing_runtime_is_named()
    print("The smallest install serves plans.")
