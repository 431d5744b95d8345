"""EXTRA_MODELS and LORA_SOURCES in `stoker check` and `stoker deploy`."""

import json
import os
from unittest import mock

import pytest
from click.testing import CliRunner

from stoker.cli import main
from tests.stoker.deploy.conftest import LARGE, MEDIUM, SMALL
from tests.support.models import EMBEDDING_MODEL


@pytest.fixture
def check(user_env, headers_read):
    def run(*flags, **env):
        with mock.patch.dict(os.environ, user_env | {"MODEL_NAME": SMALL, **env}):
            return CliRunner().invoke(main, ["check", *flags]).stdout

    return run


def test_check_shows_on_which_cards_the_models_are_swapped(check):
    env = {"EXTRA_MODELS": f"large={MEDIUM}"}
    assert f"these are swapped: {SMALL}, large." in check("--gpu", "24", **env)
    report = json.loads(check("--gpu", "16", "--json", **env))
    assert not report["fits"] and "EXTRA_MODELS (large): The model needs" in report["answer"]
    groups = {card["gb"]: card["groups"] for card in report["cards"]}
    assert (groups[24], groups[48]) == ([[SMALL], ["large"]], [[SMALL, "large"]])


def test_the_models_of_each_group_fill_the_card_and_no_more(check):
    env = {"EXTRA_MODELS": f"large={MEDIUM},twin={SMALL}", "EMBEDDING_MODEL": EMBEDDING_MODEL}
    report = json.loads(check("--gpu", "24", "--json", **env))
    assert report["answer"].startswith("They fit in 24.0 GB, of which the main model gets 11.")
    assert report["groups"] == [[SMALL, "twin"], ["large"]]
    gigabytes = {name: sum(one["memory_mib"].values()) / 1024 for name, one in report["beside"].items()}
    beside = gigabytes["EMBEDDING_MODEL"]
    assert 23 < beside + gigabytes["EXTRA_MODELS (large)"] <= 24.01
    assert 23 < beside + gigabytes["EXTRA_MODELS (twin)"] + sum(report["memory_mib"].values()) / 1024 <= 24.01


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"EXTRA_MODELS": f"Stoker={MEDIUM}"}, "the name 'Stoker' is taken"),
        ({"EXTRA_MODELS": SMALL}, "is taken"),
        ({"EXTRA_MODELS": f"a={MEDIUM},A={LARGE}"}, "the name 'A' is taken"),
        ({"EXTRA_MODELS": "a="}, "item 1, 'a=', has no source"),
        ({"EXTRA_MODELS": f"a={MEDIUM}", "EXTRA_MODEL_ARGS": "-hf org/b"}, "it names a model"),
        ({"EXTRA_MODELS": f"a={MEDIUM}", "ENGINE": "ollama"}, "Use ENGINE=llama.cpp or vllm"),
        ({"EXTRA_MODELS": f"a={EMBEDDING_MODEL}"}, "EMBEDDING_MODEL"),
        ({"LORA_SOURCES": "acme", "ENGINE_URL": "localhost:1"}, "needs an engine that Stoker starts"),
        ({"LORA_SOURCES": "acme/legal"}, "LORA_SOURCES is not accepted: item 1"),
    ],
)
def test_a_mistake_is_named(check, env, cause):
    report = json.loads(check("--json", **env))
    assert cause in report["problems"][0]


def test_deploy_takes_a_gpu_for_the_largest_model_and_a_disk_for_all(create, plane):
    def deployed(name, **env):
        said = create(SMALL, "--name", name, **env).stderr
        return next(one for one in plane.endpoints.values() if one["name"] == name), said

    alone, _ = deployed("alone")
    several, said = deployed("several", EXTRA_MODELS=f"large={MEDIUM}", LORA_SOURCES="acme")
    assert "these are swapped" in said and several["gpu"]["pools"] != alone["gpu"]["pools"]
    assert several["disk"] >= alone["disk"] + 18 + 8 and several["env"]["LORA_SOURCES"] == "acme"


@pytest.mark.parametrize(
    ("folder", "cause"), [("./adapters", "workers cannot read"), ("/runpod-volume/adapters", "--volume")]
)
def test_a_folder_of_adapters_must_be_on_the_workers_volume(deploy, plane, folder, cause):
    result = deploy(SMALL, "--yes", code=1, LORA_SOURCES=folder)
    assert cause in result.stderr and not plane.endpoints


def test_check_notes_a_limit_that_the_model_cannot_reach(check):
    assert "but the model gives a request only 131,072" in check("--gpu", "80", MAX_MODEL_LEN="200000")
