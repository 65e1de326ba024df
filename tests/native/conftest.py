import itertools
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import toy
from native import guarded

import hotlap
from hotlap.model.onnx_file import read_onnx
from hotlap.native.codegen.targets import available
from hotlap.native.frontend import compiling
from hotlap.rewrites.job import Job

HERE = [each.name for each in available()]
EMULATED = [pytest.param(name, marks=pytest.mark.slow) for name in ("neon-dot", "neon") if name not in HERE]


@pytest.fixture(scope="session")
def on_arm():
    root = Path(sys.prefix, "arm")
    if not (root.is_dir() and shutil.which("qemu-aarch64")):
        (pytest.fail if os.environ.get("HOTLAP_TEST_REQUIRE") else pytest.skip)(
            "It needs what .ci/install-arm installs"
        )
    folders = os.pathsep.join(map(str, (root / "packages", Path(hotlap.__file__).parents[1])))
    command = ["qemu-aarch64", "-L", root, root / "usr/bin/python3", guarded.__file__]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PYTHONPATH": folders},
        executable=shutil.which(command[0]),
    ) as guest:

        def run(*request):
            guest.stdin.write(pickle.dumps(request))
            guest.stdin.flush()
            return pickle.load(guest.stdout)

        yield run
        guest.stdin.write(pickle.dumps(None))


@dataclass
class Bench:
    """Compiles small graphs, and runs them on one instruction set."""

    folder: Path
    instructions: str
    runner: object
    count: itertools.count

    def cases(self, count):
        """Seeded generators. Compiling under emulation is slow, so it gets fewer."""
        return [
            np.random.default_rng(seed) for seed in range(count if self.instructions in HERE else max(1, count // 6))
        ]

    def write(self, text, opset=18, **weights):
        return toy.write(self.folder / f"{next(self.count)}.onnx", text, opset, **weights)

    def run(self, path, feeds, precision="fp32", samples=None, **settings):
        """Each call's outputs, or None where it is handed on. `labels` and `left` then say how it was done."""
        folder, signature = self.folder / str(next(self.count)), read_onnx(path).signature
        folder.mkdir()
        job = Job(path, folder, signature, samples or feeds[:1], folder / "store")
        compiling.apply(job, precision, **{"keeps_all": True, **settings})
        results = self.runner("run", folder / "model.json", self.instructions, feeds, signature.output_names)
        self.labels, self.left, self.remarks = (
            results[-1][1],
            [x["operator"] for x in job.remarks["left_to_onnxruntime"]],
            job.remarks,
        )
        return [outputs for outputs, _ in results]

    def check(self, path, feeds, precision="fp32", within=2e-5, expected=None, left=(), **settings):
        """Against ONNX Runtime, unless `expected` is given."""
        actual = self.run(path, feeds, precision, **settings)
        assert set(self.left) == set(left)
        for wanted, given in zip(expected or toy.reference(path, feeds), actual, strict=True):
            assert given is not None, "the call was handed on"
            for want, got in zip(wanted, given, strict=True):
                assert (got.shape, got.dtype.kind) == (want.shape, want.dtype.kind)
                finite = np.isfinite(want) & (want.dtype.kind == "f")
                np.testing.assert_array_equal(got[~finite], want[~finite])
                size = np.linalg.norm(want[finite].astype(float))
                assert np.linalg.norm(got[finite].astype(float) - want[finite]) <= within * size


@pytest.fixture(params=[*HERE, *EMULATED])
def everywhere(request, tmp_path):
    runner = guarded.serve if request.param in HERE else request.getfixturevalue("on_arm")
    return Bench(tmp_path, request.param, runner, itertools.count())


@pytest.fixture
def here(tmp_path):
    return Bench(tmp_path, HERE[0], guarded.serve, itertools.count())
