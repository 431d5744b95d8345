"""A cache on object storage, such as a global volume of RunPod's: workers read it, and `fetch` fills it."""

import contextlib
import os
import signal

import pytest

from engine.models import find_gguf, locate
from tests.engine.models.helpers import GGUF, result, start
from tests.support.object_storage import sitecustomize
from tests.support.worker import ROOT, STOKER, run
from utils.settings import Settings

FIND = "find_gguf('o/r', settings).path"
# Locks seem to work here, as they do within one machine on FUSE.
BUCKET = "link-fails symlink-fails chmod-fails rename-copies"


@pytest.fixture
def volume(tmp_path, monkeypatch):
    folder = tmp_path / "volume"
    folder.mkdir()
    monkeypatch.setattr(sitecustomize, "MOUNT", str(folder))
    monkeypatch.setenv("OBJECT_STORAGE", str(folder))
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(sitecustomize.__file__))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "disk"))
    return folder


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_volume_that_lacks_nothing_is_the_cache(volume):
    settings = Settings(stoker_cache=volume / "stoker")
    assert (settings.cache_dir, settings.read_only_cache) == (volume / "stoker", None)
    assert not files_in(volume)


@pytest.mark.parametrize("fault", [name for name in sitecustomize.FAULTS if name != "killed-in-a-write"])
def test_with_any_one_fault_everything_is_written_to_the_local_disk(volume, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(*sitecustomize.faulty(fault))
    monkeypatch.setattr("utils.settings.VOLUME", volume)
    settings = Settings()
    assert (settings.cache_dir, settings.read_only_cache) == (tmp_path / "disk/stoker", volume / "stoker")
    assert not files_in(volume)


def test_workers_that_start_together_leave_the_volume_alone(hub, volume, tmp_path, monkeypatch):
    hub.add("o/r", {"m.gguf": GGUF})
    monkeypatch.setenv("OBJECT_STORAGE_FAULTS", f"flock-ignored {BUCKET}")
    with contextlib.ExitStack() as stack:
        workers = {}
        for name in "ab":
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
            workers[f"{name}.log"] = stack.enter_context(start(FIND, volume, f"{name}.log"))
        assert [result(worker, log).read_bytes() for log, worker in workers.items()] == [GGUF, GGUF]
    assert "has no file locks" in (tmp_path / "a.log").read_text()
    assert not files_in(volume)


async def test_fetch_fills_the_volume_and_a_killed_one_leaves_nothing_in_use(
    hub, volume, tmp_path, monkeypatch
):
    hub.add("o/r", {"m.gguf": GGUF, "mmproj-F16.gguf": GGUF + b" eyes"})
    env = {
        "STOKER_CACHE": volume,
        "ENGINE_COMMAND": "true",
        "XDG_CACHE_HOME": tmp_path / "pod",
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)]),
    }
    monkeypatch.setattr(*sitecustomize.faulty("link-fails"))
    worker = Settings(stoker_cache=volume)

    killed = await run(
        [*STOKER, "fetch", "o/r"], env | {"OBJECT_STORAGE_FAULTS": f"{BUCKET} killed-in-a-write"}
    )
    assert killed.returncode == -signal.SIGKILL
    assert list(volume.rglob("m.gguf")) and locate("o/r", worker, gguf=True) is None

    fetched = await run([*STOKER, "fetch", "o/r"], env | {"OBJECT_STORAGE_FAULTS": BUCKET})
    assert fetched.returncode == 0, fetched.stderr
    hub.requests.clear()
    before = files_in(volume)
    monkeypatch.setattr("engine.models.integrity.digest_of", None)
    weights = find_gguf("o/r", worker)
    assert (weights.source, str(weights.path)) == ("the volume", fetched.stdout.strip())
    assert (weights.path.read_bytes(), weights.projector.read_bytes()) == (GGUF, GGUF + b" eyes")
    assert files_in(volume) == before and not hub.requests
