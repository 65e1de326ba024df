import importlib.util
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
from remote import servers, stand_ins

AWKWARD = 'it\'s "a" $(touch pwned) `b`, \\t *é'


@dataclass
class Target:
    address: str
    folder: Path
    drop: Callable[[], None]
    """Cut the connection."""

    @property
    def flags(self):
        return ["--on", self.address, "--remote-dir", str(self.folder)]

    @property
    def python_flags(self):
        return [*self.flags, "--remote-python", sys.executable]

    @property
    def keywords(self):
        return {"on": self.address, "remote_dir": str(self.folder)}

    def assert_clean(self, seconds=0.05):
        def is_clean():
            return not list(self.folder.glob("hotlap-run-*")) and not servers.processes_in(self.folder)

        servers.wait_for(is_clean, f"{self.address} to be left clean", seconds)
        assert not list(self.folder.parent.rglob("pwned"))

    def assert_holds_none_of(self, *arrays):
        for file in filter(Path.is_file, self.folder.rglob("*")):
            assert not any(array[-1].tobytes() in file.read_bytes() for array in arrays), file


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    server = servers.Sshd(tmp_path_factory.mktemp("sshd"))
    yield server
    server.stop()


@pytest.fixture(scope="session")
def android(tmp_path_factory):
    running = servers.Android(tmp_path_factory.mktemp("android"))
    yield running
    running.stop()


@pytest.fixture
def ssh(sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLAP_SSH", sshd.client())
    return Target("ssh://board", tmp_path / AWKWARD, sshd.drop)


@pytest.fixture
def adb(android, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(android.bin), prepend=os.pathsep)
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    return Target(f"adb://{android.connect()}", tmp_path / AWKWARD, android.drop)


@pytest.fixture
def devicefarm(tmp_path, monkeypatch):
    tool = stand_ins.write_farm_tool(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)

    def drop():
        os.kill(int(Path(f"{tool}.relay").read_text()), signal.SIGKILL)

    return Target("devicefarm://", tmp_path / AWKWARD, drop)


@pytest.fixture(params=["ssh", "adb", "devicefarm"])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def executorch():
    if not importlib.util.find_spec("executorch"):
        servers.lacking("There is no ExecuTorch")


@pytest.fixture(scope="session")
def runtime(executorch):
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # a socket's path must be short
    with stand_ins.Runtime(folder) as server:
        yield server
        server.shutdown()
    shutil.rmtree(folder)
