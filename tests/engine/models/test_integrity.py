"""Damage to cached weights is noticed and mended, and an ordinary start reads none of them."""

import hashlib
import json
import os
import random
import shutil
import subprocess

import pytest
from click.testing import CliRunner

from engine.backends.ollama import launch as ollama_launch
from engine.backends.ollama import store as ollama
from engine.launch import Planner
from engine.models import Weights, find_folder, find_gguf, integrity, locate, names, preload, store
from engine.runtime.machine import Machine
from stoker import cli
from tests.engine.models.helpers import GGUF, TRANSFORMERS, hub_cache, tiny_llama, write, zero
from tests.support import models
from utils.errors import ConfigError, HostError

pytestmark = pytest.mark.processes

MB = 10**6
BIG = b"GGUF" + random.Random(0).randbytes(11 * MB)
SHARDS = {"m-00001-of-00002.gguf": GGUF, "m-00002-of-00002.gguf": BIG, "mmproj-F16.gguf": GGUF + b"eyes"}


@pytest.fixture
def ordinary(monkeypatch):
    """Calls a function, and fails if that hashes a file or starts a process."""

    def call(find, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(integrity, "digest_of", None)
            patch.setattr(subprocess, "Popen", None)
            return find(*arguments)

    return call


@pytest.fixture
def fetch(settings, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "STOKER_CACHE": str(settings.cache_dir)})
    os.environ["ENGINE_COMMAND"] = "true"
    monkeypatch.setattr("utils.logs.configure", lambda *_, **__: None)
    return lambda name: CliRunner().invoke(cli.main, ["fetch", name])


def plan_ollama(settings, model, **options):
    """Where a start on Ollama would take its model from."""
    own = settings.model_copy(update={"model_name": model, "engine_command": ("true",)})
    _, origin = ollama_launch.plan(Planner(own, Machine(), 0, **options))
    return origin


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def as_released(cache, files, commit):
    """Lay o/r out as release 84051fc did, with no records, and return the snapshot."""
    repo = cache / "hub" / "models--o--r"
    listing = {"files": {name: len(content) for name, content in files.items()}}
    write(repo, {f"listings/{commit}.json": json.dumps(listing).encode(), "refs/main": commit.encode()})
    return write(repo / "snapshots" / commit, files)


def as_recorded(cache, files, commit):
    snapshot = as_released(cache, files, commit)
    for name, content in files.items():
        integrity.Verifier(cache).vouch(snapshot / name, hashlib.sha256(content).hexdigest())
    return snapshot


def hide_change(cache, path):
    """Make a file's record agree with its times, as it would after a fault of the disk itself."""
    integrity.Verifier(cache).vouch(path, integrity.read_record(cache, path).digest)


def test_zeros_in_a_shard_and_a_projector_are_mended_at_the_same_commit(hub, settings, ordinary):
    hub.add("o/r", SHARDS)
    weights = find_gguf("o/r", settings)
    assert ordinary(find_gguf, "o/r", settings).path == weights.path

    hub.add("o/r", dict.fromkeys(SHARDS, GGUF + b" of a later commit"))
    hub.served.clear()
    zero(weights.path.with_name("m-00002-of-00002.gguf"), 10 * MB)
    zero(weights.projector, keep_time=True)
    assert locate("o/r", settings, gguf=True) is None
    assert contents(find_gguf("o/r", settings).path.parent) == SHARDS
    assert hub.downloaded == {"m-00002-of-00002.gguf", "mmproj-F16.gguf"}
    assert ordinary(find_gguf, "o/r", settings).path == weights.path


def test_offline_a_damaged_file_is_named_and_no_older_commit_stands_in(hub, settings, monkeypatch):
    files = {**TRANSFORMERS, "model.safetensors": b"weights"}
    as_recorded(settings.cache_dir, files, "a" * 40)
    snapshot = as_recorded(settings.cache_dir, files, "b" * 40)
    write(snapshot.parent.parent, {"refs/main": b"b" * 40 + b"\n" + b"a" * 40})
    zero(snapshot / "tokenizer.json", 1)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(HostError, match=r"b/tokenizer.json is damaged.*HF_HUB_OFFLINE"):
        find_folder("o/r", settings)
    # The path that `stoker fetch` printed is no way round it.
    with pytest.raises(ConfigError, match=r"tokenizer.json is damaged.*stoker fetch"):
        find_folder(str(snapshot), settings)


def test_fetch_finds_damage_that_left_no_trace_and_fails_unless_it_can_mend_it(hub, settings, fetch):
    path = as_recorded(settings.cache_dir, {"m.gguf": BIG}, hub.add("o/r", {"m.gguf": BIG})) / "m.gguf"
    zero(path, 10 * MB)
    hide_change(settings.cache_dir, path)

    hub.status = 404
    failed = fetch("o/r")
    assert failed.exit_code != 0 and "m.gguf is damaged" in failed.output
    assert locate("o/r", settings, gguf=True) is None
    hub.status = None
    assert fetch("o/r").exit_code == 0
    assert path.read_bytes() == BIG


def test_a_copied_cache_is_verified_once_and_not_downloaded(hub, settings, tmp_path, ordinary):
    as_recorded(tmp_path / "first", SHARDS, "a" * 40)
    shutil.copytree(tmp_path / "first", settings.cache_dir)
    with pytest.raises(TypeError, match="not callable"):
        ordinary(find_gguf, "o/r", settings)
    assert find_gguf("o/r", settings) == ordinary(find_gguf, "o/r", settings)
    assert not hub.requests


@pytest.mark.parametrize("place", ["baked", "cache"])
def test_weights_in_an_image_are_not_hashed_until_they_change(
    settings, tmp_path, ordinary, monkeypatch, place
):
    as_recorded(tmp_path / "build", {"m.gguf": GGUF}, "a" * 40)
    image = shutil.copytree(tmp_path / "build", tmp_path / place)
    for path in image.rglob("*"):
        os.utime(path, (0, path.stat().st_mtime_ns // 10**9))
    monkeypatch.setattr(integrity, "ROOT_DISK", tmp_path)
    zero(ordinary(find_gguf, "o/r", settings).path)
    assert locate("o/r", settings, gguf=True) is None


def test_damage_in_a_place_that_is_only_read_is_mended_in_the_cache(hub, settings, tmp_path, ordinary):
    commit = hub.add("o/r", {"m.gguf": GGUF})
    links = []
    for root in (store.RUNPOD_CACHE, tmp_path / "home" / "hub"):
        repo = root / "models--o--r"
        blob = f"blobs/{hashlib.sha256(GGUF).hexdigest()}"
        trees = {f"trees/{commit}.json": b'{"files": {"m.gguf": {}}}', "refs/main": commit.encode()}
        write(repo, {blob: GGUF, **trees})
        links.append(repo / "snapshots" / commit / "m.gguf")
        links[-1].parent.mkdir(parents=True)
        links[-1].symlink_to(f"../../{blob}")

    for link in links:
        assert ordinary(find_gguf, "o/r", settings).path == link
        while link.stat().st_ctime_ns <= link.lstat().st_ctime_ns:  # the clock of a disk is coarse
            zero(link)
        mended = find_gguf("o/r", settings)
    assert mended.path.is_relative_to(settings.cache_dir) and mended.path.read_bytes() == GGUF
    assert all(link.read_bytes() != GGUF for link in links)
    assert ordinary(find_gguf, "o/r", settings).path == mended.path


def test_a_released_cache_opens_offline_and_is_verified_once_the_hub_answers(
    hub, settings, monkeypatch, ordinary
):
    files = {**TRANSFORMERS, "model.safetensors": b"some weights"}
    snapshot = as_released(settings.cache_dir, files, hub.add("o/r", files))
    zero(snapshot / "model.safetensors")
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert find_folder("o/r", settings).path == ordinary(find_folder, "o/r", settings).path == snapshot
        with integrity.audit(), pytest.raises(HostError, match=r"Cannot verify .*HF_HUB_OFFLINE"):
            find_folder("o/r", settings)

    assert contents(find_folder("o/r", settings).path) == files
    assert hub.downloaded == {"model.safetensors"}
    assert ordinary(find_folder, "o/r", settings).path == snapshot


def test_a_conversion_is_mended_with_or_without_a_record_and_never_from_a_damaged_source(
    hub, settings, monkeypatch, ordinary
):
    files = tiny_llama()
    snapshot = as_recorded(settings.cache_dir, files, hub.add("o/r", files))
    path = find_gguf("o/r", settings).path
    right = path.read_bytes()
    assert ordinary(find_gguf, "o/r", settings).path == path

    zero(path, 64, keep_time=True)
    zero(snapshot / "model.safetensors")
    assert find_gguf("o/r", settings).path.read_bytes() == right
    assert hub.downloaded == {"model.safetensors"}

    # As release 84051fc left it.
    shutil.rmtree(settings.cache_dir / "verified")
    zero(path, 64)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert find_gguf("o/r", settings).path.read_bytes() == right
    assert ordinary(find_gguf, "o/r", settings).path == path


def test_a_projector_that_another_program_left_out_is_fetched(hub, settings, tmp_path, ordinary):
    files = {"m-Q4_K_M.gguf": GGUF, "mmproj-F16.gguf": GGUF}
    hub_cache(tmp_path / "home" / "hub", "o/r", {"m-Q4_K_M.gguf": GGUF}, hub.add("o/r", files))
    assert find_gguf("o/r", settings).projector.name == "mmproj-F16.gguf"

    text = {"m-Q4_K_M.gguf": GGUF}
    snapshot = hub_cache(
        tmp_path / "home" / "hub", "o/text", text, hub.add("o/text", {**text, "LICENSE": b"x"})
    )
    assert find_gguf("o/text", settings).path.parent == snapshot
    assert ordinary(find_gguf, "o/text", settings).path.parent == snapshot


@pytest.mark.parametrize("changed", ["original", "copy"])
def test_a_local_copy_is_dropped_if_it_or_its_original_changes(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(preload, "_SHARE_OF_DISK_KEPT", 0)
    original = Weights(write(tmp_path, {"m.gguf": GGUF}) / "m.gguf", None, "a volume")
    preloading = preload.Preload(original, "copy", may_copy=True)
    copy = preloading.weights()
    assert copy != original
    (original if changed == "original" else copy).path.write_bytes(GGUF + b"!")
    assert preloading.weights() == original


@pytest.mark.real
@pytest.mark.parametrize("damage", ["link", "template", "manifest"])
def test_a_damaged_import_into_ollama_is_made_again(settings, tmp_path, damage):
    model = str(models.demo_gguf())
    origin = plan_ollama(settings, model)
    manifest = ollama.manifest_path(origin.store, origin.stored_as)
    (link,) = (blob for blob in origin.store.glob("blobs/*") if blob.is_symlink())
    others = {path: path.read_bytes() for path in (manifest, *origin.store.glob("blobs/*")) if path != link}
    if damage == "link":
        link.unlink()
        link.symlink_to(write(tmp_path, {"other.gguf": GGUF}) / "other.gguf")
    elif damage == "template":
        zero(next(path for path, content in others.items() if b"{{" in content))
    else:
        zero(manifest)
    assert plan_ollama(settings, model).store == origin.store
    assert os.readlink(link) == model
    assert {path: path.read_bytes() for path in others} == others


def test_a_damaged_blob_that_ollama_pulled_makes_way_for_a_new_pull(
    settings, tmp_path, monkeypatch, ordinary
):
    monkeypatch.setattr(ollama, "BAKED", store.BAKED)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    cache = settings.cache_dir
    folder = ollama.for_pull("smol", cache)
    digests = {hashlib.sha256(content).hexdigest(): content for content in (GGUF, b"{}")}
    write(folder, {f"blobs/sha256-{digest}": content for digest, content in digests.items()})
    model, config = ({"digest": f"sha256:{digest}"} for digest in digests)
    manifest = ollama.manifest_path(folder, "smol")
    write(manifest.parent, {manifest.name: json.dumps({"layers": [model], "config": config}).encode()})
    assert ordinary(ollama.holding, "smol", settings) == folder

    blob = folder / "blobs" / model["digest"].replace(":", "-")
    while blob.stat().st_ctime_ns <= manifest.stat().st_ctime_ns:  # the clock of a disk is coarse
        zero(blob, keep_time=True)
    plan_ollama(settings, "smol", dry_run=True)
    assert blob.exists()
    assert plan_ollama(settings, "smol").store == folder
    assert not blob.exists() and not manifest.exists()


@pytest.mark.parametrize(
    ("name", "revision", "meant"),
    [("o/r", "Main", "main"), ("o/r@ABCDEF1", "abcdef12", "abcdef12"), ("o/r@V1", "MAIN", "V1")],
)
def test_main_and_commits_are_read_in_any_letter_case(name, revision, meant):
    assert names.parse(name, revision).revision == meant
