"""Whole tunes that are killed, share a cache, or find it damaged."""

import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import toy
from faults.made import is_right, posix_only, survivors

import hotlap
from hotlap.system.cache import list_entries, prune


def start(*arguments):
    command = [sys.executable, "-m", "hotlap", "tune", *map(str, arguments), "--device", "cpu", "--json"]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, encoding="utf-8")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Two tunes of one model to one place, while the cache is cleared again and again."""
    folder = tmp_path_factory.mktemp("shared")
    path, cache, plan = toy.mlp(folder / "m.onnx"), folder / "cache", folder / "m.lap"
    tunes = [start(path, "--cache-dir", cache, "-o", plan) for _ in range(2)]
    spared = 0
    while len(list(cache.glob("studies/*/trials/*.json"))) < 2 and any(tune.poll() is None for tune in tunes):
        spared += len(prune(cache, max_bytes=-1)[1])
        time.sleep(0.2)
    printed = [tune.communicate() for tune in tunes]
    return SimpleNamespace(**locals())


def test_two_tunes_share_one_search_which_clearing_spares(shared):
    assert [tune.returncode for tune in shared.tunes] == [0, 0], shared.printed
    assert sorted(json.loads(output)["cached"] for output, _ in shared.printed) == [False, True]
    assert shared.spared and is_right(hotlap.load(shared.plan))


@posix_only
def test_a_tuned_model_outlives_the_cache(shared, cache, tmp_path):
    model = hotlap.tune(shared.path, device="cpu", cache_dir=shutil.copytree(shared.cache, cache))
    assert model.report["cached"] and prune(cache, max_bytes=-1)[0] and not list_entries(cache)
    assert is_right(model) and is_right(hotlap.load(model.save(tmp_path / "m.lap")))


@posix_only
def test_no_room_for_the_output_costs_neither_the_search_nor_the_earlier_plan(shared):
    import resource

    arguments = ["tune", shared.path, "--device", "cpu", "--cache-dir", shared.cache, "-o", shared.plan]
    done = toy.cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    assert done.returncode == 2 and f"hotlap: Cannot write {shared.plan}" in done.stderr
    assert is_right(hotlap.load(shared.plan)) and list_entries(shared.cache)[0].plans


def test_every_file_of_a_study_damaged(shared, cache):
    shutil.copytree(shared.cache, cache)
    damages = [lambda content: content[: len(content) // 2], lambda _: b"", lambda content: content.replace(b"1", b"2")]
    for number, file in enumerate(sorted(path for path in cache.rglob("*") if path.is_file())):
        file.write_bytes(damages[number % 3](file.read_bytes()))
    (study,) = (entry.path for entry in list_entries(cache))
    for folder in (study / "source", *study.glob("*.lap")):
        shutil.rmtree(folder)
        folder.write_text("a file, where a folder belongs")
    model = hotlap.tune(shared.path, device="cpu", budget=0.01)
    assert is_right(model) and not model.report["cached"] and not model.report["resumed_trials"]


@posix_only
@pytest.mark.slow
def test_killed_at_random_moments_it_loses_no_trial_and_leaves_no_worker(tmp_path, cache):
    path, plan = toy.mlp(tmp_path / "m.onnx"), tmp_path / "m.lap"
    rng, finished, workers_seen = random.Random(int(os.environ.get("HOTLAP_TEST_SEED", "0"))), {}, 0
    for lines in (0, 1, 2, 3, None):  # of progress to wait for; then for the confirmation
        with start(path, "-o", plan) as tune:
            any("Confirming" in line for line in itertools.islice(tune.stderr, lines))
            time.sleep(rng.uniform(0, 1))
            with contextlib.suppress(psutil.NoSuchProcess):
                tune.suspend()
                workers = tune.children(recursive=True)
                tune.kill()
                workers_seen += len(workers)
                assert not survivors(workers)
        now = {file.name: file.read_bytes() for file in cache.glob("studies/*/trials/*.json")}
        assert finished.items() <= now.items() and (not plan.exists() or is_right(hotlap.load(plan)))
        finished = now
    report = toy.cli_json("tune", path, "--device", "cpu", "-o", plan)
    assert report["complete"] and (report["cached"] or report["resumed_trials"] == len(finished)) and workers_seen
    assert not toy.spoilt(report) and is_right(hotlap.load(plan))
