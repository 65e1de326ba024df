"""The suite's tree models and their targets. Usage: scripts/benchmark native_trees [MODEL...] [--peers PYTHON]

Each model is tuned once, with defaults, and then timed on held-out rows in rounds that alternate with a default
InferenceSession. lleaves needs an older llvmlite, so the peers take their turns in a process of their own:

    python -m venv peers && peers/bin/pip install lleaves tl2cgen 'llvmlite<0.45'
"""

import argparse
import random
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from interleave import SPIN_DOWN, check
from suite_models import FOLDER
from tree_peers import batches, seconds

import hotlap
from hotlap.hardware.cpu import cpu_info

NAMES = ["lightgbm", "lightgbm-zipmap", "lightgbm-binary", "forest", "deep-forest"]
LEAST = {1: 2, 10_000: 5}


def prepare(name):
    """All but the deep forest learn from scikit-learn's real tables, none of which has rows enough for that."""
    if ((folder := FOLDER / name) / "held_out.npy").exists():
        return folder
    import lightgbm
    import onnxmltools
    import skl2onnx
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import datasets, ensemble, model_selection

    folder.mkdir(parents=True, exist_ok=True)
    load = datasets.load_breast_cancer if name == "lightgbm-binary" else datasets.load_digits
    x, y = datasets.make_friedman1(30_000, 20, random_state=0) if name == "deep-forest" else load(return_X_y=True)
    x, held_out, y, _ = model_selection.train_test_split(x.astype(np.float32), y, test_size=1 / 3, random_state=0)
    if name.startswith("lightgbm"):  # 500 trees: a round has one for each of ten digits
        model = lightgbm.LGBMClassifier(n_estimators=500 if name == "lightgbm-binary" else 50, verbose=-1).fit(x, y)
        model.booster_.save_model(folder / "model.txt")
        types = [("X", FloatTensorType([None, x.shape[1]]))]
        converted = onnxmltools.convert_lightgbm(model, initial_types=types, zipmap=name != "lightgbm")
    elif name == "forest":
        model = ensemble.RandomForestClassifier(random_state=0).fit(x, y)
        converted = skl2onnx.to_onnx(model, x[:1], options={"zipmap": False})
    else:
        converted = skl2onnx.to_onnx(ensemble.RandomForestRegressor(30, random_state=0).fit(x, y), x[:1])
    onnx.save(converted, folder / "model.onnx")
    np.savez(folder / "tuning.npz", X=x[:256])
    np.save(folder / "held_out.npy", held_out)
    return folder


def peers(python, folder):
    """By name, a function from the rows of a call to its seconds."""
    command = [python, Path(__file__).with_name("tree_peers.py"), folder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def answer():
        return next(line for line in process.stdout if line.startswith("=")).removeprefix("=").strip()

    def timed(name, rows):
        print(rows, name, file=process.stdin, flush=True)
        return float(answer())

    return {name: partial(timed, name) for name in answer().split(";")}


def scores(outputs):
    last = outputs[-1]
    return np.array([list(row.values()) for row in last]) if isinstance(last, list) else last


def measure(name, python):
    folder = prepare(name)
    others = peers(python, folder) if python and name == "lightgbm" else {}
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    with tempfile.TemporaryDirectory() as cache:
        model = hotlap.tune(folder / "model.onnx", folder / "tuning.npz", cache_dir=cache)
        print(f"\n{name}: {model.report['winner']['recipe']}")
        for rows, least in LEAST.items():
            feeds = [{"X": x} for x in batches(folder, rows)]
            own = {"session": partial(session.run, None), "hotlap": partial(model.run, None)}
            timers = {label: partial(seconds, run, feeds) for label, run in own.items()}
            timers |= {label: partial(timed, rows) for label, timed in others.items()}
            times = {label: [] for label in timers}
            for number in range(9):
                for label in random.Random(number).sample(list(timers), len(timers)):
                    time.sleep(SPIN_DOWN)
                    times[label].append(timers[label]())
            for label in (label for label in timers if label != "hotlap"):
                ratio = statistics.median(np.divide(times[label], times["hotlap"]))
                both = " against ".join(f"{statistics.median(times[each]) * 1e6:,.1f} µs" for each in ("hotlap", label))
                wanted = least if label == "session" else 1
                check(f"{rows:,} rows, {label}", f"{ratio:.2f}×, {both}", ratio >= wanted, f"{wanted}×")
            expected, actual = (run(feeds[0]) for run in own.values())
            changed = np.sum(expected[0] != actual[0]) if len(actual) > 1 else 0
            print(f"       largest difference {np.abs(scores(expected) - scores(actual)).max():.1g}, {changed} labels")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(NAMES))
    parser.add_argument("--peers", metavar="PYTHON", help="one that has lleaves and TL2cgen")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)  # LightGBM's converter declares one label, whatever the rows
    print(cpu_info())
    for case in arguments.models or NAMES:
        measure(case, arguments.peers)
