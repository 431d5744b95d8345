"""Weights that are already on disk."""

import json
import shutil

import gguf
import pytest

from engine.launch import Planner
from engine.models import Weights, find_folder, find_gguf, gguf_metadata, locate, store
from engine.models.header import entries
from engine.runtime.machine import Machine
from tests.engine.models.helpers import COMMIT, GGUF, TRANSFORMERS, hub_cache, write
from tests.support.models import finish_gguf
from utils.errors import ConfigError


def test_places_are_searched_in_order_without_the_network(hub, settings, tmp_path):
    places = {
        "the baked weights": store.BAKED / "hub",
        "RunPod's model cache": store.RUNPOD_CACHE,
        "Stoker's cache": settings.cache_dir / "hub",
        "the Hugging Face cache": tmp_path / "home" / "hub",
    }
    snapshots = {source: hub_cache(root, "o/r", {"m-Q8_0.gguf": GGUF}) for source, root in places.items()}
    for snapshot in snapshots.values():
        write(snapshot.parent.parent, {f"trees/{COMMIT}.json": b'{"files": {"m-Q8_0.gguf": {}}}'})
    for source, snapshot in snapshots.items():
        assert find_gguf("o/r:Q8_0", settings) == Weights(snapshot / "m-Q8_0.gguf", None, source)
        shutil.rmtree(places[source])
    assert locate("o/r:Q8_0", settings, gguf=True) is None
    assert not hub.requests


@pytest.mark.parametrize(("stored", "asked"), [("org/name", "Org/Name"), ("Org/Name", "org/name")])
@pytest.mark.parametrize("ref", ["main", None])
def test_runpods_cache_is_read_in_either_case_and_never_written(hub, settings, tmp_path, stored, asked, ref):
    snapshot = hub_cache(store.RUNPOD_CACHE, stored, {**TRANSFORMERS, "model.safetensors": b"x"}, ref=ref)
    before = set(tmp_path.rglob("*"))
    assert find_folder(asked, settings).path == snapshot
    assert set(tmp_path.rglob("*")) == before


def test_a_revision_is_never_answered_with_another(settings):
    for commit, ref in (("a" * 40, "main"), ("b" * 40, "v2")):
        hub_cache(store.RUNPOD_CACHE, "o/r", {"m.gguf": GGUF}, commit, ref)

    def found(revision):
        weights = locate("o/r", settings.model_copy(update={"model_revision": revision}), gguf=True)
        return weights and weights.path.parent.name[0]

    assert [found(r) for r in (None, "v2", "b" * 40, "b" * 7, "v3", "c" * 40)] == [*"abbb", None, None]


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": b"{}", "model.safetensors": b"x"},
        TRANSFORMERS,
        {**TRANSFORMERS, "model-00001-of-00002.safetensors": b"x"},
        {"m-Q2_K.gguf": GGUF},
    ],
)
def test_part_of_a_model_in_the_users_cache_is_not_taken_for_the_whole(settings, tmp_path, files):
    hub_cache(tmp_path / "home" / "hub", "o/r", files)
    assert locate("o/r", settings, gguf=False) is None


def test_the_first_layout_still_opens(settings):
    repo = settings.cache_dir / "hub" / "models--org--name"
    listing = json.dumps({"files": {"config.json": 2, "model.safetensors": 1}}).encode()
    write(repo, {"refs/main": COMMIT.encode(), f"listings/{COMMIT}.json": listing})
    write(repo / "snapshots" / COMMIT, {"config.json": b"{}", "model.safetensors": b"x"})
    converted = "converted/v1/5a84b79716842f14/name.gguf"
    write(settings.cache_dir, {converted: GGUF})
    assert locate("Org/Name", settings, gguf=False).path == repo / "snapshots" / COMMIT
    assert locate("Org/Name", settings, gguf=True).path == settings.cache_dir / converted


def test_local_files_and_folders(settings, tmp_path):
    folder = write(tmp_path / "my models", dict.fromkeys(("m-Q8_0.gguf", "m-Q4_K_M.gguf", "sha256-1"), GGUF))
    assert find_gguf("my models", settings).path == folder / "m-Q4_K_M.gguf"
    assert find_gguf(f"{folder}:q8_0", settings).path == folder / "m-Q8_0.gguf"
    assert find_gguf("my models/sha256-1", settings).path == folder / "sha256-1"
    assert find_folder("./my models/m-Q8_0.gguf", settings).path == folder / "m-Q8_0.gguf"


def test_a_neighbours_projector_is_left_alone(settings, tmp_path):
    write(tmp_path, dict.fromkeys(("gemma-Q8_0.gguf", "mmproj-model-f16.gguf"), GGUF))
    assert find_gguf("gemma-Q8_0.gguf", settings).projector == tmp_path / "mmproj-model-f16.gguf"
    write(tmp_path, dict.fromkeys(("qwen-Q8_0.gguf", "mmproj-gemma-f16.gguf"), GGUF))
    assert find_gguf("gemma-Q8_0.gguf", settings).projector == tmp_path / "mmproj-gemma-f16.gguf"
    assert find_gguf("qwen-Q8_0.gguf", settings).projector is None


INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}).encode()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"m.gguf": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"m.gguf": b"<html>"}, "not a GGUF file"),
        ({"m-00001-of-00002.gguf": GGUF}, "missing: m-00002-of-00002.gguf"),
        (
            {**TRANSFORMERS, "model.safetensors.index.json": INDEX, "model-1.safetensors": b"x"},
            "missing: model-2.safetensors",
        ),
        ({"notes.txt": b""}, "no GGUF file, and no config.json"),
    ],
)
def test_a_broken_local_model_is_named(settings, tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        find_folder(str(write(tmp_path / "model", files)), settings)


def test_an_adapters_error_names_its_own_setting(settings):
    with pytest.raises(ConfigError, match="LORA_ADAPTERS"):
        Planner(settings, Machine(), port=1).adapter("/no/such.gguf", gguf=True)


def test_the_header_is_read_past_arrays_and_survives_any_cut(tmp_path):
    path = tmp_path / "m.gguf"
    writer = gguf.GGUFWriter(path, "xverse")
    writer.add_tags(["a", "b"])
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_list(["x", "y"])
    writer.add_token_types([1, 1])
    writer.add_context_length(4321)
    finish_gguf(writer)
    assert gguf_metadata(path) == {"general.architecture": "xverse", "xverse.pooling_type": 1}
    assert dict(entries(path))["xverse.context_length"] == 4321

    whole = path.read_bytes()
    for size in range(whole.index(b"context_length")):
        path.write_bytes(whole[:size])
        assert "xverse.context_length" not in dict(entries(path))
