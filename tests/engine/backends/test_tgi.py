"""The TGI backend, against a stand-in: TGI itself cannot be installed without its GPU image."""

import logging

import pytest

from engine.backends.tgi.backend import Tgi
from engine.launch import Flags, Launch, Planner
from engine.runtime.machine import Machine
from tests.support.net import serve
from tests.support.peft import peft_folder
from tests.support.tgi import ANSWER, TGI_LAUNCHER, StandIn
from tests.system.conformance.constraints import SCHEMA, TOOLS, overflows
from tests.system.conformance.rig import call, chat, complete, events, failure, finish, joined, running, text
from utils.errors import ConfigError
from utils.settings import Settings

WHOLE = "".join(ANSWER)
either_route = pytest.mark.parametrize("job", [chat, complete])
either_way = pytest.mark.parametrize("how", [call, joined])


@pytest.fixture
async def tgi(monkeypatch):
    stand_in = StandIn()
    async with serve(stand_in.routes()) as url:
        monkeypatch.setenv("ENGINE_URL", url)
        yield stand_in


@pytest.fixture
def launcher(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "weights").mkdir(exist_ok=True)
        (tmp_path / "weights" / name).write_text("{}")
    return {"ENGINE": "tgi", "ENGINE_COMMAND": TGI_LAUNCHER, "MODEL_NAME": str(tmp_path / "weights")}


def planned(env, gpus=0):
    settings = Settings.load(env)
    return Tgi(settings).plan(Planner(settings, Machine(("GPU",) * gpus, gpus), 1234))


async def test_the_launcher_starts_on_loopback_and_info_gives_the_limits(launcher):
    flags = "--hostname 0.0.0.0 -p 80 --max-concurrent-requests 5"
    async with running({**launcher, "MAX_MODEL_LEN": 300, "ENGINE_ARGS": flags}) as supervisor:
        profile = await supervisor.link.ready()
        assert (profile.context, profile.slots) == (300, 5)
        assert [entry["id"] for entry in (await call("/v1/models"))["data"]] == ["weights"]
        reply = await chat()
        assert (reply["model"], text(reply)) == ("weights", WHOLE)


async def test_an_unknown_flag_names_the_setting(launcher):
    async with running({**launcher, "ENGINE_ARGS": "--no-such-flag"}) as supervisor:
        with pytest.raises(ConfigError, match=r"(?s)code 2.*ENGINE_ARGS.*--no-such-flag"):
            await supervisor.link.ready()


def test_shards_follow_the_gpus_and_secrets_stay_off_the_command_line(launcher):
    launch = planned({**launcher, "HF_TOKEN": "hf_secret", "TRUST_REMOTE_CODE": "1"}, gpus=4)
    assert Flags(launch.command).number("--num-shard") == 4
    assert "hf_secret" not in " ".join(launch.command)
    told = {"HF_TOKEN": "hf_secret", "TRUST_REMOTE_CODE": "true", "USAGE_STATS": "off"}
    assert told.items() <= launch.env.items()
    assert planned({**launcher, "ENGINE_ARGS": "--num-shard=2"}, gpus=4).command.count("--num-shard") == 0


def test_a_model_named_in_the_launchers_own_ways_is_left_to_it(launcher, monkeypatch):
    del launcher["MODEL_NAME"]
    assert planned({**launcher, "ENGINE_ARGS": "--model-id a/b"}).command.count("--model-id") == 1
    monkeypatch.setenv("MODEL_ID", "a/b")
    assert "--model-id" not in planned(launcher).command


async def test_an_adapter_is_chosen_by_model(tgi, launcher, monkeypatch, tmp_path):
    adapter = f"tuned={peft_folder(tmp_path / 'tuned')}"
    assert Flags(planned({**launcher, "LORA_ADAPTERS": adapter}).command).value("--lora-adapters") == adapter
    monkeypatch.setenv("LORA_ADAPTERS", adapter)
    assert [(await chat(model=name))["model"] for name in ("org/model", "tuned")] == ["org/model", "tuned"]
    assert [ran.get("adapter_id") for ran in tgi.parameters] == [None, "tuned"]
    assert (await failure(chat(model="other"))).status == 404


@either_route
@either_way
async def test_replies_have_ids_usage_and_openais_finish_reasons(tgi, job, how):
    reply = await job(how, max_tokens=20)
    assert (text(reply), finish(reply), reply["usage"]["completion_tokens"]) == (WHOLE, "stop", 8)
    assert reply["id"] and reply["model"] == "org/model"
    assert finish(await job(how, max_tokens=2)) == "length"


async def test_a_stream_has_one_id_and_no_blank_finish_reason(tgi):
    chunks = await complete(events, max_tokens=20)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 7 + ["stop"]
    assert len({chunk["id"] for chunk in chunks}) == 1


@either_route
@either_way
@pytest.mark.parametrize(
    ("stop", "kept", "tokens"),
    [
        (" France", "The capital of", 4),
        ("of Fra", "The capital ", 4),
        (["1", "2", "3", "4", " is"], "The capital of France", 5),
        ("Paris.!", WHOLE, 8),
    ],
)
async def test_a_stop_string_ends_the_text_wherever_it_falls(tgi, job, how, stop, kept, tokens):
    reply, unstopped = await job(how, stop=stop, max_tokens=20), await job(max_tokens=1)
    assert (text(reply), finish(reply), reply["usage"]["completion_tokens"]) == (kept, "stop", tokens)
    assert reply["usage"]["prompt_tokens"] == unstopped["usage"]["prompt_tokens"]


@either_route
async def test_values_that_change_nothing_change_nothing(tgi, job):
    harmless = {"top_p": 1, "top_k": -1, "presence_penalty": 0, "seed": -1, "n": 1, "logit_bias": {}}
    await job(**harmless, temperature=1, response_format={"type": "text"}, logprobs=False, made_up=1)
    await job(temperature=0, top_p=0.9, top_k=40)
    assert not {"repetition_penalty", "top_p", "seed"} & {name for ran in tgi.parameters for name in ran}
    assert [ran["do_sample"] for ran in tgi.parameters] == [True, False]


@either_route
async def test_the_repetition_penalty_arrives_on_both_routes(tgi, job):
    await job(repeat_penalty=1.25)
    assert tgi.parameters[0]["repetition_penalty"] == 1.25


@pytest.mark.parametrize(
    ("job", "name", "value"),
    [
        (chat, "presence_penalty", 0.5),
        (chat, "top_k", 5),
        (chat, "logit_bias", {"1": 1}),
        (chat, "response_format", {"type": "json_object"}),
        (complete, "response_format", {"type": "json_object"}),
        (complete, "echo", True),
        (complete, "logprobs", 0),
        (complete, "min_tokens", 2),
        (complete, "prompt", [1, 2]),
    ],
)
async def test_what_tgi_would_ignore_is_refused_by_name(tgi, job, name, value):
    error = await failure(job(**{"temperature": 1, name: value}))
    assert (error.type, error.param, tgi.parameters) == ("unsupported_parameter", name, [])


async def test_schemas_and_patterns_become_grammars(tgi):
    await chat(guided_json=SCHEMA)
    await chat(guided_regex="[0-9]+")
    assert [ran["grammar"] for ran in tgi.parameters] == [
        {"type": "json", "value": SCHEMA},
        {"type": "regex", "value": "[0-9]+"},
    ]


@either_way
async def test_choices_and_prompts_each_get_a_request(tgi, how):
    reply = await complete(how, prompt=["a", "b", "c"], n=2, max_tokens=2)
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 12)


@either_way
async def test_a_tool_call_arrives_whole(tgi, how):
    reply = await chat(how, tools=TOOLS)
    (made,) = reply["choices"][0]["message"]["tool_calls"]
    assert made["function"] == {"name": "weather", "arguments": '{"city":"Paris"}'}
    assert made["id"].startswith("call_") and finish(reply) == "tool_calls"


@either_way
async def test_only_a_prompt_can_overflow_the_context(tgi, how):
    reply = await complete(how, prompt="word " * 60, max_tokens=1000)
    assert (finish(reply), reply["usage"]["total_tokens"]) == ("length", 64)
    assert "70 tokens" in await overflows(complete(how, prompt="word " * 70), limit=64)


async def test_tokenize_works_and_missing_routes_are_named(tgi):
    assert (await call("/tokenize", prompt="a bb"))["tokens"] == [1, 2]
    assert "/v1/embeddings" in (await failure(call("/v1/embeddings", input="a"))).message


def test_a_requests_lines_are_cut_unless_content_is_asked_for():
    line = '2026-01-01T00:00:00Z  INFO chat_completions{parameters="stop: [private]"}: Current text "private"'
    level, kept = Tgi(Settings()).log_line(line)
    assert level == logging.DEBUG and "private" not in kept
    assert Tgi(Settings(log_content=True)).log_line(line)[1] == line
    crash = "2026-01-01T00:00:00Z ERROR text_generation_launcher: Shard 0 crashed"
    assert Tgi(Settings()).log_line(crash) == (logging.WARNING, crash)


def test_running_on_the_cpu_is_noticed():
    share = Tgi(Settings()).why_on_cpu
    assert share(Launch([]), ["INFO text_generation_launcher: Detected system cpu"], None)
    assert share(Launch([]), ["INFO text_generation_launcher: Detected system cuda"], None) is None
