"""Which models are refused, and where a reranker's doubled copy lies."""

import json
import re
import shutil
from pathlib import Path

import pytest

from engine.backends.llamacpp import LlamaCpp
from engine.backends.ollama import Ollama
from engine.backends.vllm import Vllm
from engine.launch import Planner
from engine.models import doubled, find_folder, find_gguf, store
from engine.models.convert import examine
from engine.models.names import parse
from engine.models.wordpiece import WordPiece
from engine.runtime.machine import Machine
from engine.supervisor.planning import Planning
from tests.engine.models.helpers import zero
from tests.support import models
from tests.system.retrieval import rig
from utils.errors import ConfigError
from utils.routes import Task
from utils.settings import Settings

POOLER = ("cls.weight", "cls.bias")


def plan(env, task=None, backend=LlamaCpp, **options):
    env = {"STOKER_CACHE": "cache", "ENGINE_COMMAND": models.llama_server(), **env}
    settings = Settings.load({name: str(value) for name, value in env.items()})
    return backend(settings).plan(Planner(settings, Machine(), 0, task=task, **options))


def served_file(launch):
    (path,) = [launch.command[at + 1] for at, word in enumerate(launch.command) if word == "-m"]
    return Path(path)


def original(name):
    return find_folder(name, Settings(stoker_cache=models.CACHE)).path


@pytest.mark.real
@pytest.mark.parametrize("task", [None, Task.RERANK])
@pytest.mark.parametrize("flags", ["--reranking", "--embeddings --pooling rank"])
@pytest.mark.parametrize("model", [models.demo_gguf, models.embedding_gguf])
def test_a_model_without_a_classifier_is_not_made_to_rerank(model, flags, task):
    with pytest.raises(ConfigError, match="no rerank model: it has no classifier"):
        plan({"MODEL_NAME": model(), "ENGINE_ARGS": flags}, task)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"without": (*POOLER, "bert.pooling_type")}, "lacks the reranker's pooler"),  # as llama.cpp converts
        ({"without": ("token_types.weight",)}, "this kind of BERT"),
        ({"keys": {"bert.classifier.output_labels": ["no", "yes"]}}, "several labels"),
    ],
)
def test_a_reranker_that_would_score_wrongly_is_refused(tmp_path, change, said):
    path = rig.tiny_reranker(tmp_path / "m.gguf", **change)
    for env in ({"MODEL_NAME": path}, {"ENGINE_ARGS": f"-m {path}"}):
        with pytest.raises(ConfigError, match=said):
            plan(env)


@pytest.mark.real
def test_a_check_refuses_from_the_header_on_the_hub(hub, tmp_path):
    hub.add("o/r", {"m.gguf": rig.tiny_reranker(tmp_path / "m.gguf", without=POOLER)})
    with pytest.raises(ConfigError, match="lacks the reranker's pooler"):
        plan({"MODEL_NAME": "o/r"}, Task.RERANK, dry_run=True)
    assert not Path("cache/hub").exists()


@pytest.mark.real
def test_a_reranker_is_refused_with_another_pooling_and_on_ollama():
    with pytest.raises(ConfigError, match="turn its classifier off"):
        plan({"MODEL_NAME": models.rerank_gguf(), "ENGINE_ARGS": "--pooling mean"})
    with pytest.raises(ConfigError, match="a reranker, which Ollama cannot run"):
        plan({"MODEL_NAME": models.rerank_gguf()}, backend=Ollama)


@pytest.mark.real
def test_a_chat_model_is_no_reranker_on_vllm_unless_it_is_given_a_classifier():
    env = {"MODEL_NAME": models.demo_folder(), "ENGINE_COMMAND": "true"}
    with pytest.raises(ConfigError, match="no rerank model: it has no classifier"):
        plan(env, Task.RERANK, Vllm)
    assert "classify" in plan(env | {"ENGINE_ARGS": "--convert classify"}, Task.RERANK, Vllm).command


@pytest.mark.real
def test_a_released_conversion_needs_neither_its_source_nor_a_cache_to_write(settings, monkeypatch):
    """The baked layout is the released one, without the safetensors, and the cache cannot be made."""
    converted = models.rerank_gguf()
    snapshot = original(models.RERANK_MODEL)
    for file in (converted, snapshot.parents[1] / "refs/main", store.listing_path(snapshot)):
        baked = store.BAKED / file.relative_to(models.CACHE)
        baked.parent.mkdir(parents=True)
        baked.symlink_to(file)
    (store.BAKED / snapshot.relative_to(models.CACHE)).mkdir(parents=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("file").touch()

    launch = plan({"MODEL_NAME": models.RERANK_MODEL, "STOKER_CACHE": "file/cache"}, Task.RERANK)
    assert launch.weights.path == find_gguf(models.RERANK_MODEL, settings).path
    assert launch.weights.source == "the baked weights"
    assert doubled.MARK in doubled.header.gguf_metadata(served_file(launch))


def test_a_copy_in_the_temporary_folder_is_written_again_once_that_is_emptied(tmp_path):
    Path("file").touch()  # so that no cache can be made
    env = {"MODEL_NAME": rig.tiny_reranker(tmp_path / "m.gguf"), "STOKER_CACHE": "file/cache"}
    worker = Settings.load({"ENGINE_COMMAND": "true"} | {name: str(value) for name, value in env.items()})
    planning = Planning(LlamaCpp(worker), Planner(worker, Machine(), 0))
    shutil.rmtree(served_file(planning.launch).parent)
    planning.renew()
    assert doubled.MARK in doubled.header.gguf_metadata(served_file(planning.launch))


def test_the_copy_is_kept_until_it_is_damaged_and_may_itself_be_named(tmp_path):
    env = {"ENGINE_ARGS": f"--model {rig.tiny_reranker(tmp_path / 'm.gguf')}"}
    copy = served_file(plan(env))
    first = copy.stat().st_ino
    whole = copy.read_bytes()
    assert "--model" not in plan(env).command and copy.stat().st_ino == first
    assert served_file(plan({"MODEL_NAME": copy})) == copy

    zero(copy, 64, keep_time=True)
    assert served_file(plan(env)).read_bytes() == whole


@pytest.mark.real
@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name"),
        ("tokenizer_config.json", {"do_lower_case": False}, "do_lower_case"),
        ("tokenizer_config.json", {"strip_accents": False}, "strip_accents"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pool by the mean"),
    ],
)
def test_the_converter_refuses_what_would_change_the_numbers(tmp_path, file, change, said):
    source = original(models.EMBEDDING_MODEL)
    for path in source.rglob("*.json"):
        copy = tmp_path / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(path.read_bytes())
    (tmp_path / file).write_text(json.dumps(json.loads((source / file).read_text()) | change))
    with pytest.raises(ConfigError, match=re.escape(said)):
        examine(parse(str(tmp_path)), tmp_path, ["model.safetensors"])


@pytest.mark.parametrize(
    ("more", "pieces"),
    [
        ([], ["▁a", "e"]),
        (["é"], ["▁a", "é"]),
        (["é", "▁A"], ["▁A", "é"]),
    ],
)
def test_letter_case_and_accents_are_kept_if_the_vocabulary_has_them(more, pieces):
    vocabulary = ["[UNK]", "[CLS]", "[SEP]", "▁a", "e", *more]
    assert [vocabulary[token] for token in WordPiece(vocabulary).encode("Aé")] == pieces
