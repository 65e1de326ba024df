"""Use an install of hotlap on the lowest versions that it allows. Give it the folder that holds lowest.txt."""

import importlib
import os
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
from bare_install import check_the_main_job, check_the_package_data, command
from packaging.version import Version

import hotlap


def check_the_versions() -> None:
    for line in Path("lowest.txt").read_text().split():
        name, version = line.split("==")
        assert Version(metadata.version(name)) == Version(version), line
    for module in ("huggingface_hub", "tokenizers", "python_calamine"):
        importlib.import_module(module)


def check_the_other_commands() -> None:
    assert all(each["latency_ms"]["mean"] > 0 for each in command("bench model.lap model.onnx")["results"])
    assert command("compare model.onnx model.lap --samples samples.npz --tolerance 0.05")["passed"]
    assert command("inspect model.onnx")["native"]["whole"]
    assert any(device.kind == "cpu" for device in hotlap.devices())

    feed = dict(np.load("samples.npz"))
    (expected,) = hotlap.load("model.onnx").run(None, feed)
    command("export model.lap -o exported")
    (y,) = onnxruntime.InferenceSession("exported/model.onnx").run(None, feed)
    assert np.linalg.norm(y - expected) <= 0.05 * np.linalg.norm(expected)


def check_the_kernel_picker() -> None:
    name = "gemm_universal_fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False_{0}x{0}x64_2x2x1_16x16x16".format
    rows = [
        {"kernel": name(tile), "m": m, "n": n, "k": 1024, "latency_ms": m * n / tile / 1e4}
        for m in (128, 256, 512, 1024)
        for n in (512, 1024, 2048, 4096)
        for tile in (32, 64, 128)
    ]
    pandas.DataFrame(rows).to_parquet("timings.parquet")
    for format in ("hotlap", "ck"):
        command(f"kernels train timings.parquet --format {format} --folds 0 -o {format}-model")
        ranking = command(f"kernels rank --model-dir {format}-model --m 256 --n 1024 --k 1024")["ranking"]
        assert ranking[0]["kernel_name"] == name(128), ranking


if __name__ == "__main__":
    assert Path(hotlap.__file__).is_relative_to(sysconfig.get_path("purelib")), hotlap.__file__
    os.chdir(sys.argv[1])
    os.environ["HOTLAP_CACHE"] = str(Path("cache").absolute())
    check_the_versions()
    check_the_package_data()
    check_the_main_job()
    check_the_other_commands()
    check_the_kernel_picker()
    print("The lowest versions work.")
