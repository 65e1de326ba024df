"""The native compiler's targets. Usage: scripts/benchmark native_models [MODEL...] [--parts PART...]

Each figure is a ratio to a default InferenceSession in one interleaved run, on inputs that tuning did not see. Results
are kept, so the means cover every model that has been run. Run nothing else meanwhile.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import suite_models
from interleave import SPIN_DOWN, calls, check, speedups
from suite_stock import session
from unlike import unlike_calls

import hotlap
from hotlap.hardware.cpu import cpu_info

ENCODERS = ("minilm-full", "distilbert-full", "vit", "whisper")
CLASSIFIERS = ("resnet50", "resnet18", "mobilenet")
PARTS = {  # whether there are samples, and tune's keywords
    "default": (True, {}),
    "no samples": (False, {}),
    "0.05": (True, {"tolerance": 0.05}),
    "0.05 without native": (True, {"tolerance": 0.05, "without": "native"}),
}
USUAL = {name: list(PARTS) for name in ENCODERS[:3]} | {"minilm-pooled": ["default"], "mlp": ["no samples"]}
USUAL |= {name: ["default", "no samples"] for name in ("whisper", "lstm", *CLASSIFIERS[1:])}
USUAL |= {"resnet50": list(PARTS), "detr": ["default"], "piper": ["default"]}
LEAST = {
    ("minilm-pooled", "default"): 2.5,
    ("mlp", "no samples"): 2.5,
    ("lstm", "no samples"): 2,
    ("lstm", "default"): 3.5,
}
LEAST |= {(name, "default"): 1.4 for name in (*ENCODERS, "detr", "piper")}
LOADING = """
import sys, time, numpy, psutil
feed, start = {k: v[:1] for k, v in numpy.load(sys.argv[2]).items()}, time.perf_counter()
{}
seconds = time.perf_counter() - start
for _ in range(5):
    model.run(None, feed)
print(seconds, psutil.Process().memory_info().rss)"""


def batches(path, size):
    """A batch of texts is padded only to its own longest, as a tokenizer pads it."""
    feeds = calls(path, size)
    if "scales" in feeds[0]:  # a voice's have no batch axis
        return [x | {"input": x["input"][:, : x["input_lengths"][0]].copy(), "scales": x["scales"][0]} for x in feeds]
    ends = [feed["attention_mask"].sum(1).max() if size > 1 else None for feed in feeds]
    return [{key: x[:, :end].copy() for key, x in feed.items()} for feed, end in zip(feeds, ends, strict=True)]


def worst_error(reference, run, feeds):
    """Over the outputs, whose sizes may vary from call to call."""
    expected, got = (
        [np.concatenate(x, None, dtype=float) for x in zip(*map(each, feeds), strict=True)] for each in (reference, run)
    )
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(a)) for a, b in zip(expected, got, strict=True))


def first_calls(baseline, run, feeds):
    """The speed-up on sizes that neither has met, each of which native must lay out."""
    seconds = np.zeros(2)
    for feed, (at, each) in itertools.product(feeds, enumerate((baseline, run))):
        time.sleep(SPIN_DOWN)
        start = time.perf_counter()
        each(feed)
        seconds[at] += time.perf_counter() - start
    return seconds[0] / seconds[1]


def measure(name, parts):
    folder, batch = suite_models.prepare(name), 32 if name == "minilm-pooled" else 1
    path, rows = folder / "model.onnx", {}
    feeds, reference = batches(folder / "held_out.npz", batch), session(path, optimize=False, outputs=slice(None))
    shapes = {key: value.shape for key, value in feeds[0].items()}
    contestants = {"default session": session(path)}
    with tempfile.TemporaryDirectory() as cache:
        for part in parts:
            has_samples, keywords = PARTS[part]
            inputs = {"samples": batches(folder / "tuning.npz", batch)} if has_samples else {"shapes": shapes}
            start = time.perf_counter()
            model = hotlap.tune(path, **inputs, **keywords, cache_dir=cache)
            rows[part] = {"seconds": time.perf_counter() - start, "winner": model.report["winner"]["recipe"]}
            rows[part] |= {"reported": model.report["speedup"]}
            contestants[part] = lambda feed, run=model.run: run(None, feed)
            if (name, part) == ("minilm-full", "default"):
                check_loading(path, model.save(folder / "native.lap"), folder / "held_out.npz")
            if name == "piper":
                rows[part]["first"] = first_calls(contestants["default session"], contestants[part], feeds)
        has_others = "default" in parts and name in (*ENCODERS[:3], *CLASSIFIERS)
        kinds = {"error": feeds, **(unlike_calls(name.removesuffix("-full")) if has_others else {})}
        for kind, some in kinds.items():
            for part in parts if kind == "error" else ["default"]:
                rows[part][kind] = worst_error(reference, contestants[part], some)
        timed = speedups(contestants, feeds)
    file = folder / "native.json"
    earlier = json.loads(file.read_text()) if file.exists() else {}
    base = timed["default session"][1]
    file.write_text(
        json.dumps(earlier | {part: {"speedup": timed[part][0], "base": base, **rows[part]} for part in parts})
    )


def check_loading(source, plan, samples):
    def in_a_new_process(opening, path):
        command = [sys.executable, "-c", LOADING.replace("{}", opening), path, samples]
        runs = [subprocess.check_output(command, text=True).split() for _ in range(5)]
        return [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]

    seconds, ours = in_a_new_process("import hotlap; model = hotlap.load(sys.argv[1])", plan)
    _, theirs = in_a_new_process("import onnxruntime; model = onnxruntime.InferenceSession(sys.argv[1])", source)
    check("importing hotlap and loading MiniLM's plan", f"{seconds:.2f} s", seconds < 1, "1 s")
    check("its process's memory", f"{ours / 1e6:.0f} MB", ours <= theirs, f"ONNX Runtime's {theirs / 1e6:.0f} MB")


def report(results):
    for name, parts in results.items():
        for part, row in parts.items():
            print(f"\n{name}, {part}: {row['winner']}, {row['speedup']:.2f}× of {row['base'] * 1e3:.3g} ms", end="")
            print(f" (reported {row['reported']:.2f}×), error {row['error']:.2g}, tuned in {row['seconds']:.0f} s")
            if least := LEAST.get((name, part)):
                check("speed-up", f"{row['speedup']:.2f}×", row["speedup"] >= least, f"{least}×")
                if first := row.get("first"):
                    check("on its first call at each length", f"{first:.2f}×", first >= least, f"{least}×")
            for kind in row.keys() - {"speedup", "first", "base", "seconds", "winner", "reported", "error"}:
                check(f"error on {kind}", f"{row[kind]:.2g}", row[kind] <= 0.01, 0.01)
            if (name, part) == ("minilm-full", "default"):
                check("tuning time", f"{row['seconds']:.0f} s", row["seconds"] <= 45, "45 s")
            if part == "0.05" and (other := parts.get("0.05 without native")):
                ratio = row["speedup"] / other["speedup"]
                least = 1.1 if name in CLASSIFIERS else 1.15
                check("against the best plan without native", f"{ratio:.2f}×", ratio >= least, f"{least}×")
    cpu = cpu_info()
    lacks_vnni = "avx512f" in cpu.features and not cpu.has_int8_dot_product
    for kind, names, without_vnni in (("encoders", ENCODERS, 1.5), ("image classifiers", CLASSIFIERS, 1.4)):
        for part, least in (("default", without_vnni if lacks_vnni else 1.8), ("no samples", 1.2)):
            if all(part in results.get(name, {}) for name in names):
                mean = statistics.geometric_mean(results[name][part]["speedup"] for name in names)
                check(f"mean of the {kind}, {part}", f"{mean:.2f}×", mean >= least, f"{least}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(USUAL))
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    arguments = parser.parse_args()
    print(cpu_info())
    for case in arguments.models or USUAL:
        measure(case, arguments.parts or USUAL[case])
    files = {name: suite_models.FOLDER / name / "native.json" for name in USUAL}
    report({name: json.loads(file.read_text()) for name, file in files.items() if file.exists()})
