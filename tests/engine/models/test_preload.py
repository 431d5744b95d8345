"""Weights on a network volume are read ahead or copied. `make bench-bare` does it on a real FUSE mount."""

import logging
import os
import random
import shutil
import types

import pytest

from engine import Engine
from engine.engines import Engines
from engine.models import Weights, preload
from tests.support import models
from tests.support.net import until
from utils.settings import Settings

CONTENT = random.Random(0).randbytes(2 * preload.PIECE_BYTES + 5)


@pytest.fixture
def volume(tmp_path, monkeypatch, caplog):
    """Call it with a kind of file system. The weights have two shards and a projector."""
    caplog.set_level(logging.INFO)
    (folder := tmp_path / "a volume").mkdir()
    files = [folder / name for name in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj.gguf")]
    for number, file in enumerate(files):
        file.write_bytes(CONTENT[number:])
    monkeypatch.setattr(preload, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=9e9, total=1e10))

    def mounted(kind, cached=(False, True)):
        place = str(folder).replace(" ", r"\040")
        preload.MOUNTS.write_text(f"/dev/a / ext4 rw 0 0\nserver {place} {kind} rw 0 0\n")
        looks = iter(cached)
        monkeypatch.setattr(preload, "_is_cached", lambda _: next(looks))
        return Weights(files[0], files[2], "a volume")

    return mounted


@pytest.mark.parametrize(
    ("kind", "cached", "may_copy", "said"),
    [
        ("fuse.mfs", (False, True), True, "copied"),
        ("fuse", (False, True), False, "read ahead in"),
        ("fuse", (True,), True, "read ahead in"),
        ("nfs4", (False, True), True, "read ahead in"),
        ("nfs4", (False, False), True, "copied"),
        ("fuse", (False, False), False, "keeps no cache"),
    ],
)
async def test_the_way_suits_the_mount(volume, caplog, kind, cached, may_copy, said):
    weights = volume(kind, cached)
    used = preload.Preload(weights, "auto", may_copy).weights()
    await until(lambda: said in caplog.text, explain=lambda: caplog.text)
    assert (used != weights) is (said == "copied")
    files = [used.path, used.path.with_name("m-00002-of-00002.gguf"), used.projector]
    assert [file.read_bytes() for file in files] == [CONTENT, CONTENT[1:], CONTENT[2:]]


@pytest.mark.parametrize(
    ("kind", "mode"), [("ext4", "auto"), ("fuse.fuse-overlayfs", "auto"), ("nfs", "off")]
)
def test_a_local_disk_is_left_alone(volume, monkeypatch, kind, mode):
    weights = volume(kind)
    monkeypatch.delattr(preload.Preload, "_run")
    assert preload.Preload(weights, mode, True).weights() == weights


async def test_memory_and_disk_set_the_limits(volume, monkeypatch, caplog):
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: read.append(1) or preadv(*arguments))
    monkeypatch.setattr(preload, "ram_bytes", lambda: 4 * preload.PIECE_BYTES)
    weights = volume("fuse")
    assert preload.Preload(weights, "auto", True).weights() == weights
    await until(lambda: "read ahead in" in caplog.text)
    assert len(read) == 2

    monkeypatch.setattr(preload, "ram_bytes", lambda: 1 << 40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1.5e9, total=1e10))
    assert preload.Preload(volume("fuse"), "auto", True).weights() == weights
    await until(lambda: caplog.text.count("read ahead in") == 2)


async def test_a_copy_that_fails_leaves_the_engine_the_original(volume, monkeypatch, caplog):
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    weights = volume("fuse")
    assert preload.Preload(weights, "auto", True).weights() == weights and "disk is full" in caplog.text
    await until(lambda: "read ahead in" in caplog.text)


@pytest.mark.real
async def test_llama_cpp_runs_from_the_copy(monkeypatch):
    monkeypatch.setattr(preload, "_SHARE_OF_DISK_KEPT", 0)
    async with Engines(
        Settings.load({**os.environ, "PRELOAD_WEIGHTS": "copy", "MAX_MODEL_LEN": "512"})
    ) as engines:
        assert "Paris" in await Engine().chat("What is the capital of France?", temperature=0, max_tokens=9)
        copy = engines.main._launch.weights.path
        assert copy.name == models.demo_gguf().name and copy != models.demo_gguf()
        assert str(copy) in engines.main._launch.command
