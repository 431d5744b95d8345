import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings

from engine.backends.vllm.variables import known_names
from engine.models import store
from stoker.all_settings import GROUPS
from tests.support import models
from tests.support.fake_engine import FakeEngine
from tests.support.hub import Hub
from tests.support.net import serve
from tests.support.worker import llama_cpp
from utils import logs
from utils.settings import Settings, other_workers

pytest.register_assert_rewrite("tests.system.conformance")
hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

_OTHERS = ("RUNPOD_", "OPENAI_", "ANTHROPIC_", "VAST_", "LLAMA_ARG_", "VLLM_", "OLLAMA_", "STOKER_")
_SETTINGS = {name.upper() for group in GROUPS for name in group.model_fields}
_SETTINGS |= {*other_workers.ALIASES, *other_workers.RETIRED, *known_names()}

# Tests share the developer's cache of engines and models, and none of their other settings or keys.
for _name in set(os.environ) - {"STOKER_CACHE"}:
    if _name.upper() in _SETTINGS or _name.upper().startswith(_OTHERS):
        del os.environ[_name]
# Hundreds of tests start a Python, which would each compile the whole project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A background job or `nohup` ignores these, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.environ.update(
    # The SDK's own checks dial a public address.
    RUNPOD_SKIP_AUTO_SYSTEM_CHECKS="true",
    RUNPOD_SKIP_GPU_CHECK="true",
    # llama.cpp's threads spin while they wait for each other, so several crawl on a busy machine.
    LLAMA_ARG_THREADS="1",
    OPENBLAS_NUM_THREADS="1",  # NumPy's do so too, from its import on
)
# Tests read the full log of the programs that they start. One of the quiet log removes this.
os.environ[logs.VERBOSE_VARIABLE] = "true"


def pytest_configure(config):
    """TEST_LLAMA_SERVER comes first on PATH, where the tests and the workers that they start find it."""
    named = os.environ.get("TEST_LLAMA_SERVER")
    if not named:
        return
    program = shutil.which(os.path.expanduser(named))
    if program is None:
        raise pytest.UsageError(f"TEST_LLAMA_SERVER names {named!r}, which is not a program that can run.")
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    models.link_llama_cpp(Path(program).absolute(), Path(folder.name))
    os.environ["PATH"] = f"{folder.name}{os.pathsep}{os.environ['PATH']}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "llama_url" in item.fixturenames:
            item.add_marker("real")


def pytest_collection_finish():
    """Or each full garbage collection would walk all that was imported, and stall a test for a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _away_from_dotenv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def llama_url():
    """A real llama-server on the demo model, named "smol", with two slots of 1,024 tokens."""
    with llama_cpp() as url:
        yield url


@pytest.fixture
async def fake():
    """A fake engine on loopback, at `fake.url`."""
    engine = FakeEngine(slots=64)
    async with serve(engine.routes()) as engine.url:
        yield engine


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
