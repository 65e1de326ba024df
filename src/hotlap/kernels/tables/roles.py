"""What a column is for, from its name."""

import re

PROBLEM = ("m", "n", "k", "dtype", "layout")
CK_PROBLEM = ("split_k", "batch_count")
# Where the timings were taken: no choice of the tuner's, so they go with the problem.
SETTING = re.compile(r"op_type|arch|device|gpu|hw_\w+")
NAMES = ("kernel_name", "kernel", "name", "config_name")
VALIDITY = ("is_valid", "valid")
LABEL = re.compile(
    r"|run(_id)?|id|index|unnamed_\d+|index_level_\d+|error|notes?|remarks?|comments?|status|timestamp|date|host"
)
VENDOR = re.compile(r"(cublas(lt)?|rocblas|hipblas(lt)?|cudnn|torch|vendor|baseline|reference|ref)_\w+")

MILLISECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1e3),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1.0),
    **dict.fromkeys(("us", "usec", "microseconds"), 1e-3),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-6),
}
_TIME_WORDS = {"time", "latency", "duration", "elapsed", "runtime"}
_TFLOPS = {"tflops": 1.0, "tflop": 1.0, "gflops": 1e-3, "gflop": 1e-3}
_BANDWIDTH = re.compile(r"(^|_)(gb_s|gbps|gbs)$")
_OTHER_RESULTS = {"bandwidth", "throughput", "speedup", "efficiency", "cycles", "flops", "rank", "std", "stddev"}
_SPREAD_WORDS = {"std", "stddev", "stdev", "max", "compile", "build", "pred", "peak", "p90", "p99", "total"}


def time_unit(name: str) -> float | None:
    """Milliseconds per unit of a time column whose name ends in its unit."""
    *words, last = name.split("_")
    if last == "s" and not _TIME_WORDS & set(words):  # block_s is a size, and gb_s a rate
        return None
    return MILLISECONDS.get(last)


def tflops_unit(name: str) -> float | None:
    return next((_TFLOPS[word] for word in name.split("_") if word in _TFLOPS), None)


def is_bandwidth(name: str) -> bool:
    return bool(_BANDWIDTH.search(name))


def is_time(name: str) -> bool:
    words = name.split("_")
    return time_unit(name) is not None or words[-1] in _TIME_WORDS or words[0] in _TIME_WORDS - {"time"}


def is_measurement(name: str) -> bool:
    return is_time(name) or bool(tflops_unit(name)) or is_bandwidth(name) or name.split("_")[-1] in _OTHER_RESULTS


def is_own_result(name: str) -> bool:
    """Whether a measurement is the kernel's typical one, and not a library's, a spread or a prediction."""
    return not VENDOR.fullmatch(name) and not _SPREAD_WORDS & set(name.split("_"))


def is_label(name: str) -> bool:
    return name in NAMES or name in VALIDITY or bool(LABEL.fullmatch(name))
