"""Whether the default tolerance holds on real inputs unlike the samples, and the reported speed-up on fresh ones.

Usage: scripts/benchmark unlike [MODEL...]. Each model is tuned with every default. Run nothing else meanwhile.
"""

import inspect
import json
import random
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import suite_models
from interleave import calls, check, error, speedups
from suite_models import tokenize
from suite_stock import session

import hotlap
from hotlap.demo.text import passages

MODELS = ("minilm", "distilbert", "resnet50", "vit")
TOLERANCE, SPEEDUP_WITHIN = 0.01, 0.15
COUNT = 32


def texts(name):
    from huggingface_hub import hf_hub_download

    lines = [line for module in (json.decoder, textwrap, random) for line in inspect.getsource(module).splitlines()]
    code = [line for line in lines if line.startswith(" " * 8) and set(line) & set("=([")]
    kinds = {
        "other languages": Path(__file__).with_name("other_languages.txt").read_text("utf-8").splitlines()[1:],
        "source code": ["\n".join(code[start : start + 6]) for start in range(0, 6 * COUNT, 6)],
    }
    tokenizer = hf_hub_download(suite_models.MINILM_ONNX, "tokenizer.json")
    wanted = list(np.load(suite_models.prepare(name) / "tuning.npz"))
    return {kind: {key: tokenize(tokenizer, each, 128)[key] for key in wanted} for kind, each in kinds.items()}


def pictures(name, folder):
    """Scans and pages drawn here; cells and capillaries under a microscope."""
    from PIL import Image, ImageDraw

    for number in range(2):
        page = Image.new("RGB", (500, 600), "white")
        text = "\n\n".join(textwrap.fill(passage, 70) for passage in passages(8, number))
        ImageDraw.Draw(page).multiline_text((20, 20), text, "black", font_size=13)
        page.save(folder / f"page{number}.png")
    kinds = {
        "documents": ["page.png", "text.png", folder / "page0.png", folder / "page1.png"],
        "microscopy": ["cell.png", "microaneurysms.png"],
    }
    return {kind: suite_models.crops(files, COUNT, name) for kind, files in kinds.items()}


def unlike_calls(name):
    with tempfile.TemporaryDirectory() as folder:
        kinds = texts(name) if name in ("minilm", "distilbert") else pictures(name, Path(folder))
    rows = range(COUNT)
    return {kind: [{k: v[at : at + 1] for k, v in arrays.items()} for at in rows] for kind, arrays in kinds.items()}


def measure(name):
    folder = suite_models.prepare(name)
    with tempfile.TemporaryDirectory() as cache:
        model = hotlap.tune(folder / "model.onnx", folder / "tuning.npz", cache_dir=cache)
    report, reference = model.report, session(folder / "model.onnx", optimize=False)
    print(f"\n{name}: {report['winner']['recipe']}, tuned in {report['seconds']:.0f} s")
    print(f"       reported: error {report['error']:.2g}, on unlike inputs {report['unlike_error'] or 0:.2g}")

    def tuned(feed):
        return model.run(None, feed)[0]

    fresh = calls(folder / "held_out.npz")
    for kind, feeds in {"fresh inputs": fresh, **unlike_calls(name)}.items():
        before = next(iter(model.calls.values()))
        found = error(np.array([reference(feed) for feed in feeds], np.float64), tuned, feeds)
        fast = next(iter(model.calls.values())) - before
        check(kind, f"{found:.2g}, {fast} of {len(feeds)} on the fast route", found <= TOLERANCE, TOLERANCE)
    real = speedups({"default": session(folder / "model.onnx"), "tuned": tuned}, fresh, rounds=15)["tuned"][0]
    off = abs(report["speedup"] / real - 1)
    check("speed-up", f"{report['speedup']:.2f}× reported, {real:.2f}× timed", off <= SPEEDUP_WITHIN, "within 15%")


if __name__ == "__main__":
    for case in sys.argv[1:] or MODELS:
        measure(case)
