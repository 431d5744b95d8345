"""Endpoints that were set up for worker-vllm or inference-worker, and the jobs that their clients send."""

import json

import pytest

from stoker import lifecycle
from tests.support import models
from tests.support.fake_queue import events
from tests.system.conformance.rig import QUESTION, outputs, running
from utils.errors import ConfigError
from utils.settings import DEMO_MODEL, Settings, other_workers

VLLM = {"ENGINE": "vllm"}


@pytest.mark.parametrize(
    ("env", "field", "value"),
    [
        ({"OPENAI_SERVED_MODEL_NAME_OVERRIDE": "theirs"}, "served_model_name", "theirs"),
        (
            {"OPENAI_SERVED_MODEL_NAME_OVERRIDE": "theirs", "SERVED_MODEL_NAME": "ours"},
            "served_model_name",
            "ours",
        ),
        (
            {"OPENAI_SERVED_MODEL_NAME_OVERRIDE": "theirs", "SERVED_MODEL_NAME": " "},
            "served_model_name",
            "theirs",
        ),
        ({**VLLM, "VLLM_EXTRA_ARGS": """--a '{"b": 1}'"""}, "engine_args", ("--a", '{"b": 1}')),
        ({**VLLM, "VLLM_STARTUP_TIMEOUT": "90"}, "startup_timeout", 90),
        ({**VLLM, "TRUST_REMOTE_CODE": "1"}, "trust_remote_code", True),
        ({**VLLM, "MAX_MODEL_LEN": "auto"}, "max_model_len", None),
        ({**VLLM, "MAX_MODEL_LEN": "0"}, "max_model_len", None),
        ({**VLLM, "MAX_MODEL_LEN": "25.6k"}, "max_model_len", 25600),
        ({**VLLM, "LORA_MODULES": '{"name": "a", "path": "x/y"}'}, "lora_adapters", ("a=x/y",)),
        ({**VLLM, "LORA_MODULES": "a=x/y b=x/z"}, "lora_adapters", ("a=x/y", "b=x/z")),
        ({**VLLM, "LORA_MODULES": "[]"}, "lora_adapters", ()),
        ({**VLLM, "LLAMA_SERVER_CMD_ARGS": "-ngl 9"}, "engine_args", ()),
        ({"VLLM_EXTRA_ARGS": "--dtype half", "MODEL": "x/y"}, "engine_args", ()),
        ({"LLAMA_CACHED_MODEL": "x/y", "LLAMA_CACHED_GGUF_PATH": "q4/m.gguf"}, "model_name", "x/y/q4/m.gguf"),
        (
            {"LLAMA_SERVER_CMD_ARGS": '--a {"b":1}  -np 2 -c 8'},
            "engine_args",
            ("--a", '{"b":1}', "-np", "2", "-c", "8"),
        ),
    ],
)
def test_their_variables_are_read_as_stokers(env, field, value):
    assert getattr(Settings.load(env), field) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [("VLLM_STARTUP_TIMEOUT", "soon"), ("VLLM_EXTRA_ARGS", "--a 'b"), ("LORA_MODULES", '[{"name": "a"}]')],
)
def test_a_wrong_value_is_reported_under_the_name_that_was_set(name, value):
    with pytest.raises(ConfigError, match=f"^{name}"):
        Settings.load({**VLLM, name: value})


def test_retired_and_overruled_variables_warn_once_at_start_up(monkeypatch):
    env = {"SWAP_SPACE": "4", "DEVICE": "auto", "ROPE_SCALING": "None", "RAW_OPENAI_OUTPUT": "True"}
    env |= {**VLLM, "ENGINE_ARGS": "--a", "VLLM_EXTRA_ARGS": "--b", "LLAMA_CACHED_MODEL": "x/y"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("utils.logs.configure", lambda level, **options: None)
    warned = []
    monkeypatch.setattr(
        lifecycle.logging.getLogger("stoker.settings"), "warning", lambda _, line: warned.append(line)
    )
    lifecycle.prepare()
    Settings.load()
    assert warned == [
        "LLAMA_CACHED_MODEL is ignored: it is for llama.cpp, and ENGINE is vllm.",
        "VLLM_EXTRA_ARGS is ignored, because ENGINE_ARGS is set.",
        "DEVICE, SWAP_SPACE are retired and ignored: vLLM no longer has such an option.",
    ]


def test_common_words_are_not_taken_for_vllms_on_other_engines():
    assert list(other_workers.notices({"DEVICE": "cuda", "TASK": "x", "MODEL": "y"}, "llama.cpp")) == []


@pytest.mark.real
async def test_an_inference_worker_endpoint_keeps_its_model_and_its_whole_context(tmp_path, monkeypatch):
    gguf = models.demo_gguf()
    snapshot = tmp_path / "hub/models--someone--smol-gguf/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "smol.gguf").symlink_to(gguf)
    monkeypatch.setattr("engine.models.store.RUNPOD_CACHE", tmp_path / "hub")
    env = {"LLAMA_CACHED_MODEL": "Someone/Smol-GGUF", "LLAMA_CACHED_GGUF_PATH": "smol.gguf"}
    env |= {"LLAMA_SERVER_CMD_ARGS": "--ctx-size 512 -ngl 999", "MAX_CONCURRENCY": "8"}
    async with running(env) as supervisor:
        profile = await supervisor.link.ready()
        assert (profile.context, profile.served) == (512, "Someone/Smol-GGUF/smol.gguf")
        (reply,) = await outputs(
            {"messages": QUESTION, "sampling_params": {"temperature": 0, "max_tokens": 8}}
        )
        assert "Paris" in reply["choices"][0]["message"]["content"]


SHORT = {"max_tokens": 2, "temperature": 0}  # sampled, an answer may end sooner
BATCHING = {
    "max_batch_size": 50,
    "min_batch_size": 1,
    "batch_size_growth_factor": 3,
    "use_openai_format": False,
}
SHAPES = [
    ({"openai_input": {"model": DEMO_MODEL, "messages": QUESTION, **SHORT}}, "chat.completion"),
    ({"openai_route": "/v1/completions", "openai_input": {"prompt": "1,", **SHORT}}, "text_completion"),
    ({"openai_route": "/v1/models"}, "list"),
    ({"openai_route": "/v1/models", "openai_input": {}}, "list"),
    ({"route": "/v1/models", "method": "get"}, "list"),
    ({"route": "/v1/completions", "body": {"prompt": "1,", **SHORT}, "method": "POST"}, "text_completion"),
    ({"prompt": "1,", "messages": QUESTION, "sampling_params": SHORT}, "chat.completion"),
    ({"prompt": "1,", "sampling_params": {**SHORT, "use_beam_search": False}, **BATCHING}, "text_completion"),
    ({"prompt": "Hi", "apply_chat_template": True, "sampling_params": SHORT}, "chat.completion"),
    ({"prompt": QUESTION, **SHORT}, "chat.completion"),
    ({"messages": "1,", **SHORT}, "text_completion"),
]


@pytest.mark.parametrize(("job", "kind"), SHAPES)
async def test_their_job_shapes_are_answered(job, kind, llama_url, monkeypatch):
    monkeypatch.setenv("ENGINE_URL", llama_url)
    (reply,) = await outputs(json.loads(json.dumps(job)))
    assert reply["object"] == kind
    assert kind == "list" or reply["usage"]["completion_tokens"] == 2


async def test_a_streamed_job_is_server_sent_events(llama_url, monkeypatch):
    monkeypatch.setenv("ENGINE_URL", llama_url)
    *chunks, end = await outputs(
        {"prompt": "1, 2,", "stream": True, "sampling_params": {**SHORT, "temperature": 0}}
    )
    assert end == "data: [DONE]"
    assert "".join(event["choices"][0]["text"] for event in events("".join(chunks))) == " 3"
