import json
import os
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from hotlap import kernels
from hotlap.cli.kernels import app

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def hopper():
    return pytest.importorskip("pandas").read_parquet(ROOT / "data" / "gemm-hopper" / "h100.parquet")


@pytest.fixture(scope="session")
def small(hopper):
    """24 shapes of 3 layers, with 12 configurations each."""
    layers = hopper.query("(n == 512 and k == 512) or (n == 1536 and k == 384) or (n == 9728 and k == 2560)")
    return layers.query("tile_k == 64 and num_warps == 4 and num_stages == 5 and tile_n == 64").reset_index(drop=True)


@pytest.fixture(scope="session")
def small_model(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    small.to_parquet(folder / "table.parquet")
    kernels.train(folder / "table.parquet", folder / "model", folds=0)
    return folder / "model"


@pytest.fixture(scope="session")
def ck_data():
    """Files from Composable Kernel, which are not part of this repository."""
    folder = Path(os.environ.get("HOTLAP_TEST_CK_DATA") or ROOT.parent / "shared" / "data" / "ck")
    if not folder.is_dir():
        pytest.skip("HOTLAP_TEST_CK_DATA names no folder of Composable Kernel's files")
    return folder


@pytest.fixture(scope="session")
def ck_table(tmp_path_factory):
    """A sweep in CK's CSV layout with invented timings: small tiles win small problems, and unpadded kernels fail."""
    random, lines = np.random.default_rng(0), ["kernel,M,N,K,latency_ms"]
    for _ in range(60):
        m, n, k = int(2 ** random.uniform(0, 12)), 128 * random.integers(1, 30) + random.choice([0, 8]), 1024
        for tile in (32, 64, 128):
            for pad in (True, False):
                name = f"gemm_universal_fp16_rcr_compv3_cshuffle_intrawave_{pad}_{pad}_{pad}_False"
                ms = (0.01 + -(-m // tile) * tile * n * 1e-6 / tile**0.5) * (1.1 if pad else 1)
                lines.append(f"{name}_{tile}x{tile}x64_2x2x1_16x16x16,{m},{n},{k},{ms if pad or n % tile == 0 else 0}")
    path = tmp_path_factory.mktemp("ck") / "sweep.csv"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="session")
def ck_model(ck_table):
    pytest.importorskip("lightgbm")
    kernels.train(ck_table, ck_table.parent / "model", format="ck", folds=0)
    return ck_table.parent / "model"


@pytest.fixture
def cli():
    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


@pytest.fixture(scope="module")
def interpreter():
    """Triton, running kernels on the CPU. It reads the setting when a kernel is defined, its own library's included."""
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this process compiles Triton kernels for its GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        triton = pytest.importorskip("triton")
        for module in (triton.language, triton.language.standard):
            for name, function in list(vars(module).items()):
                if isinstance(function, triton.JITFunction):  # something imported Triton before the setting
                    patch.setattr(module, name, triton.jit(function.fn))
        yield triton
