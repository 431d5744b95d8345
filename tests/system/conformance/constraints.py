"""What bounds an answer: the context, a schema, tools."""

import contextlib
import json
import logging.handlers
import re

from tests.system.conformance.rig import (
    CONTEXT,
    JobError,
    call,
    chat,
    complete,
    events,
    failure,
    finish,
    joined,
    text,
)
from tests.system.conformance.table import feature

TOO_LONG = "word " * (CONTEXT + 44)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": SCHEMA}}
    for name, about in (("weather", "The weather in a city."), ("time", "The time in a city."))
]


def user(content):
    return [{"role": "user", "content": content}]


async def overflows(job, limit=CONTEXT):
    error = await failure(job)
    assert (error.type, error.status) == ("context_length_exceeded", 400), error
    assert f"maximum context length is {limit} tokens" in error.message
    return error.message


@feature("A prompt past the context is `context_length_exceeded`")
async def long_prompt():
    # Dropping the first turn would make this one fit.
    history = [*user(TOO_LONG), {"role": "assistant", "content": "Yes."}, *user("Hi")]
    for how in (call, events):
        await overflows(complete(how, prompt=TOO_LONG))
        await overflows(chat(how, messages=history))
        await overflows(how("/v1/messages", messages=history, max_tokens=4))
        await overflows(how("/v1/responses", input=history, max_output_tokens=16))


@feature("An answer that fills the context ends with `length`")
async def full_context():
    prompt = "1, 2, 3, 4, " * 20 + "1,"
    for limit in (100, 10 * CONTEXT, None):
        reply = await complete(prompt=prompt, max_tokens=limit)
        assert finish(reply) == "length"
        assert CONTEXT - 1 <= reply["usage"]["total_tokens"] <= CONTEXT + 1


@feature("`response_format`, `guided_json`", "response_format")
async def json_schema():
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    for job in (chat, complete):
        for fields in ({"response_format": wanted}, {"guided_json": SCHEMA}):
            assert json.loads(text(await job(**fields, max_tokens=40)))["city"] in ("Oslo", "Lima")
        assert text(await job(response_format={"type": "json_object"}, max_tokens=6)).lstrip().startswith("{")


@feature("A `pattern` in a schema, with `\\d` or `(?:`", "response_format")
async def schema_patterns():
    for job in (chat, complete):
        schema = {"type": "string", "pattern": r"^(?:a|b)[\w.-]\.\d{2}$"}
        reply = await job(guided_json=schema, max_tokens=12)
        assert re.fullmatch(r"[ab][\w.-]\.\d\d", json.loads(text(reply)))


@feature("A schema that is not valid is a 400")
async def bad_schema():
    for how in (call, events):
        assert (await failure(chat(how, guided_json={"type": "no such type"}))).status == 400


@feature("`guided_choice`", "guided_choice")
async def guided_choice():
    assert text(await chat(guided_choice=["Oslo", "Lima"])) in ("Oslo", "Lima")


@feature("`guided_regex`", "guided_regex")
async def guided_regex():
    assert text(await chat(guided_regex="[0-9]{3}")).isdecimal()


@feature("No job's text is in the log")
async def quiet_log():
    log, held = logging.getLogger("stoker"), logging.handlers.BufferingHandler(100_000)
    level, secret = log.level, "aubergine"
    log.addHandler(held)
    log.setLevel(logging.DEBUG)
    try:
        for fields in (
            {"grammar": f"root ::= {secret}\n{secret} ::= ("},
            {"guided_json": {"type": secret}},
            {"messages": user({secret: f"a\n{secret}"})},
            {"messages": user(f"{secret} " * CONTEXT)},
            {},
        ):
            with contextlib.suppress(JobError):
                await chat(**{"messages": user(secret), "max_tokens": 1, **fields})
    finally:
        log.removeHandler(held)
        log.setLevel(level)
    lines = [record.getMessage() for record in held.buffer]
    assert lines and not [line for line in lines if secret in line]


@feature("`tools`, where the template or the parser is missing", "tools")
async def tools_without_support():
    await chat(tools=TOOLS[:1], max_tokens=1)


@feature("`tools` and their results reach the model", "tools", setup="tools")
async def tools_in_the_prompt():
    async def size(**fields):
        return (await chat(**fields, max_tokens=1))["usage"]["prompt_tokens"]

    asked = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    turns = [*user("Is it cold?"), {"role": "assistant", "content": None, "tool_calls": [asked]}]
    short, long = ([*turns, {"role": "tool", "tool_call_id": "c1", "content": "snow " * n}] for n in (1, 11))
    assert await size(tools=TOOLS) > await size() + 50
    assert await size(tools=TOOLS, messages=long) == await size(tools=TOOLS, messages=short) + 10


@feature("`tool_choice` naming a function", "tool_choice", setup="tools")
async def named_tool():
    choice = {"type": "function", "function": {"name": "time"}}
    # As pydantic writes a nested model.
    nested = {**SCHEMA, "$defs": SCHEMA["properties"], "properties": {"city": {"$ref": "#/$defs/city"}}}
    tools = [{**tool, "function": {**tool["function"], "parameters": nested}} for tool in TOOLS]
    asked = user('Reply with <tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call>')
    for how in (call, joined):
        job = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 200}
        reply = await chat(how, messages=asked, **job)
        (made,) = reply["choices"][0]["message"]["tool_calls"]
        assert made["id"] and made["type"] == "function" and made["function"]["name"] == "time"
        assert json.loads(made["function"]["arguments"])["city"] in ("Oslo", "Lima")
        assert finish(reply) in ("tool_calls", "stop")  # OpenAI itself says "stop" after a named call
    # Left free, the model answers in fewer tokens and calls nothing.
    digits = {**SCHEMA, "properties": {"city": {"type": "string", "pattern": r"^\d+$"}}}
    tool = {"type": "function", "function": {"name": "time", "parameters": digits}}
    reply = await chat(tools=[tool], tool_choice=choice, max_tokens=14)
    assert finish(reply) == "length" or reply["choices"][0]["message"].get("tool_calls")
