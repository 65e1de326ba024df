import pytest
from raw import repositories as made


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(autouse=True)
def _one_cache(cache, shelf, monkeypatch):
    """So that each folder is exported once."""
    monkeypatch.setenv("HOTLAP_CACHE", str(shelf / "cache"))


@pytest.fixture(scope="session")
def classifier(shelf):
    return made.text_model(shelf / "reviews.v1")


@pytest.fixture(scope="session")
def viewer(shelf):
    return made.picture_model(shelf / "viewer")


@pytest.fixture(scope="session")
def listener(shelf):
    return made.sound_model(shelf / "listener")
