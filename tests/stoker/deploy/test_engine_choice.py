"""With ENGINE unset, `stoker check` and `stoker deploy` take the engine that the weights need."""

import json
import os
from unittest import mock

import pytest
from click.testing import CliRunner

from stoker.cli import main
from tests.engine.models.helpers import tiny_llama
from tests.stoker.deploy.conftest import SMALL
from tests.support.peft import peft_files

QWEN, WHISPER, TUNED = "org/qwen", "org/whisper", "org/tuned"


@pytest.fixture(scope="module", autouse=True)
def _repositories(shared_hub):
    shared_hub.add(QWEN, tiny_llama({"architectures": ["Qwen3ForCausalLM"]}))
    shared_hub.add(WHISPER, tiny_llama({"architectures": ["WhisperForConditionalGeneration"]}))
    shapes = {"self_attn.q_proj": (32, 32)}
    shared_hub.add(TUNED, peft_files(layers=1, shapes=shapes, base_model_name_or_path=QWEN))


@pytest.fixture
def check(user_env, headers_read):
    def run(model, **env):
        with mock.patch.dict(os.environ, user_env | {"MODEL_NAME": model, **env}):
            return json.loads(CliRunner().invoke(main, ["check", "--gpu", "24", "--json"]).stdout)

    return run


def test_check_says_which_engine_and_why(check):
    assert check(SMALL)["engine"] == "llama.cpp"
    tuned = check(TUNED)
    assert (tuned["engine"], tuned["fits"]) == ("vllm", True)
    assert f"{QWEN} has no GGUF file" in tuned["engine_reason"] and "Qwen3" in tuned["engine_reason"]
    assert f"<{QWEN}>" in tuned["command"] and "--lora-modules" in tuned["command"]
    assert "BASE_MODEL" in check(TUNED, ENGINE="llama.cpp")["answer"]


def test_a_model_that_no_route_reaches_is_refused(check):
    assert "no route of Stoker's reaches it" in check(WHISPER, ENGINE="vllm")["answer"]
    assert "the engine would be vllm" in check(WHISPER)["answer"]


@pytest.mark.slow
def test_a_redeploy_follows_the_weights_but_keeps_an_engine_that_was_named(create, plane):
    def deployed(*words, **env):
        said = create(*words, "--name", "shop", image=None, **env).stderr
        (endpoint,) = plane.endpoints.values()
        assert endpoint["env"]["ENGINE"].replace(".cpp", "") in endpoint["image"]
        return endpoint["env"]["ENGINE"], said

    engine, said = deployed(TUNED)
    assert engine == "vllm" and f"vllm, since {QWEN} has no GGUF file" in said
    assert deployed("org/unreadable", "--gpu", "L4")[0] == "vllm"
    assert deployed("org/folder")[0] == "llama.cpp"
    assert deployed("org/folder", ENGINE="vllm")[0] == "vllm"
    for _ in range(2):
        engine, said = deployed("org/folder")
        assert engine == "vllm" and "an earlier deploy named it" in said
    assert deployed("org/folder", "--unset", "ENGINE")[0] == "llama.cpp"
