"""`JobInput.rewrite_user`: no text goes round the function, and no function breaks a request."""

import base64
import codecs
import copy
import json
import re

import pytest

from engine import Engine
from examples import system_prompt
from stoker.testing import ScriptedEngine
from utils import JobInput
from utils.errors import Unsupported
from utils.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES

ADDRESS = "ann@b.test"
HI = {"role": "user", "content": "Hi"}
PNG = "iVBORw0KGgo+AAAA/w=="
SCHEMA = {
    "type": "object",
    "description": "say",
    "properties": {
        "cityName": {"type": "string", "pattern": "^[a-z]+$", "format": "date-time", "title": "say"},
        "prénom": {"enum": ["celsius", "New York", 7], "default": "celsius"},
        "description": {"anyOf": [{"$ref": "#/$defs/Kind"}, {"type": ["integer", "null"]}]},
    },
    "required": ["cityName", "prénom"],
    "$defs": {"Kind": {"const": "cat"}},
}
# A request to each API. Its text is all "say", and every other string is structure.
REQUESTS = {
    CHAT: {
        "model": "my model",
        "messages": [
            {"role": "system", "content": "say"},
            {
                "role": "User",
                "name": "say",
                "content": [
                    {"type": "text", "text": "say"},
                    {"type": "text", "text": "say"},
                    {
                        "type": "image_url",
                        "image_url": {"url": f"data:image/png;base64,{PNG}", "detail": "low"},
                    },
                    {"type": "image_url", "image_url": "https://b.test/a.png"},
                    {"type": "input_audio", "input_audio": {"data": PNG, "format": "wav"}},
                ],
            },
            {
                "role": "assistant",
                "reasoning_content": "say",
                "tool_calls": [
                    {
                        "id": "call_1234567890",
                        "type": "function",
                        "function": {"name": "get_weather", "arguments": '{"cityName": "say", "days": 3}'},
                    }
                ],
            },
            {"role": "tool", "tool_call_id": "call_1234567890", "name": "get_weather", "content": "say"},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "get_weather", "description": "say", "parameters": SCHEMA},
            }
        ],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
        "documents": [{"title": "say", "text": "say"}],
        "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low", "persona": "say"},
        "stop": ["\nUser:"],
        "reasoning_effort": "low",
        "user": "customer 7",
        "novel": {"deep": ["say"]},
    },
    COMPLETIONS: {
        "prompt": ["say", "say"],
        "suffix": "say",
        "grammar": 'root ::= "yes"',
        "samplers": ["top_k"],
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "say", "cache_control": {"type": "ephemeral", "ttl": "5m"}}],
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "say", "signature": "EqQBCgIYAhIM1gbcDa9GJwZA"},
                    {
                        "type": "tool_use",
                        "id": "toolu_01A",
                        "name": "bash",
                        "input": {"type": "say", "id": "say"},
                    },
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "toolu_01A",
                        "content": [
                            {"type": "text", "text": "say"},
                            {
                                "type": "image",
                                "source": {"type": "base64", "media_type": "image/png", "data": PNG},
                            },
                        ],
                    },
                    {"type": "document", "title": "say", "source": {"type": "text", "data": "say"}},
                    {"type": "novel", "name": "say", "note": "say"},
                ],
            },
        ],
        "tools": [{"type": "bash_20250124", "name": "bash"}, {"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "metadata": {"user_id": "u1"},
    },
    RESPONSES: {
        "instructions": "say",
        "input": [
            {"type": "input_text", "text": "say"},
            {"role": "user", "content": {"name": "say", "role": "say"}},
            {"role": "user", "content": [{"type": "input_image", "image_url": "https://b.test/a.png"}]},
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "say"}]},
            {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a": ["say"]}'},
            {"type": "function_call_output", "call_id": "c1", "output": {"status": "say"}},
        ],
        "tools": [{"type": "function", "name": "f", "description": "say", "parameters": SCHEMA}],
        "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
        "include": ["reasoning.encrypted_content"],
    },
    "/v1/embeddings": {"input": ["say"], "encoding_format": "base64"},
    "/v2/rerank": {"query": "say", "documents": ["say", {"text": "say", "title": "say"}]},
    "/generate": {
        "inputs": "say",
        "parameters": {"grammar": {"type": "json", "value": SCHEMA}, "stop": ["end"]},
    },
}


def redacted(text):
    return re.sub(r"[\w.+-]{1,64}@[\w.-]+\w", "[e-mail]", text)


def translated(text):
    return codecs.encode(text, "rot13")


def rewritten(route, body, change=redacted):
    job_input = JobInput({"route": route, "body": body})
    job_input.rewrite_user(change)
    return job_input.openai_input


def with_address(value):
    """Copies of `value`, each with an address in one place: in a string, in a key, or in a new field."""
    if isinstance(value, str):
        yield ADDRESS
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for changed in with_address(item):
                yield [*value[:index], changed, *value[index + 1 :]]
    elif isinstance(value, dict):
        yield {**value, ADDRESS: 1}
        yield {**value, "unheard_of": [{"of": ADDRESS}]}
        for name in value.keys() - {"model"}:
            for changed in with_address(value[name]):
                yield {**value, name: changed}


@pytest.mark.parametrize("route", REQUESTS)
@pytest.mark.parametrize("change", [str.upper, translated, "<{}>".format])
def test_a_function_that_changes_everything_reaches_all_text_and_no_structure(route, change):
    given = copy.deepcopy(REQUESTS[route])
    expected = json.loads(json.dumps(given).replace("say", change("say")))
    assert rewritten(route, given, change) == expected
    assert given == REQUESTS[route]


@pytest.mark.parametrize("route", REQUESTS)
@pytest.mark.parametrize("change", [redacted, lambda text: translated(redacted(text))])
def test_an_address_in_any_place_is_rewritten_or_refused(route, change):
    refused = []
    for body in with_address(REQUESTS[route]):
        try:
            assert "@" not in json.dumps(rewritten(route, body, change))
        except Unsupported as error:
            refused.append(error.message)
    assert all(re.search("pattern|properties|defs|grammar|not text", message) for message in refused)


def encoded(media_type, encoding="utf-8"):
    return f"data:{media_type};base64,{base64.b64encode(f'é {ADDRESS}'.encode(encoding)).decode()}"


def saying(route, *parts):
    turns = [{"role": "user", "content": list(parts)}]
    return {"route": route, "body": {"input" if route == RESPONSES else "messages": turns}}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [HI, {"role": "assistant", "tool_calls": [call]}, HI]}


BASE64 = encoded("text/plain").partition(",")[2]


@pytest.mark.parametrize(
    "job",
    [
        {"messages": [HI, {"role": "tool", "tool_call_id": "1", "content": ADDRESS}]},
        {"prompt": "Hi", "suffix": ADDRESS},
        {"messages": [HI], "sampling_params": {"documents": [{"text": ADDRESS}]}},
        {"route": CHAT, "body": {"n": 1}, "sampling_params": {"messages": [{**HI, "content": ADDRESS}]}},
        {"route": COMPLETIONS, "body": {"n": 1}, "sampling_params": {"prompt": ADDRESS}},
        {"route": RESPONSES, "body": {"input": [{"type": "input_text", "text": ADDRESS}]}},
        {"route": RESPONSES, "body": {"input": [{"role": "user", "content": {"to": ADDRESS}}]}},
        {"route": "/generate", "body": {"prompt": "Hi", "suffix": ADDRESS}},
        calling('{"to": "ann\\u0040b.test"}'),
        calling('{"to": "ann\\u0040b.test", "to": 1}'),
        calling('{"to": "ann\\u0040b.test'),
        saying(CHAT, {"type": "text", "text": "ann@"}, "b.test"),
        saying(MESSAGES, {"type": "Text", "text": "ann@"}, {"type": "TEXT", "text": "b.test"}),
        saying(MESSAGES, {"type": "Document", "source": {"type": "Text", "data": ADDRESS}}),
        saying(RESPONSES, {"type": "input_file", "file_data": encoded("TEXT/CSV")}),
        saying(RESPONSES, {"type": "input_file", "file_data": encoded("text/plain", "utf-16")}),
        saying(RESPONSES, {"type": "input_file", "file_data": encoded("text/xml;charset=cp500", "cp500")}),
        saying(
            MESSAGES, {"type": "image", "source": {"type": "file", "media_type": "text/csv", "data": BASE64}}
        ),
        saying(MESSAGES, {"type": "image_url", "image_url": f"https://b.test/?to={ADDRESS}"}),
    ],
)
def test_the_recipe_covers_what_reaches_the_engine(job):
    engine = ScriptedEngine()
    assert engine.run(system_prompt.handler, job).error is None
    sent = json.dumps(engine.requests)
    assert "[e-mail]" in sent and "Your name is Ada" in sent
    assert "ann" not in sent


@pytest.mark.parametrize(
    ("job", "path"),
    [
        ({"prompt": ["Hi", [1, 2]]}, "prompt[1]"),
        ({"prompt": [["ann@", "b.test"]]}, "prompt[0]"),
        ({"prompt": "Hi", "sampling_params": {"prompt_embeds": "AAAA"}}, "prompt_embeds"),
        ({"messages": [HI], "prompt_token_ids": [1, 2]}, "prompt_token_ids"),
        (
            {"messages": [{**HI, "content": [{"type": "file"}]}, {"role": "assistant", "content": "It is"}]},
            "messages[0].content[0]",
        ),
        ({"messages": [HI], "chat_template": f"Write to {ADDRESS}"}, "chat_template"),
        (saying(CHAT, "Hi", {"type": "file", "file": {"file_id": "f"}}), "messages[0].content[1]"),
        (
            saying(RESPONSES, {"type": "input_file", "file_data": encoded("application/pdf")}),
            "input[0].content[0]",
        ),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_its_place(job, path):
    engine = ScriptedEngine()
    error = engine.run(system_prompt.handler, job).error
    assert error.status == 400 and error.message.startswith(f"`{path}` is not accepted")
    assert engine.requests == []


@pytest.mark.parametrize(
    "job",
    [
        {"prompt": "say", "images": [PNG]},
        {"route": CHAT, "body": {"messages": [{**HI, "content": "say"}], "images": [PNG]}},
        {"route": "/generate", "body": {"inputs": f"![](data:image/png;base64,{PNG})say"}},
        {"route": "/v1/embeddings", "body": {"input": [PNG], "modality": "image", "instruction": "say"}},
        saying(CHAT, "say", {"type": "image", "source": {"type": "base64", "data": PNG}}),
    ],
)
def test_a_picture_is_not_damaged_in_any_form(job):
    seen = []

    def handler(raw):
        job_input = JobInput(raw["input"])
        job_input.rewrite_user(str.upper)
        seen.append([job_input.llm_input, job_input.params, job_input.openai_input])
        return {"choices": []}

    ScriptedEngine().run(handler, job)
    assert PNG in str(seen) and "SAY" in str(seen)


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_an_answer_can_be_given_back_as_history(route):
    field = "input" if route == RESPONSES else "messages"
    engine = ScriptedEngine(f"Write to {ADDRESS}.", "Bye.")
    (reply,) = engine.run(system_prompt.handler, {"route": route, "body": {field: [HI]}}).outputs
    if route == CHAT:
        answer = [reply["choices"][0]["message"]]
    else:
        answer = reply["output"] if route == RESPONSES else [reply]
    result = engine.run(system_prompt.handler, {"route": route, "body": {field: [HI, *answer, HI]}})
    assert result.text == "Bye."
    assert engine.requests[-1]["messages"][2]["content"] == "Write to [e-mail]."


def test_a_pdf_in_the_history_becomes_a_note():
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": BASE64}}
    body = rewritten(MESSAGES, {"messages": [{"role": "user", "content": [pdf]}, HI]})
    assert "was here" in body["messages"][0]["content"][0]["text"]


def test_parts_that_only_touch_an_address_stay_apart():
    parts = [{"type": "text", "text": text} for text in (f"I am {ADDRESS}", "Thanks")]
    (turn,) = rewritten(CHAT, saying(CHAT, *parts)["body"])["messages"]
    assert [part["text"] for part in turn["content"]] == ["I am [e-mail]", "Thanks"]


def test_a_name_or_a_number_is_found_in_escapes_keys_numbers_and_choices():
    body = {
        "messages": [{"role": "tool", "content": json.dumps({"who": "José"})}],
        "documents": [{"Alice": 1, "Bob": 5550199}],
        "guided_choice": ["Alice", "nobody"],
    }
    assert rewritten(CHAT, body, lambda text: re.sub(r"José|Alice|Bob|\d{7}", "X", text)) == {
        "messages": [{"role": "tool", "content": '{"who": "X"}'}],
        "documents": [{"X": 1, "X (2)": "X"}],
        "guided_choice": ["X", "nobody"],
    }


@pytest.mark.parametrize(
    "job",
    [
        {"prompt": "say"},
        {"messages": [{"role": "user", "content": "say"}]},
        {"messages": [{"role": "System", "content": [{"type": "text", "text": "say"}]}, HI]},
        {"route": MESSAGES, "body": {"system": "say", "messages": [HI]}},
        {"route": RESPONSES, "body": {"input": "say"}},
    ],
)
def test_the_handlers_own_system_prompt_stays_whichever_is_called_first(job):
    def handler(raw):
        job_input = JobInput(raw["input"])
        job_input.add_system("First.")
        job_input.add_system("Second.")
        job_input.rewrite_user(str.upper)
        return Engine().generate(job_input)

    engine = ScriptedEngine()
    engine.run(handler, job)
    assert re.search(r"Second\..*First\..*SAY", json.dumps(engine.requests))
