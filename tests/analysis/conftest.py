import json
from types import SimpleNamespace

import pytest
from analysis import graphs

from hotlap.analysis import process, rounds
from hotlap.cli.app import app
from hotlap.system.worker import InProcess


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = app([str(argument) for argument in arguments], standalone_mode=False) or 0
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=json.loads(out) if "--json" in arguments else None)

    return run


@pytest.fixture
def quickly(monkeypatch):
    """Without worker processes and the untimed calls that spread a run out, which take most of a test's time."""
    monkeypatch.setattr(process, "Worker", InProcess)
    monkeypatch.setattr(rounds, "_PROCESSES", 1)
    monkeypatch.setattr(rounds, "_ROUND_SECONDS", 0.0)


@pytest.fixture
def model(tmp_path):
    return graphs.dense(tmp_path / "dense.onnx")
