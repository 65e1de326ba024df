"""lleaves and TL2cgen for native_trees, which sends a line for each turn. Answers start with "="."""

import itertools
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np


def batches(folder, rows):
    """Held-out rows in a random order, repeated if there are too few."""
    x, rng = np.load(folder / "held_out.npy"), np.random.default_rng(0)
    return [x[rng.permutation(max(rows, len(x)))[:rows] % len(x)] for _ in range(500 if rows == 1 else 2)]


def seconds(run, inputs, least=0.06):
    """Of one call."""
    run(inputs[-1])
    start = time.perf_counter()
    for count in itertools.count(len(inputs), len(inputs)):
        for each in inputs:
            run(each)
        if (passed := time.perf_counter() - start) > least:
            return passed / count


def compiled(folder):
    """Each on one thread and on all. Compiling takes minutes, once."""
    import lleaves
    import tl2cgen
    import treelite

    source, library, runs = str(folder / "model.txt"), folder / "tl2cgen.so", {}
    (leaves := lleaves.Model(source)).compile(cache=str(folder / "lleaves.o"), use_fp64=False)
    if not library.exists():
        model, hints = treelite.frontend.load_lightgbm_model(source), str(folder / "branches.json")
        tl2cgen.annotate_branch(model, tl2cgen.DMatrix(np.load(folder / "tuning.npz")["X"]), hints)
        tl2cgen.export_lib(model, "gcc", library, {"quantize": 1, "annotate_in": hints, "parallel_comp": 8})
    for threads in sorted({1, os.cpu_count()}):
        predict = tl2cgen.Predictor(library, nthread=threads).predict
        runs[f"lleaves on {threads}"] = partial(leaves.predict, n_jobs=threads)
        runs[f"TL2cgen on {threads}"] = lambda x, predict=predict: predict(tl2cgen.DMatrix(x))
    return runs


if __name__ == "__main__":
    contestants = compiled(folder := Path(sys.argv[1]))
    first, *others = (np.ravel(run(batches(folder, 100)[0])) for run in contestants.values())
    assert np.allclose(others, first, atol=1e-4), "the peers disagree"
    print("=" + ";".join(contestants), flush=True)
    for line in sys.stdin:
        rows, name = line.strip().split(" ", 1)
        print(f"={seconds(contestants[name], batches(folder, int(rows)))}", flush=True)
