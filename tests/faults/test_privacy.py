"""Who can read what hotlap writes, and a user who has no home."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import toy
from faults.made import is_right, posix_only, write_plan
from manual.pages import ROOT
from typer.testing import CliRunner

import hotlap
from hotlap.cli.app import app
from hotlap.kernels.records import Record, append_record
from hotlap.system.files import replacing_file, replacing_folder
from hotlap.system.settings import cache_root

pytestmark = posix_only
PUBLIC, PRIVATE = {0o755, 0o644}, {0o700, 0o600}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def plan(plan):
    (plan / "model-1/model.data").chmod(0o644)  # onnx writes weights for their owner alone
    return plan


def mode(path):
    return path.stat().st_mode & 0o777


def modes(path):
    return {mode(each) for each in (path, *path.rglob("*"))}


def cli(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output


def test_a_replaced_file_keeps_its_mode_and_its_scratch_is_no_wider(tmp_path):
    (path := tmp_path / "file").touch()
    for wanted in (0o600, 0o640, 0o664, 0o400):
        path.chmod(wanted)
        with replacing_file(path) as scratch:
            scratch.write_text("new")
            assert mode(scratch) == 0o600
        assert mode(path) == wanted


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can give a file away")
def test_a_group_never_gains_what_was_meant_for_another(tmp_path):
    os.chown(source := Path(toy.mlp(tmp_path / "m.onnx")), 4321, 4321)
    source.chmod(0o640)
    assert modes(hotlap.load(source).save(tmp_path / "m.lap")) == PRIVATE
    with replacing_file(source) as scratch:
        scratch.write_text("new")
    assert (source.stat().st_uid, source.stat().st_gid, mode(source)) == (4321, 4321, 0o640)


def test_a_replaced_plan_keeps_its_modes(tmp_path, plan):
    path = hotlap.load(toy.mlp(tmp_path / "m.onnx")).save(tmp_path / "old.lap")
    assert modes(path) == PUBLIC
    (path / "source/model.onnx").chmod(0o600)
    hotlap.load(plan).save(path)
    assert [mode(path / name) for name in (".", "plan.json")] == [0o755, 0o644]
    assert [mode(path / name) for name in ("source/model.onnx", "model-1/model.data")] == [0o600, 0o600]
    with replacing_folder(path) as scratch:
        assert mode(scratch) == 0o700
    path.chmod(0o750)
    assert mode(hotlap.load(plan).save(path)) == 0o750


@pytest.mark.parametrize("closed", [".", "model-1/model.data"])
def test_what_is_made_from_a_private_plan_is_private(tmp_path, plan, closed):
    np.save(samples := tmp_path / "s.npy", toy.normal(2, 32))

    def made():
        cli("export", plan, "-o", tmp_path / "export")
        cli("run", plan, "--samples", samples, "-o", tmp_path / "out.npz")
        copy = hotlap.load(plan).save(tmp_path / "copy.lap")
        return modes(copy) | modes(tmp_path / "export") | modes(tmp_path / "out.npz")

    assert made() == PUBLIC
    (plan / closed).chmod(mode(plan / closed) & 0o700)
    assert made() == PRIVATE


def test_outputs_are_as_private_as_their_samples(tmp_path, plan):
    np.save(samples := tmp_path / "s.npy", toy.normal(2, 32))
    samples.chmod(0o600)
    cli("run", plan, "--samples", samples, "-o", tmp_path / "out.npz")
    assert mode(tmp_path / "out.npz") == 0o600


def test_a_tuned_plan_follows_its_source_and_the_cache_is_private(tmp_path, cache):
    path = toy.mlp(tmp_path / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    (tmp_path / "m.data").chmod(0o644)
    cli("tune", path, "--device", "cpu", "--budget", 1, "-o", tmp_path / "public.lap")
    assert modes(tmp_path / "public.lap") == PUBLIC
    assert {mode(folder) for folder in (cache, *cache.glob("*/"), *cache.glob("*/*/"))} == {0o700}
    (tmp_path / "m.data").chmod(0o600)
    model = hotlap.tune(path, device="cpu", budget=1)
    for number, each in enumerate([model, hotlap.load(model.report["plan"]), hotlap.load(path)]):
        assert modes(each.save(tmp_path / f"{number}.lap")) == PRIVATE


def test_a_modules_export_follows_its_weights(tmp_path, cache):
    torch = pytest.importorskip("torch")
    torch.save((module := torch.nn.Linear(4, 2).eval()).state_dict(), weights := tmp_path / "w.pt")
    weights.chmod(0o600)
    assert mode(hotlap.export(module, torch.ones(3, 4), tmp_path / "m.onnx", weights=weights).path) == 0o600
    assert mode(hotlap.export(module, torch.ones(3, 4), tmp_path / "m.onnx").path) == 0o600
    (cache / "exports").mkdir(parents=True)
    assert modes(hotlap.load(module, torch.ones(3, 4)).save(tmp_path / "m.lap")) == PUBLIC
    assert [mode(entry) for entry in cache.glob("exports/*/")] == [0o700]


def test_kernel_timings_stay_private(tmp_path, cache):
    append_record(cache / "kernels/name/timings.jsonl", Record({"m": 1}, [({"block": 1}, 1.0)], True))
    assert mode(cache) == mode(cache / "kernels/name") == 0o700
    Path(shutil.copy(ROOT / "tests/fixtures/kernel-timings.csv", table := tmp_path / "t.csv")).chmod(0o600)
    hotlap.kernels.train(table, tmp_path / "model", folds=0)
    assert modes(tmp_path / "model") == PRIVATE


@pytest.fixture
def no_settings(tmp_path, monkeypatch):
    for name in ("HOTLAP_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_an_open_cache_is_closed_in_the_usual_place_only(tmp_path, monkeypatch, plan, no_settings):
    monkeypatch.setenv("HOME", str(tmp_path))
    (usual := cache_root()).mkdir(parents=True)
    (chosen := tmp_path / "project").mkdir()
    hotlap.load(plan, cache_dir=chosen)
    hotlap.load(plan)
    assert (mode(usual), mode(usual.parent), mode(chosen)) == (0o700, 0o755, 0o755)


@pytest.mark.parametrize("home", ["none", "read-only"])
def test_without_a_home_the_cache_is_temporary(tmp_path, monkeypatch, no_settings, home):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    if home == "read-only":
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setattr(os, "access", lambda path, _, **__: Path(path) != tmp_path)  # root may write anywhere
    plan, cache = write_plan(tmp_path / "m.lap"), tmp_path / f"hotlap-cache-{os.geteuid()}"
    assert is_right(hotlap.load(plan)) and cache_root() == cache and mode(cache) == 0o700
    cache.chmod(0o777)  # as if another user had made it
    assert is_right(hotlap.load(plan)) and cache_root() != cache
    with pytest.raises(hotlap.HotlapError, match="Give its full path"):
        hotlap.load(plan, cache_dir="~no-such-user/cache")
    done = CliRunner().invoke(app, ["bench", "~no-such-user/m.onnx"], catch_exceptions=False)
    assert done.exit_code == 2 and "no home folder" in done.output
