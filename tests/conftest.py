import os

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test gets an empty cache, and none of the user's settings."""
    for name in [name for name in os.environ if name.startswith("HOTLAP_") and not name.startswith("HOTLAP_TEST")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOTLAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True, scope="session")
def _own_record_of_trusted_code(tmp_path_factory):
    """For the whole run, since tests share plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
