"""Use an install of hotlap that has no extras, as its first user would. Give it a folder to work in."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib import metadata, resources
from pathlib import Path

import numpy as np
import onnx

import hotlap

MODULE = "net.py:Net"
MOST_MEGABYTES = 460  # without bytecode, which adds 70. LLVM is 180 of them


def command(line: str) -> dict:
    program = Path(sysconfig.get_path("scripts"), "hotlap")
    done = subprocess.run([program, *line.split(), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, f"hotlap {line}\n{done.stderr}"
    return json.loads(done.stdout)


def check_the_main_job() -> None:
    random = np.random.default_rng(0)
    weight, x = (random.standard_normal(shape, np.float32) for shape in ((512, 512), (48, 512)))
    graph = "layer (float[n, 512] x) => (float[n, 512] y) { h = MatMul(x, w) y = Relu(h) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "model.onnx")
    np.savez("samples.npz", x=x)

    report = command("tune model.onnx --samples samples.npz --tolerance 0.05 -o model.lap --html report.html")
    broken = [trial for trial in report["trials"] if trial["status"] in ("failed", "unavailable")]
    assert not broken, broken
    timed = {trial["recipe"].split()[0] for trial in report["trials"] if trial["latency_ms"]}
    assert {"native", "openvino", "ort"} <= timed, report["trials"]
    assert "prefers-color-scheme" in Path("report.html").read_text(encoding="utf-8")

    command("run model.lap --samples samples.npz -o outputs.npz")
    expected = np.maximum(x @ weight, 0)
    for y in (np.load("outputs.npz")["y"], hotlap.load("model.lap").run(None, {"x": x})[0]):
        assert np.linalg.norm(y - expected) <= 0.05 * np.linalg.norm(expected)


def save_a_plan_that_needs_more_to_serve() -> None:
    graph = "widen (bfloat16[n] x) => (float[n] y) { y = Cast<to=1>(x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}'), "bfloat16.onnx")
    hotlap.load("bfloat16.onnx", device="cpu").save("bfloat16.lap")


def check_the_size() -> None:
    added = [each for each in metadata.distributions() if each.name not in ("numpy", "onnxruntime")]
    megabytes = sum(file.size or 0 for each in added for file in each.files) / 1e6
    assert megabytes < MOST_MEGABYTES, f"A bare install adds {megabytes:.0f} MB."


def check_the_package_data() -> None:
    for name in ("py.typed", "plans/export/c/runtime.c", "plans/export/c/header.h"):
        assert resources.files("hotlap").joinpath(name).is_file(), name
    assert command("kernels rank --m 128 --n 4096 --k 4096")["ranking"]


def check_that_extras_are_named() -> None:
    Path("net.py").write_text("import torch\n\nNet = torch.nn.ReLU\n")
    Path("table.parquet").touch()
    shapes = {"input": (1, 4)}
    needs = [
        ("torch", lambda: hotlap.tune(MODULE, shapes=shapes)),
        ("torch", lambda: hotlap.load(MODULE)),
        ("torch", lambda: hotlap.export(MODULE, None, "net.onnx", shapes=shapes)),
        ("torch", lambda: hotlap.bench(MODULE, shapes=shapes)),
        ("torch", lambda: hotlap.compare(MODULE, "model.onnx", shapes=shapes)),
        ("torch", lambda: hotlap.inspect(MODULE, shapes=shapes)),
        ("executorch", lambda: hotlap.export(MODULE, None, "net.pte", shapes=shapes)),
        ("huggingface-hub", lambda: hotlap.load("hf://owner/repo/model.onnx")),
        ("pyarrow", lambda: hotlap.kernels.train("table.parquet", "kernel-model")),
        ("ray[client]", lambda: hotlap.devices(on="ray://cluster.invalid:10001")),
    ]
    for package, call in needs:
        try:
            call()
        except hotlap.HotlapError as error:
            assert error.exit_status == 3 and f'"{package}' in str(error).partition("pip install")[2], error
        else:
            raise AssertionError(f"A call that needs {package} ran without it.")


if __name__ == "__main__":
    assert Path(hotlap.__file__).is_relative_to(sysconfig.get_path("purelib")), hotlap.__file__
    os.chdir(sys.argv[1])
    os.environ["HOTLAP_CACHE"] = str(Path("cache").absolute())
    check_the_size()
    check_the_package_data()
    check_the_main_job()
    check_that_extras_are_named()
    save_a_plan_that_needs_more_to_serve()
    print("A bare install works.")
