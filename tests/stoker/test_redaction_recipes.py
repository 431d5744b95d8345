"""Both redaction recipes on a real llama.cpp."""

import json
import shlex

import pytest

from engine import Engine, rewrite
from examples import redact, system_prompt
from tests.support import forms, models
from tests.support.serving import served
from tests.support.worker import ROOT, engine_process
from utils import JobInput
from utils.routes import CHAT, MESSAGES, RESPONSES

pytestmark = pytest.mark.real

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"line2": {"const": "room 12"}}, "required": ["line2"]}
TOOL = {"name": "dial_v2", "parameters": SCHEMA}
LONE_BYTE = 219  # the demo model's token for 0x81, which is not UTF-8 on its own


@pytest.fixture(scope="module")
def url():
    """The pinned build, which quotes an answer that it cannot parse."""
    template = ("--jinja", "--chat-template-file", ROOT / "tests/support/tools_template.jinja")
    program = shlex.split(models.pinned_command())
    with engine_process(*program, "-m", models.demo_gguf(), "-np", 1, "-c", 1024, *template) as url:
        yield url


def conversation(address):
    call = {"name": "dial_v2", "arguments": json.dumps({"to": address}).replace("@", "\\u0040")}
    halves = [{"type": "text", "text": half} for half in (address[:4], address[4:])]
    turns = [
        {"role": "system", "content": address},
        {"role": "user", "content": halves if "@" in address else address},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": address},
    ]
    tool = {"type": "function", "function": {**TOOL, "description": address}}
    return {"messages": turns, "tools": [tool], "max_tokens": 1}


async def test_the_model_reads_the_same_tokens_as_if_the_caller_had_left_the_address_out(url):
    async with served(url, system_prompt.handler) as server:
        await server.call(CHAT, conversation("[e-mail]"))
        usage = (await server.call(CHAT, conversation("ann@b.test"))).said["usage"]
    # All of the prompt comes from the cache, but for the last token, which is always read again.
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


async def test_a_number_after_an_emoji_is_rewritten_in_every_stream(url):
    def handler(job):
        job_input = JobInput(job["input"])
        job_input.openai_input["grammar"] = 'root ::= "\u260e\ufe0f555-0199."'
        return rewrite(Engine().generate(job_input), r"\b\d{3}-\d{4}\b", "[number]")

    async with served(url, handler) as server:
        for route, body in forms.routed("Hi", True).items():
            said = str((await server.call(route, body)).said)
            assert "[number]" in said and "555-" not in said, route


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_the_engine_cannot_parse_does_not_come_back_in_the_error(url, stream):
    turns = [HI, {"role": "assistant", "content": "555-0199"}]
    common = {"logit_bias": [[LONE_BYTE, 100]], "stream": stream, "max_tokens": 2}
    async with served(url) as plain:
        assert "Failed to parse input at pos 22: 555-0199" in str(
            (await plain.call(CHAT, {"messages": turns, **common})).said
        )
    async with served(url, redact.handler) as server:
        for route, field in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
            said = str((await server.call(route, {field: turns, **common})).said)
            assert "Failed to parse" in said and "555-" not in said, route


@pytest.mark.parametrize(("route", "stream"), [(CHAT, True), (MESSAGES, False), (RESPONSES, True)])
async def test_a_call_keeps_the_names_that_were_offered(url, route, stream):
    def handler(job):
        return rewrite(Engine().generate(JobInput(job["input"])), r"\d+", "#")

    strict = {**TOOL, "strict": True}
    offers = {
        CHAT: {"tools": [{"type": "function", "function": strict}], "tool_choice": "required"},
        MESSAGES: {"tools": [{**strict, "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
        RESPONSES: {"tools": [{"type": "function", **strict}], "tool_choice": "required"},
    }
    async with served(url, handler) as server:
        said = str((await server.call(route, forms.routed("Hi", stream, 60)[route] | offers[route])).said)
    assert "dial_v2" in said and "room #" in said
    assert "dial_v#" not in said and "line#" not in said


async def test_an_engines_own_route_does_not_spell_the_answer_in_token_ids(url):
    body = {"prompt": "Hi", "n_predict": 2, "return_tokens": True, "response_fields": ["tokens"]}
    async with served(url, redact.handler, EXTRA_ROUTES="/completion") as server:
        assert (await server.call("/completion", body)).said == {"tokens": []}
        assert (await server.call("/tokenize", {"prompt": "Hi"})).said["tokens"]
