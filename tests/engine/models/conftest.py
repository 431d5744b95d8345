import pytest

from engine.models import store
from tests.support.hub import Hub
from utils.settings import Settings


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """An empty cache, with every other place that is searched moved into the test's folder."""
    monkeypatch.setattr(store, "BAKED", tmp_path / "baked")
    monkeypatch.setattr(store, "RUNPOD_CACHE", tmp_path / "runpod")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    return Settings(stoker_cache=tmp_path / "cache")


@pytest.fixture
def hub(settings, monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        yield hub
