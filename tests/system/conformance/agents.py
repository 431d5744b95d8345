"""What coding agents and strict clients send. The shapes follow Codex's and Claude Code's own requests."""

import json

from tests.system.conformance.constraints import TOO_LONG, overflows, user
from tests.system.conformance.rig import (
    CONTEXT,
    QUESTION,
    SERVED,
    call,
    chat,
    events,
    failure,
    finish,
    joined,
    text,
)
from tests.system.conformance.table import feature
from utils.routes import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TIME = {"name": "time", "description": "The time.", "parameters": CITY}
PICTURE = "data:image/png;base64,iVBORw0KGgo="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
GREEDY = {"temperature": 0}


def said(kind, *texts):
    return [{"type": kind, "text": one} for one in texts]


async def message(**body):
    return await call(MESSAGES, **{"messages": QUESTION, "max_tokens": 1, **GREEDY, **body})


async def response(**body):
    return await call(RESPONSES, **{"input": QUESTION, "max_output_tokens": 1, **GREEDY, **body})


def prompt_tokens(reply):
    usage = reply["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


def codex(*history, tools=True):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a"},
    }
    offered = [{"type": "function", **TIME}, patch, {"type": "web_search"}]
    offered.append(
        {
            "type": "namespace",
            "name": "goals",
            "description": "Goals.",
            "tools": [{"type": "function", **TIME}],
        }
    )
    opening = [("developer", "Be careful."), ("user", "<cwd>/work</cwd>"), ("user", "What time is it?")]
    items = [
        {"type": "message", "role": role, "content": said("input_text", words)} for role, words in opening
    ]
    own = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    return {
        "instructions": "You write code.",
        "input": [*items, *history],
        "tools": offered if tools else [],
        **own,
    }


def claude_code(*history, billed="a", tools=True):
    system = said(
        "text", f"x-anthropic-billing-header: cc_version=2; cch={billed * 9};", "You write code. " * 20
    )
    turns = [
        {"role": "user", "content": said("text", "Hi")},
        {"role": "system", "content": said("text", "# Environment")},
    ]
    offered = [{"name": "time", "input_schema": CITY}, {"type": "web_search_20250305", "name": "web_search"}]
    own = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}, "metadata": {"user_id": "u"}}
    return {"system": system, "messages": [*turns, *history], "tools": offered if tools else [], **own}


CODEX_HISTORY = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "content": said("reasoning_text", "I should look.")},
    {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "time"},
    },
    {"type": "function_call", "call_id": "c1", "name": "time", "namespace": "goals", "arguments": "{"},
    {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "input": "*** Begin Patch"},
    {
        "type": "function_call_output",
        "call_id": "c1",
        "output": [{"type": "input_image", "image_url": PICTURE}],
    },
    {"type": "custom_tool_call_output", "call_id": "c2", "output": "Done."},
    {"type": "message", "role": "developer", "content": said("input_text", "The sandbox has changed.")},
]
CLAUDE_HISTORY = [
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "I should look.", "signature": ""},
            {"type": "tool_use", "id": "toolu_1", "name": "time", "input": {"city": "Oslo"}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "toolu_1", "content": [IMAGE]},
            *said("text", "Go on."),
        ],
    },
]


@feature("Codex's and Claude Code's requests, on a template with one leading system turn", setup="strict")
async def agents_on_a_strict_template():
    for history in (CODEX_HISTORY[:0], CODEX_HISTORY):
        stream = await events(RESPONSES, **codex(*history), max_output_tokens=3)
        assert [tool["type"] for tool in stream[-1]["response"]["tools"]] == [
            "function",
            "custom",
            "namespace",
        ]
    without_thought = prompt_tokens(await response(**codex(*CODEX_HISTORY[1:])))
    assert prompt_tokens(await response(**codex(*CODEX_HISTORY))) > without_thought
    for history in (CLAUDE_HISTORY[:0], CLAUDE_HISTORY):
        assert (await events(MESSAGES, **claude_code(*history), max_tokens=3))[-1]["type"] == "message_stop"
    turns = [{"role": "developer", "content": "A."}, {"role": "system", "content": "B."}, *QUESTION]
    assert "Paris" in text(await chat(messages=[*turns, {"role": "system", "content": "Be brief."}]))


@feature("The same, on a template whose turns must alternate", setup="alternating")
async def agents_on_an_alternating_template():
    sizes = [
        prompt_tokens(await response(**codex(*CODEX_HISTORY[:count], tools=False))) for count in (0, 6, 7)
    ]
    assert sizes[0] < sizes[1] < sizes[2]
    assert await message(**claude_code(*CLAUDE_HISTORY, tools=False))
    assert "Paris" in text(
        await chat(messages=[{"role": "assistant", "content": "Hello."}, *user("Hi."), *QUESTION])
    )


@feature("A growing conversation is read once, and usage has the cached tokens", setup="strict")
async def prompt_cache():
    first = await message(**claude_code())
    second = await message(**claude_code(*CLAUDE_HISTORY, billed="b"))
    assert second["usage"]["cache_read_input_tokens"] >= prompt_tokens(first) - 20
    opening = (await events(MESSAGES, **claude_code(*CLAUDE_HISTORY), max_tokens=1))[0]["message"]
    assert prompt_tokens(opening) == prompt_tokens(second)
    first, second = await response(**codex()), await response(**codex(*CODEX_HISTORY))
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= prompt_tokens(first) - 20
    replies = [await chat(messages=user("word " * 300), max_tokens=1) for _ in range(2)]
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256  # vLLM counts whole blocks


@feature("A `document` and a text file reach the model")
async def documents():
    note, asked = "The code word is banana.", "What is the code word?"
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": note}}
    reply = await message(messages=user([document, *said("text", asked)]), max_tokens=12)
    assert "banana" in reply["content"][0]["text"]
    file = {"type": "input_file", "file_data": "data:text/plain;base64,VGhlIGNvZGUgd29yZCBpcyBiYW5hbmEu"}
    assert "banana" in str(
        (await response(input=user([file, *said("input_text", asked)]), max_output_tokens=12))["output"]
    )


ODD_SCHEMAS = [
    {"type": "string", "pattern": "^https://"},
    {"type": "string", "pattern": r"^(?!\.)\S+$", "maxLength": 100_000},
    {"type": "integer", "minimum": -(2**53), "maximum": 2**53, "multipleOf": 1},
    {"type": "array", "maxItems": 2**53, "items": True, "uniqueItems": True},
    {"not": {"type": "null"}, "if": {"const": 1}, "then": False},
    {"$ref": "https://example.test/schema.json"},
    {"anyOf": [{"$ref": "#/properties/value"}, {"enum": []}]},
    {"type": ["object", "null"], "patternProperties": {"^a": {}}, "propertyNames": {"pattern": "a"}},
    True,
]


@feature("Any JSON Schema as a tool's", setup="tools")
async def odd_tool_schemas():
    for schema in ODD_SCHEMAS:
        parameters = {"type": "object", "properties": {"value": schema}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        assert finish(await chat(tools=tools, max_tokens=1)) == "length", schema


@feature("A named or required call is made, whatever was said", setup="tools")
async def forced_calls():
    tools = [{"type": "function", "function": function} for function in (TIME, {**TIME, "name": "date"})]
    named = {"type": "function", "function": {"name": "date"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for how, choice in ((call, named), (joined, named), (call, allowed), (call, "required")):
        form = {"response_format": {"type": "json_object"}} if choice == "required" else {}
        reply = await chat(
            how,
            messages=user("Hi"),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=False,
            max_tokens=60,
            **form,
        )
        made = reply["choices"][0]["message"]["tool_calls"][0]["function"]
        assert json.loads(made["arguments"]) == {"city": "Oslo"} and (
            choice == "required" or made["name"] == "date"
        )
    begun = [*user("Hi"), {"role": "assistant", "content": "Well,"}]
    reply = await chat(
        messages=begun, tools=tools[:1], tool_choice="required", parallel_tool_calls=False, max_tokens=60
    )
    assert "Oslo" in reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    body = {"messages": user("Hi"), "tools": [{"name": "time", "input_schema": CITY}], "max_tokens": 60}
    reply = await message(**body, tool_choice={"type": "tool", "name": "time"})
    assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("tool_use", {"city": "Oslo"})
    stream = await events(
        RESPONSES,
        **codex(),
        tool_choice={"type": "function", "name": "time", "namespace": "goals"},
        max_output_tokens=60,
        temperature=0,
    )
    made = stream[-2]["item"]
    assert (made["name"], made["namespace"], json.loads(made["arguments"])) == (
        "time",
        "goals",
        {"city": "Oslo"},
    )
    assert (
        await failure(response(**codex(), tool_choice={"type": "web_search_preview"}))
    ).param == "tool_choice"


@feature("A call in the history that was cut short", setup="strict")
async def cut_calls():
    for arguments in ("{", "", "[1]", '{"half an emoji": "\\ud83d"}'):
        made = {"id": "c", "type": "function", "function": {"name": "time", "arguments": arguments}}
        history = [
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "c", "content": "\ud83d"},
        ]
        assert await chat(messages=[*QUESTION, *history], max_tokens=1)


@feature("A begun answer is continued, and a stop sequence is named")
async def prefill_and_stop():
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of"}]
    reply = await message(messages=begun, stop_sequences=["nothing", "is Par"], max_tokens=9)
    assert (reply["content"][0]["text"], reply["stop_sequence"]) == (" France ", "is Par")
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("stop_sequence", 3)
    assert prompt_tokens(reply) == prompt_tokens(await message(messages=begun))
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert text(await chat(messages=begun, stop=".", logprobs=True, **flags)) == " France is Paris"


@feature("`reasoning_effort` and `thinking` reach the template", setup="strict")
async def effort():
    usual = prompt_tokens(await chat(max_tokens=1, chat_template_kwargs={"enable_thinking": True}))
    off, high = [
        prompt_tokens(await chat(max_tokens=1, reasoning_effort=level)) for level in ("none", "high")
    ]
    assert usual < high < off == prompt_tokens(await message(thinking={"type": "disabled"}))
    assert prompt_tokens(await response(reasoning={"effort": "xhigh"})) == high


@feature("`logprobs` on Responses")
async def responses_logprobs():
    reply = await response(max_output_tokens=2, include=["message.output_text.logprobs"], top_logprobs=2)
    (part,) = reply["output"][0]["content"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in part["logprobs"]] == [
        ("The", 2),
        (" capital", 2),
    ]
    assert reply["output"][0]["id"].startswith("msg_")


@feature("A caller's mistake is a 400, and an overflow has the words that agents look for")
async def mistakes():
    picture = [{"type": "image_url", "image_url": {"url": PICTURE}}]
    wrong = [
        *(
            (CHAT, {"messages": user(content)})
            for content in (picture, 7, [{"text": "a"}], [{"type": "text"}])
        ),
        *((CHAT, {"messages": QUESTION, "tools": tools}) for tools in ([{"type": "function"}], {}, [7], "a")),
        (CHAT, {"messages": QUESTION, "tool_choice": "sometimes"}),
        (CHAT, {"messages": [*QUESTION, {"role": "assistant", "tool_calls": [{}]}, *QUESTION]}),
        *(
            (MESSAGES, {"messages": turns})
            for turns in (None, [], "Hi", [{"role": "robot", "content": "a"}], user([IMAGE]))
        ),
        (COUNT_TOKENS, {"model": "m"}),
        *((RESPONSES, {"input": given}) for given in (None, [], [7], [{"role": "user"}], [{"id": "msg_1"}])),
    ]
    for route, body in wrong:
        assert (await failure(call(route, **body, max_tokens=1))).status == 400, body
    for job in (chat(messages=user(TOO_LONG)), message(messages=user(TOO_LONG)), response(input=TOO_LONG)):
        words = await overflows(job)
        assert (
            "context_length_exceeded" in words
            and "prompt is too long: " in words
            and f" > {CONTEXT} maximum" in words
        )


@feature("`/v1/models/NAME`")
async def one_entry():
    assert (await call(f"/v1/models/{SERVED}"))["id"] == SERVED
    assert (await failure(call("/v1/models/other"))).status == 404


@feature("Reasoning, as `reasoning` and as `reasoning_content`", setup="thinking")
async def reasoning_fields():
    for how in (call, joined):
        said = (await chat(how, reasoning_effort="high", max_tokens=4))["choices"][0]["message"]
        assert said["reasoning"] == said["reasoning_content"] != ""
    body = {
        "messages": QUESTION,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "max_tokens": 4,
    }
    assert (await events(MESSAGES, **body, **GREEDY))[1]["content_block"] == {
        "type": "thinking",
        "thinking": "",
        "signature": "",
    }


BUDGETS = (
    {"thinking_token_budget": 5},
    {"thinking_budget_tokens": 5},
    {"reasoning": {"max_tokens": 5}},
    {"thinking": {"type": "enabled", "budget_tokens": 5}},
)


@feature(
    "A reasoning budget, in vLLM's, OpenRouter's or Anthropic's words", "thinking_token_budget", "thinking"
)
async def reasoning_budgets():
    def reasoning_of(reply):
        return reply["choices"][0]["message"]["reasoning_content"]

    asked = {"messages": user("Count from 1 to 50."), "max_tokens": 14}
    whole = reasoning_of(await chat(**asked, reasoning_effort="high"))
    for budget in BUDGETS:
        cut = reasoning_of(await chat(**asked, reasoning_effort="HIGH", **budget))
        assert 0 < len(cut) < len(whole) / 2, budget
    reply = await message(**asked, **BUDGETS[-1], output_config={"effort": "high"})
    assert reply["content"][0]["thinking"] == cut


@feature("Null for an option, a role in capitals, and a reply given back as history", setup="strict")
async def lenient_requests():
    def unset(*names):
        return dict.fromkeys(names)

    tool = {"type": "function", "function": {**TIME, **unset("description", "strict")}}
    usual = await chat(max_tokens=2)
    nulls = unset("tools", "tool_choice", "reasoning", "response_format", "stop", "logprobs", "user", "model")
    assert text(await chat(max_tokens=2, **nulls)) == text(usual)
    assert await chat(max_tokens=1, tools=[tool], reasoning=unset("effort", "max_tokens"))
    shouted = await chat(messages=[{**QUESTION[0], "role": "USER", "name": None}], max_tokens=2)
    assert (text(shouted), prompt_tokens(shouted)) == (text(usual), prompt_tokens(usual))
    assert await chat(messages=[*QUESTION, usual["choices"][0]["message"], *QUESTION], max_tokens=1)

    first = await message(**unset("system", "tools", "thinking", "stop_sequences", "output_config"))
    assert await message(messages=[*QUESTION, first, {**QUESTION[0], "role": "User"}])
    first = await response(**unset("instructions", "tools", "text", "include"), reasoning=unset("effort"))
    echoed = {name: first[name] for name in ("text", "reasoning", "tool_choice", "tools", "instructions")}
    assert await response(input=[*QUESTION, *first["output"], *QUESTION], **echoed)
