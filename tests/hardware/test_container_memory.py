"""A container's limit, from made-up control groups."""

import functools
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import toy

import hotlap
from hotlap.system import limits
from hotlap.system.worker import Worker, WorkerError

GIB = 1 << 30
V1 = "memory/docker/1/memory"


def machine(root, groups, files):
    for name, content in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := (root / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "total", "available"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 64, 32),
        ("0::/", {"memory.max": 4 * GIB, "memory.current": 3 * GIB}, 4, 1),
        (
            "0::/",
            {
                "memory.max": 4 * GIB,
                "memory.current": 4 * GIB,
                "memory.stat": f"inactive_file {GIB}\nactive_file {GIB}",
            },
            4,
            2,
        ),
        ("0::/pod/a", {"pod/a/memory.max": 8 * GIB, "pod/memory.max": 16 * GIB, "pod/memory.current": 13 * GIB}, 8, 3),
        ("4:memory:/docker/1", {f"{V1}.limit_in_bytes": 2**63 - 4096, f"{V1}.usage_in_bytes": GIB}, 64, 32),
        (
            "4:memory:/docker/1",
            {
                f"{V1}.limit_in_bytes": 4 * GIB,
                f"{V1}.usage_in_bytes": 4 * GIB,
                f"{V1}.stat": f"inactive_file 5\ntotal_inactive_file {GIB}",
            },
            4,
            1,
        ),
        ("4:memory:/unseen/from/inside\n0::/", {"memory/memory.limit_in_bytes": 2 * GIB}, 2, 2),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, files, total, available):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=32 * GIB))
    root = machine(tmp_path, groups, files)
    assert (limits.total_memory(root), limits.available_memory(root)) == (total * GIB, available * GIB)


def test_the_guards_and_reports_see_it(tmp_path, monkeypatch):
    root = machine(tmp_path, "0::/", {"memory.max": GIB, "memory.current": GIB - 1000})
    monkeypatch.setattr(limits, "_cgroup_memory", functools.partial(lambda read, _: read(root), limits._cgroup_memory))
    assert hotlap.devices(trials=False)[0].memory_bytes == GIB
    np.savez_compressed(tmp_path / "s.npz", x=np.zeros((600_000, 32), np.float32))
    with pytest.raises(hotlap.HotlapError, match=r"0\.0 GiB of memory is free"):
        hotlap.compare(toy.mlp(tmp_path / "m.onnx"), samples=tmp_path / "s.npz")
    with pytest.raises(WorkerError, match="ran out of memory"):
        Worker().host(exec, "import time; held = b'x' * (300 << 20); time.sleep(60)")
