"""Installing a program from conda-forge."""

import shutil
import subprocess

import pytest

from engine.models import conda
from engine.models.install import ensure_program, prefix_of, read_marker
from tests.engine.models.helpers import kill, result, start
from tests.support.net import until

pytestmark = pytest.mark.real

# A small package stands in for an engine; the other tests run the engines that were installed this way.
INSTALL = "ensure_program('zstd', 'zstd', settings.cache_dir, cuda=True)"


@pytest.mark.slow
async def test_an_install_survives_a_killed_start_and_two_at_once(settings, tmp_path, monkeypatch, caplog):
    cache = settings.cache_dir
    prefix = prefix_of("zstd", cache, cuda=True)
    with start(INSTALL, cache, "killed") as first:
        await until(lambda: "Downloading" in (tmp_path / "killed").read_text() or first.poll() is not None)
        await kill(first)
    assert read_marker(prefix, "zstd") is None

    with start(INSTALL, cache, "a") as a, start(INSTALL, cache, "b") as b:
        program = result(a, "a")
        assert result(b, "b") == program
    assert sum("Installed zstd" in (tmp_path / log).read_text() for log in "ab") == 1
    assert "Zstandard" in subprocess.check_output([program, "--version"], text=True)

    # It has no CUDA build, and every start says so, with no process started to ask again.
    monkeypatch.setattr(subprocess, "Popen", None)
    assert ensure_program("zstd", "zstd", cache, cuda=True) == program
    assert "THE GPU WILL NOT BE USED" in caplog.text

    # A prefix holds its own path, so a copy does not count.
    assert read_marker(shutil.copytree(prefix, tmp_path / "copy"), "zstd") is None


@pytest.mark.parametrize(
    ("platform", "cuda", "specs"),
    [
        ("linux", False, ["==9222 cpu*", "==9222", "* cpu*", "*"]),
        ("linux", True, [*["==9222 cuda*"] * 2, *["* cuda*"] * 2, "==9222 cpu*", "==9222", "* cpu*", "*"]),
        ("darwin", False, ["==9222", "*"]),
    ],
)
def test_the_gpu_comes_first_and_then_the_tested_version(monkeypatch, platform, cuda, specs):
    monkeypatch.setattr(conda.sys, "platform", platform)
    asked = [spec for spec, _, _ in conda.attempts("llama.cpp", cuda=cuda)]
    assert asked == [f"llama.cpp {spec}" for spec in specs]
