"""`hotlap.accelerate` on whole programs, and a plan from a name. Usage: scripts/benchmark programs [CASE...]

Each program is tuned with defaults and an empty cache, then raced against an untouched copy on other inputs.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import suite_models
from interleave import check, speedups

import hotlap
from hotlap.demo.text import sentences
from hotlap.hardware.cpu import cpu_info

MINILM = suite_models.HUB["minilm"][1]


def photographs(files, count):
    import skimage
    from PIL import Image

    rng, made = random.Random(0), []
    for index in range(count):
        photo = Image.open(Path(skimage.data_dir) / files[index % len(files)]).convert("RGB")
        side = int(min(photo.size) * rng.uniform(0.5, 1.0))
        left, top = (rng.randint(0, extent - side) for extent in photo.size)
        made.append(photo.crop((left, top, left + side, top + side)))
    return made


def texts():
    every = sentences(256)
    return every[:128], every[128:]


def reviews():
    lines = Path(__file__).with_name("reviews.txt").read_text(encoding="utf-8").splitlines()[1:]
    return lines[:64], lines[64:]


def pictures():
    return photographs(suite_models.TUNING_PHOTOS, 28), photographs(suite_models.HELD_OUT_PHOTOS, 32)


def encoder():
    from sentence_transformers import SentenceTransformer

    app = SentenceTransformer(MINILM)
    return app, app.encode


def classifier(task, name):
    from transformers import pipeline

    app = pipeline(task, suite_models.HUB[name][1])
    return app, lambda items: app(items, top_k=2)


def embedder():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = suite_models.MINILM_ONNX
    if all(each["model"] != name for each in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    app = TextEmbedding(name, cache_dir=str(suite_models.FOLDER / "fastembed"))
    return app, lambda items: np.array(list(app.embed(items)))


# The program, its inputs, the sizes of the batches to race, and the least speed-up.
CASES = {
    "sentence-transformers": (encoder, texts, (1, 32), 2.0),
    "text-classification": (lambda: classifier("text-classification", "distilbert"), reviews, (1,), 1.5),
    "image-classification": (lambda: classifier("image-classification", "resnet50"), pictures, (1,), 1.5),
    "fastembed": (embedder, texts, (1, 32), 1.5),
}


def check_answers(want, got):
    if isinstance(want, np.ndarray):
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        return check("error", f"{error:.2g}", error <= 0.01, "0.01")
    changed = [one for one, two in zip(want, got, strict=True) if one[0]["label"] != two[0]["label"]]
    clear = [one for one in changed if one[0]["score"] - one[1]["score"] > 0.02]
    return check("changed labels", f"{len(changed)} of {len(want)}", not clear, "only near ties")


def measure(name, folder):
    make, inputs, batches, least = CASES[name]
    (app, use), (_, untouched), (shown, fresh) = make(), make(), inputs()
    start = time.monotonic()
    result = hotlap.accelerate(app, lambda: use(shown))
    seconds = time.monotonic() - start
    print(f"\n{name}\n{result}")
    check("tuning time", f"{seconds:.0f} s", seconds < 120, "120 s")
    check_answers(untouched(fresh), use(fresh))
    for batch in batches:
        calls = [fresh[at : at + batch] for at in range(0, len(fresh), batch)]
        ratio, latency = speedups({"untouched": untouched, "hotlap": use}, calls, rounds=15, seconds=0.3)["hotlap"]
        check(f"in batches of {batch}", f"{ratio:.2f}×, {latency * 1e3:.3g} ms", ratio >= least, f"{least}×")
    command = [sys.executable, __file__, "--plans", name, result.save(folder / name)]
    seconds = float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
    check("plans= in a new process", f"{seconds:.2f} s", seconds < 2, "2 s")


def time_plans(name, folder):
    app, _ = CASES[name][0]()
    start = time.monotonic()
    hotlap.accelerate(app, plans=folder)
    print(time.monotonic() - start)


def from_a_name(repository, folder):
    """With the download."""
    (folder / "texts.txt").write_text("\n".join(texts()[0]), encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "hotlap",
        "tune",
        f"hf://{repository}",
        "--samples",
        folder / "texts.txt",
        "--json",
    ]
    start, cold = time.monotonic(), os.environ | {"HF_HUB_CACHE": str(folder / "hub")}
    report = json.loads(subprocess.run(command, capture_output=True, check=True, env=cold).stdout)
    seconds = time.monotonic() - start
    print(f"\n{repository}: {report['winner']['recipe']}, {report['speedup']:.2f}×, error {report['error']:.2g}")
    check("from the name to a plan", f"{seconds:.0f} s", seconds < 120, "120 s")


def main(names):
    print(cpu_info())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOTLAP_CACHE"] = str(Path(folder, "cache"))
        for name in names or [*CASES, MINILM, suite_models.MINILM_ONNX]:
            (measure if name in CASES else from_a_name)(name, Path(folder))


if __name__ == "__main__":
    time_plans(*sys.argv[2:]) if sys.argv[1:2] == ["--plans"] else main(sys.argv[1:])
