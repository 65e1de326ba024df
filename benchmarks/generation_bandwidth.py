"""How fast a number of threads can read memory. Needs a C compiler. Usage: scripts/benchmark generation_bandwidth"""

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SIZE = 1 << 30  # far more than any cache holds
# One stream leaves a core waiting, and too many confuse its prefetcher, so the best of several counts.
PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 16)]
SOURCE = """
typedef unsigned long long half_line __attribute__((vector_size(32), aligned(8)));

unsigned long long read_all(const half_line *data, long bytes, long streams, long ahead) {
    long length = bytes / sizeof *data / streams & ~1L;
    half_line sum = {0};
    for (long at = 0; at < length; at += 2)
        for (long stream = 0; stream < streams; stream++) {
            const half_line *line = data + stream * length + at;
            if (ahead) __builtin_prefetch(line + 2 * ahead);
            sum ^= line[0] ^ line[1];
        }
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}
"""


class Bandwidth:
    def __init__(self, threads):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "read.so")
            command = [os.environ.get("CC", "cc"), "-O2", "-march=native", "-shared", "-fPIC", "-xc", "-", "-o"]
            subprocess.run([*command, library], input=SOURCE, text=True, check=True)
            self.read_all = ctypes.CDLL(str(library)).read_all
        self.read_all.argtypes = [ctypes.c_void_p, *[ctypes.c_long] * 3]
        # Pages that differ, which a hypervisor cannot merge. The odd size keeps the streams in different cache sets.
        self.shares = np.array_split(np.arange(SIZE // 8 + 12_345 * 64, dtype=np.uint64), threads)
        self.pool = ThreadPoolExecutor(threads)

    def once(self, pattern):
        start = time.perf_counter()
        list(self.pool.map(lambda share: self.read_all(share.ctypes.data, share.nbytes, *pattern), self.shares))
        return sum(share.nbytes for share in self.shares) / (time.perf_counter() - start)

    def best(self):
        """In bytes a second."""
        return max(map(self.once, PATTERNS))


if __name__ == "__main__":
    bandwidth = Bandwidth(threads=2)
    for pattern in PATTERNS:
        rate = max(bandwidth.once(pattern) for _ in range(5))
        print(f"{pattern[0]} streams a thread, prefetching {pattern[1]} lines ahead: {rate / 1e9:.1f} GB/s")
