"""A real two-node Ray cluster, in a private network together with the command that uses it."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from remote import servers
from remote.commands import HOTLAP, hotlap, write_model, write_samples

import hotlap as library

HEAD, CLIENT_PORT = "ray://127.0.0.1:6379", "ray://127.0.0.1:10001"


class Fleet:
    """The head has the resource "board". One more node comes and goes."""

    def __init__(self):
        self.network, self.folder = servers.PrivateNetwork(), Path(tempfile.mkdtemp(dir="/tmp"))  # Ray's paths are long
        settings = {**dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), self.folder), "RAY_USAGE_STATS_ENABLED": 0}
        self._settings = [f"{name}={value}" for name, value in settings.items()]
        command = [*self.network.prefix, "env", *self._settings, f"HOTLAP_CACHE={self.folder}/cache"]
        self._process = subprocess.Popen(
            [*command, sys.executable, "-P", servers.HERE / "ray_cluster.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "RAY_health_check_initial_delay_ms": "0"},
        )
        assert "done\n" in self._process.stdout

    @property
    def prefix(self):
        return [*self.network.prefix, "env", *self._settings]

    def order(self, text):
        print(text, file=self._process.stdin, flush=True)
        assert "done\n" in self._process.stdout

    def tunes(self):
        """The nodes on which a tune is running, once for each."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                environment = process.environ()
                if environment.get("RAY_TMPDIR") == str(self.folder) and "hotlap.zip" in process.cmdline():
                    is_tune = json.loads(Path(process.cwd(), "job.json").read_text())["task"] == "tune"
                    if is_tune and "hotlap.zip" not in process.parent().cmdline():
                        found.append(environment["RAY_RAYLET_PID"])
        return found

    def assert_clean(self):
        servers.wait_for(lambda: not list(self.folder.glob("*/job.json")), "the nodes to be left clean", 20)

    def stop(self):
        self.network.stop()
        self._process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


@pytest.fixture(scope="module")
def fleet():
    if not importlib.util.find_spec("ray"):
        servers.lacking("There is no Ray")
    running = Fleet()
    yield running
    running.stop()


def start_tune(fleet, folder, on, models):
    weights = {name: write_model(folder / "models" / f"{name}.onnx", seed=seed) for name, seed in models.items()}
    x = write_samples(folder / "s.npz")
    arguments = ["tune", folder / "models", "--samples", folder / "s.npz", "--budget", "1", "-o", folder / "plans"]
    with (folder / "report.json").open("w") as report:
        process = subprocess.Popen([*fleet.prefix, *HOTLAP, *arguments, "--on", on, "--json"], stdout=report)
    return process, {f"{name}.onnx": np.maximum(x @ weight, 0) for name, weight in weights.items()}, x


@pytest.mark.slow
def test_each_model_is_tuned_once_for_each_kind_and_alone_on_its_node(fleet, tmp_path):
    fleet.order("add phone")
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "broken.onnx").write_text("<html>")
    process, expected, x = start_tune(fleet, tmp_path, CLIENT_PORT, {"a": 0, "it's $(b)": 1})
    seen = []
    while process.poll() is None:
        seen.append(fleet.tunes())
        time.sleep(0.3)
    fleet.order("kill phone")
    assert any(seen) and all(len(nodes) == len(set(nodes)) for nodes in seen)
    report = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == 2  # for the broken model, which does not stop the others
    assert [kind["name"].rpartition("-")[2] for kind in report["fleet"]] == ["board", "phone"]
    done = [result for result in report["results"] if "failure" not in result]
    assert len(report["results"]) == 6 and len({(result["model"], result["hardware"]) for result in done}) == 4
    for result in done:
        assert Path(result["plan"]).parent == tmp_path / "plans" / result["hardware"]
        np.testing.assert_allclose(library.load(result["plan"])(x), expected[result["model"]], atol=0.2)


@pytest.mark.slow
def test_a_lost_node_costs_only_its_job_which_is_retried(fleet, tmp_path):
    fleet.order("add board")
    process, _, _ = start_tune(fleet, tmp_path, HEAD, {"a": 2, "b": 3})
    servers.wait_for(lambda: len(set(fleet.tunes())) == 2, "a tune on each node", 120)
    fleet.order("kill board")
    assert process.wait() == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert [kind["nodes"] for kind in report["fleet"]] == [2]
    assert [Path(result["plan"], "plan.json").is_file() for result in report["results"]] == [True, True]
    assert not fleet.tunes()
    fleet.assert_clean()


@pytest.mark.slow
def test_a_tune_whose_host_is_killed_leaves_no_samples_on_its_node(fleet, tmp_path):
    process, _, _ = start_tune(fleet, tmp_path, HEAD, {"a": 5})
    servers.wait_for(fleet.tunes, "a tune", 120)
    assert list(fleet.folder.glob("*/reference.bin"))
    psutil.Process(process.pid).children()[0].kill()
    assert process.wait()
    fleet.assert_clean()


@pytest.mark.slow
def test_losing_the_last_node_of_a_kind_fails_its_jobs_and_keeps_the_rest(fleet, tmp_path):
    fleet.order("add phone")
    process, _, _ = start_tune(fleet, tmp_path, HEAD, {"a": 4})
    servers.wait_for(lambda: len(set(fleet.tunes())) == 2, "a tune on each node", 120)
    fleet.order("kill phone")
    assert process.wait() == 3
    board, phone = json.loads((tmp_path / "report.json").read_text())["results"]
    assert Path(board["plan"]).is_dir() and "phone" in phone["failure"]


@pytest.mark.slow
def test_devices_of_a_cluster_and_of_none(fleet):
    report = hotlap("devices", "--no-trials", "--on", HEAD, prefix=fleet.prefix)
    assert (report["devices"][0]["kind"], report["devices"][0]["hardware"]) == ("cpu", report["fleet"][0]["name"])
    assert "Could not reach" in hotlap("devices", "--on", "ray://127.0.0.1:7", prefix=fleet.prefix, status=3)["failure"]


@pytest.mark.parametrize("address", ["ray://", "ray://head", "ray://head:port", "ray://head:1/path"])
def test_a_bad_ray_address_is_refused(address):
    with pytest.raises(library.HotlapError, match="ray://host:port"):
        library.devices(on=address)
