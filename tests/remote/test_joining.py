"""Joining Ray. Its client server dies at start too seldom to wait for, so a stand-in fails as Ray then does."""

from types import SimpleNamespace

import pytest

from hotlap.errors import DeviceError
from hotlap.remote.ray import connect
from hotlap.remote.target import Remote

CRASH = ConnectionAbortedError("Initialization failure from server: Starting Ray client server failed. See its log")


@pytest.fixture
def join(monkeypatch):
    monkeypatch.setattr(connect, "_is_client_server", lambda remote: True)

    def join(*failures):
        left = list(failures)

        def init(address, **_):
            join.steps.append(address)
            if left:
                raise left.pop(0)

        ray = SimpleNamespace(init=init, shutdown=lambda: join.steps.append("shutdown"))
        connect._join(ray, Remote.of("ray://head:10001"))

    join.steps = []
    return join


def test_a_crashed_client_server_is_tried_again(join):
    join(CRASH, CRASH)
    assert join.steps == ["ray://head:10001", "shutdown"] * 2 + ["ray://head:10001"]


@pytest.mark.parametrize(("failure", "tries"), [(CRASH, 4), (RuntimeError("Version mismatch"), 1)])
def test_a_lasting_failure_is_reported(join, failure, tries):
    with pytest.raises(DeviceError, match=f"Could not join ray://head:10001: .*{str(failure)[:16]}"):
        join(*[failure] * 9)
    assert join.steps == ["ray://head:10001", "shutdown"] * tries
