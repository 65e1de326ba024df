"""The targets of `linear` and `autotune` on a Hopper GPU. Exits with 1 if one is missed.

python benchmarks/kernels_gpu.py [SHAPES]
"""

import math
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton

from hotlap import kernels
from hotlap.errors import HotlapError
from hotlap.kernels import gemm
from hotlap.kernels.gpu_timer import Gpu
from hotlap.kernels.sweep import read_shapes

TABLE = Path(__file__).parents[1] / "data" / "gemm-hopper" / "h100.parquet"
EXPLORE, NEW_KEYS = 16, 12


def random_matrix(rows, columns):
    return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)


def linear_speedup(gpu, m, n, k):
    launches = min(16, math.ceil(100 / max(2 * m * n * k / 6e8, 2 * n * k / 2.5e6, 3)))
    x, weights = random_matrix(m, k), [random_matrix(n, k) for _ in range(launches)]
    exact = x.float() @ weights[0].float().T
    if not (kernels.linear(x, weights[0]) - exact).norm() < 1e-2 * exact.norm():
        sys.exit(f"linear is wrong on {m}x{n}x{k}")
    cublas = gpu.milliseconds(lambda at: torch.nn.functional.linear(x, weights[at]), launches)
    return cublas / gpu.milliseconds(lambda at: kernels.linear(x, weights[at]), launches)


def stopwatch(call, quantiles):
    """For both tuners, a tenth as long as Triton's default. That makes hotlap's own work count for more."""
    return triton.testing.do_bench(call, warmup=2.5, rep=10, quantiles=quantiles)


def first_call(gpu, kernel, m, n, k):
    """Seconds for a first call on this shape, and then the milliseconds of the configuration that it chose."""
    a, b, c = random_matrix(m, k), random_matrix(n, k), random_matrix(m, n)

    def call():
        kernel[lambda meta: (triton.cdiv(m, meta["TM"]) * triton.cdiv(n, meta["TN"]),)](a, b, None, c, m, n, k, SPLIT=1)

    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start, gpu.milliseconds(lambda _: call(), 16)


def main(count):
    gpu, shapes = Gpu(), sorted(set(read_shapes(TABLE)))
    random.Random(0).shuffle(shapes)
    speedup = statistics.geometric_mean(linear_speedup(gpu, *shape) for shape in shapes[:count])
    print(f"{gpu.name}: linear is {speedup:.3f}× cuBLAS over {len(shapes[:count])} shapes (target 1.02)", flush=True)

    configs = [
        triton.Config({"TM": c.tile_m, "TN": c.tile_n, "TK": c.tile_k}, num_warps=c.num_warps, num_stages=c.num_stages)
        for c in gemm.all_configs()
        if c.split_k == 1
    ]
    with tempfile.TemporaryDirectory() as cache:
        shared = {"configs": configs, "key": ["m", "n", "k"], "do_bench": stopwatch}
        ours = kernels.autotune(**shared, explore=EXPLORE, cache_dir=cache)(gemm.gemm_kernel)
        stock = triton.autotune(**shared)(gemm.gemm_kernel)
        for shape in shapes[:EXPLORE]:  # this also compiles every configuration, for both tuners
            first_call(gpu, ours, *shape)
        pairs = [
            (first_call(gpu, ours, *shape), first_call(gpu, stock, *shape)) for shape in shapes[EXPLORE:][:NEW_KEYS]
        ]
    for shape, pair in zip(shapes[EXPLORE:], pairs, strict=False):
        print(f"    {shape}:", ", against ".join(f"{seconds:.2f} s for {ms * 1e3:.1f} µs" for seconds, ms in pair))
    saving = statistics.median(theirs[0] / mine[0] for mine, theirs in pairs)
    kept = statistics.mean(theirs[1] / mine[1] for mine, theirs in pairs)
    print(f"autotune takes {saving:.1f}× less time (target 20), for {kept:.1%} of the kernel speed (target 99%)")
    return speedup >= 1.02 and saving >= 20 and kept >= 0.99


if __name__ == "__main__":
    try:
        sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else None))
    except HotlapError as error:
        sys.exit(str(error))
