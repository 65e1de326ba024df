"""A disk that is full or read-only, and a writer that is killed."""

import contextlib
import gc
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import toy
from faults.made import is_right, posix_only, python, write_plan

import hotlap
from hotlap.system.files import DiskFull, replacing_folder

pytestmark = posix_only


def mount(*arguments):
    return sys.platform == "linux" and subprocess.run(["mount", *arguments], capture_output=True).returncode == 0


@pytest.fixture
def disk(tmp_path):
    """A file system of 2 MiB."""
    (folder := tmp_path / "disk").mkdir()
    if not mount("-t", "tmpfs", "-o", "size=2m", "tmpfs", folder):
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(params=["a full disk", "a limit on file size"])
def cramped(request, tmp_path):
    """A folder, and a context in which it cannot take 2 MiB more."""
    import resource

    if request.param == "a full disk":
        return request.getfixturevalue("disk"), contextlib.nullcontext()

    @contextlib.contextmanager
    def limited():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    (tmp_path / "disk").mkdir()
    return tmp_path / "disk", limited()


def test_a_failed_save_run_or_tune_names_the_cause_and_loses_nothing(cramped, tmp_path):
    folder, no_room = cramped
    large = write_plan(tmp_path / "large.lap", width=16384)
    model, plan, results = hotlap.load(large), write_plan(folder / "m.lap"), folder / "out.npz"
    np.savez(results, earlier=[1])
    np.save(tmp_path / "s.npy", np.ones((1, 60_000, 32), np.float32))
    with no_room:
        with pytest.raises(hotlap.HotlapError, match=r"Cannot write .*m\.lap: .* Free some space"):
            model.save(plan)
        with pytest.raises(hotlap.HotlapError, match="no room left in the cache"):
            hotlap.tune(large / "source" / "model.onnx", cache_dir=folder / "cache", device="cpu")
        run = toy.cli("run", plan, "--samples", tmp_path / "s.npy", "-o", results)
    assert run.returncode == 2 and f"hotlap: Cannot write {results}" in run.stderr
    assert is_right(hotlap.load(plan)) and list(np.load(results)) == ["earlier"]
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize("writer", ["numpy", "openvino", "silent"])
def test_a_full_disk_is_known_whatever_the_writer_says(disk, tmp_path, writer):
    import openvino as ov

    with pytest.raises(DiskFull), replacing_folder(disk / "model") as scratch:
        if writer == "numpy":
            np.ones(1 << 20).tofile(scratch / "data")
        elif writer == "openvino":
            model = ov.Core().read_model(toy.mlp(tmp_path / "m.onnx", 16384))
            ov.save_model(model, scratch / "model.xml", compress_to_fp16=False)
        else:
            with contextlib.suppress(OSError):
                (scratch / "data").write_bytes(bytes(4 << 20))
    assert not list(disk.iterdir())


@pytest.mark.slow
def test_a_cache_that_fills_in_a_search_spoils_no_trial(disk, tmp_path):
    path = toy.mlp(tmp_path / "m.onnx", 8192)  # its copy fits, and a rewrite of it does not
    with pytest.raises(hotlap.HotlapError, match="no room left in the cache"):
        hotlap.tune(path, cache_dir=disk, device="cpu")
    assert mount("-o", "remount,size=64m", disk)
    report = hotlap.tune(path, cache_dir=disk, device="cpu").report
    assert report["resumed_trials"] and not toy.spoilt(report)
    gc.collect()  # a Model holds its files open, and a disk with deleted files open cannot be made read-only
    assert mount("-o", "remount,ro", disk)
    assert hotlap.tune(path, cache_dir=disk, device="cpu").report["cached"] == report["complete"]
    with pytest.raises(hotlap.HotlapError, match=r"cannot be written .* HOTLAP_CACHE"):
        hotlap.tune(path, cache_dir=disk, device="cpu", tolerance=0.5)


def test_a_read_only_cache_stops_a_tune_but_not_a_load(tmp_path, request):
    if os.geteuid() == 0:  # whom permissions do not stop
        assert mount("-o", "remount,ro", cache := request.getfixturevalue("disk"))
    else:
        (cache := tmp_path / "theirs").mkdir(mode=0o555)
    path = toy.mlp(tmp_path / "m.onnx")
    model = hotlap.load(path, cache_dir=cache)
    assert is_right(model)
    with pytest.raises(hotlap.HotlapError, match=r"cannot be written .* HOTLAP_CACHE"):
        hotlap.tune(path, cache_dir=cache, device="cpu")
    with pytest.raises(hotlap.HotlapError, match="not a folder that can be written to"):
        model.save(cache / "m.lap")


def test_a_save_killed_before_any_of_its_steps_leaves_one_whole_plan(tmp_path):
    script = """
        import itertools, os, signal, sys, hotlap
        from faults.made import is_right
        (old, new), target = map(hotlap.load, sys.argv[1:3]), sys.argv[3]
        for last in itertools.count():
            old.save(target)
            if not (pid := os.fork()):
                steps = itertools.count()

                def die(event, arguments):
                    if event.startswith(("open", "os.mk", "os.r", "ctypes")) and next(steps) == last:
                        os.kill(os.getpid(), signal.SIGKILL)

                sys.addaudithook(die)
                new.save(target)
                os._exit(0)
            status, found = os.waitpid(pid, 0)[1], hotlap.load(target)
            print("old" if is_right(found) else "new" if is_right(found, seed=1) else "wrong")
            if not status:
                break"""
    plans = [write_plan(tmp_path / f"{seed}.lap", seed=seed) for seed in (0, 1)]
    found = python(script, *plans, tmp_path / "m.lap").split()
    assert found == sorted(found, reverse=True) and set(found) == {"old", "new"} and len(found) > 20
    left = list(tmp_path.glob(".m.lap.*"))
    for path in left[1:]:
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    hotlap.load(plans[0]).save(tmp_path / "m.lap")
    assert list(tmp_path.glob(".m.lap.*")) == left[:1]  # which may be another writer's
