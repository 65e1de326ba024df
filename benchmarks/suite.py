"""hotlap beside PyTorch, ONNX Runtime, OpenVINO and each stock int8 recipe, interleaved and on held-out samples.

Usage: scripts/benchmark suite [MODEL...]. Results are kept for each model, so the suite can be run in parts; the
table, the targets and the plot cover all that have been run. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import suite_models
from interleave import calls, check, error, speedups
from suite_stock import CALIBRATION_SAMPLES, session, stock_recipes

import hotlap
from hotlap.backends.native import COMPILING
from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.recipe import Recipe
from hotlap.hardware.cpu import cpu_info
from hotlap.model.onnx_file import read_onnx
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.rewrites.rewriter import Rewriter

TOLERANCES = (0.05, 0.01)
IN_THE_MEAN = ("minilm", "distilbert", "resnet50", "vit")
MEAN_TARGETS = {0.05: 2.8, 0.01: 1.3}
TUNING_SECONDS = {"minilm": 180, "resnet50": 180, "vit": 480}


def eager(name):
    import torch

    module = suite_models.module(name)

    def run(feed):
        with torch.inference_mode():
            return module(*map(torch.from_numpy, feed.values())).numpy()

    return run


def native(folder, scratch):
    """hotlap's own compiler in each precision, with no search."""
    source, feeds, runs = read_onnx(folder / "model.onnx"), calls(folder / "tuning.npz")[:CALIBRATION_SAMPLES], {}
    rewriter = Rewriter(scratch, str(source.path), source.signature, feeds, generated=False)
    for precision in ("fp32", "int16", "int8"):
        step = {"name": COMPILING, "precision": precision, "is_narrow": not cpu_info().has_int8_dot_product}
        recipe = Recipe(f"native {precision}", "native", rewrites=[{"name": "clean"}, step])
        routes = [Route(recipe, rewriter.make(recipe.rewrites), checks=True), Route(BASELINE, str(source.path))]
        model = Model._from_plan(Plan(scratch, source.signature, routes))
        runs[recipe.name] = lambda feed, run=model.run: run(None, feed)[0]
    return runs


def measure(name):
    folder = suite_models.prepare(name)
    feeds, tuned, facts = calls(folder / "held_out.npz"), {}, {}
    with tempfile.TemporaryDirectory() as cache:
        for tolerance in TOLERANCES:  # the second reuses the first's trials
            start = time.perf_counter()
            model = hotlap.tune(folder / "model.onnx", folder / "tuning.npz", tolerance=tolerance, cache_dir=cache)
            label = f"hotlap at {tolerance}"
            tuned[label] = lambda feed, run=model.run: run(None, feed)[0]
            facts[label] = {"seconds": time.perf_counter() - start, "report": model.report}
        contestants = {**stock_recipes(folder), "PyTorch eager": eager(name), **native(folder, Path(cache)), **tuned}
        reference = session(folder / "model.onnx", optimize=False)
        expected = np.array([reference(feed) for feed in feeds], np.float64)
        errors = {label: error(expected, run, feeds) for label, run in contestants.items()}
        timed = speedups(contestants, feeds, rounds=9)
    rows = {
        label: {"speedup": ratio, "ms": seconds * 1e3, "error": errors[label], **facts.get(label, {})}
        for label, (ratio, seconds) in timed.items()
    }
    (folder / "results.json").write_text(json.dumps(rows))


def table(results):
    print("| Speed-up / error | " + " | ".join(results) + " |\n|---|" + "---|" * len(results))
    for label in next(iter(results.values())):
        rows = [result[label] for result in results.values()]
        cells = [f"{row['speedup']:.2f}" + (f" / {row['error']:.2g}" if row["error"] > 1e-4 else "") for row in rows]
        print(
            f"| {label} | "
            + " | ".join([f"{row['ms']:.3g} ms" for row in rows] if label == "ORT default" else cells)
            + " |"
        )


def is_stock(label):
    return not label.startswith(("hotlap", "native"))


def targets(results):
    for tolerance in TOLERANCES:
        ours = {name: result[f"hotlap at {tolerance}"] for name, result in results.items()}
        stock = {
            name: max(row["speedup"] for label, row in result.items() if is_stock(label) and row["error"] <= tolerance)
            for name, result in results.items()
        }
        for name, row in ours.items():
            print(f"\n{name} at {tolerance}: {row['report']['winner']['recipe']}, tuned in {row['seconds']:.0f} s")
            check("held-out error", f"{row['error']:.2g}", row["error"] <= tolerance, tolerance)
            check(
                "against the best stock",
                f"{row['speedup'] / stock[name]:.2f}×",
                row["speedup"] >= 0.97 * stock[name],
                "0.97×",
            )
            if tolerance == TOLERANCES[0] and name in TUNING_SECONDS:
                check(
                    "tuning time",
                    f"{row['seconds']:.0f} s",
                    row["seconds"] < TUNING_SECONDS[name],
                    TUNING_SECONDS[name],
                )
            if (name, tolerance) == ("lstm", 0.01):
                check("speed-up", f"{row['speedup']:.2f}×", row["speedup"] >= 1.3, "1.3×")
        for names in (IN_THE_MEAN, [name.replace("distilbert", "distilbert-full") for name in IN_THE_MEAN]):
            if ours.keys() >= set(names):
                mean = statistics.geometric_mean(ours[name]["speedup"] for name in names)
                by_hand, wanted = statistics.geometric_mean(stock[name] for name in names), MEAN_TARGETS[tolerance]
                what = f"mean at {tolerance} over {', '.join(names)}"
                check(what, f"{mean:.2f}×, stock {by_hand:.2f}×", mean >= wanted, f"{wanted}×")


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    names = [name for name in results if name not in ("mlp", "distilbert")]
    figure, grid = plt.subplots(
        2, (len(names) + 1) // 2, figsize=(9, 5.2), layout="constrained", sharex=True, squeeze=False
    )
    for axes, name in zip(grid.flat, names, strict=False):
        for ours, style in (
            (False, {"c": "#888", "label": "stock"}),
            (True, {"c": "#d33", "marker": "*", "s": 110, "label": "hotlap"}),
        ):
            rows = [row for label, row in results[name].items() if is_stock(label) != ours]
            axes.scatter([max(row["error"], 1e-3) for row in rows], [row["speedup"] for row in rows], **style)
        for tolerance in TOLERANCES:
            axes.axvline(tolerance, c="#bbb", ls=":")
        axes.set(title=name, xscale="log", ylim=(0, 1.1 * axes.get_ylim()[1]))
    for axes in grid.flat[len(names) :]:
        axes.remove()
    grid[0, 0].legend()
    figure.supxlabel("Error on held-out samples (exact recipes are drawn at 0.001; dotted: 0.01 and 0.05)", size=9)
    figure.supylabel("Speed-up over a default InferenceSession", size=9)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(suite_models.NAMES))
    parser.add_argument("--report-only", action="store_true", help="measure nothing")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    for case in [] if arguments.report_only else arguments.models or suite_models.NAMES:
        measure(case)
    files = {name: suite_models.FOLDER / name / "results.json" for name in suite_models.NAMES}
    found = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    print(cpu_info())
    table(found)
    targets(found)
    if arguments.plot:
        plot(found, arguments.plot)
