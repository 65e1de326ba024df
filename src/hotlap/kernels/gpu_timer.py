"""Checking and timing the GEMM's configurations on a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources, PTXASError

from hotlap.errors import DeviceError
from hotlap.kernels import gemm

# A few times the rounding of the result, which is 2^-8 at most in bf16 and 2^-11 in fp16.
_TOLERANCE = {"bf16": 1e-2, "fp16": 2e-3}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_LAUNCHES = 16
_WEIGHT_POOL = 1 << 30  # elements


class Gpu:
    device = "cuda"

    def __init__(self) -> None:
        if not torch.cuda.is_available() or triton.knobs.runtime.interpret:
            raise DeviceError("collect times kernels on a GPU, and torch finds none (or TRITON_INTERPRET is set).")
        self.name = torch.cuda.get_device_name()
        self.compute_units = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
        self._stream = torch.cuda.Stream()

    def milliseconds(self, call: Callable[[int], Any], launches: int) -> float:
        """The best of three replays of a CUDA graph, which leaves out the cost of launching."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            call(0)  # cuBLAS makes its workspace for a stream on first use, which a capture does not allow
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            try:
                for launch in range(launches):
                    call(launch)
            finally:
                graph.capture_end()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
            for mark in marks:
                graph.replay()
                mark.record()
            marks[-1].synchronize()
        return min(marks[at].elapsed_time(marks[at + 1]) for at in range(3)) / launches


@dataclass(frozen=True)
class Result:
    latency_ms: float = math.nan
    error: str = ""


class ShapeRig:
    """One shape's operands. Each launch reads another copy of the weights, so that only small ones stay in L2."""

    def __init__(self, gpu: Gpu, m: int, n: int, k: int, dtype: str) -> None:
        self._gpu, self._tolerance = gpu, _TOLERANCE[dtype]
        least_us = max(2 * m * n * k / 6e8, 2 * n * k / 2.5e6, 3)  # at an H100's peak rates
        self._launches = min(_MOST_LAUNCHES, math.ceil(100 / least_us))
        random = torch.Generator(gpu.device).manual_seed(0)
        like = {"device": gpu.device, "dtype": _DTYPES[dtype]}
        self._a = torch.randn(m, k, generator=random, **like)
        copies = max(1, min(self._launches, _WEIGHT_POOL // (n * k)))
        self._weights = [torch.randn(n, k, generator=random, **like) for _ in range(copies)]
        self._out = torch.empty(m, n, **like)
        self._parts = torch.empty(4 * m * n, device=gpu.device, dtype=torch.float32)
        self._exact = self._a.float() @ self._weights[0].float().T  # tf32 holds every 16-bit input exactly

    def vendor_ms(self) -> float:
        return self._time(lambda weights: torch.mm(self._a, weights.T, out=self._out))

    def measure(self, config: gemm.GemmConfig) -> Result:
        def run(weights: Any) -> None:
            gemm.launch(config, self._a, weights, None, self._out, self._parts)

        self._out.fill_(math.nan)
        self._parts.fill_(math.nan)
        try:
            run(self._weights[0])
        except (OutOfResources, PTXASError, triton.CompilationError) as error:
            return Result(error=f"cannot launch: {type(error).__name__}")
        # Row by row: one wrong row among thousands would vanish in a total.
        typical = self._exact.norm() / math.sqrt(len(self._exact))
        miss = float((self._out.float() - self._exact).norm(dim=1).max() / typical)
        if not miss <= self._tolerance:
            return Result(error=f"wrong result: relative error {miss:.2g}")
        return Result(self._time(run))

    def _time(self, run: Callable[[Any], Any]) -> float:
        return self._gpu.milliseconds(lambda at: run(self._weights[at % len(self._weights)]), self._launches)
