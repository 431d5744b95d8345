"""A request to Anthropic's Messages API as one to chat."""

import re
from collections.abc import Iterator
from typing import Any

from engine.backends.common import fields
from engine.backends.common.turns import text_part
from engine.calls.request import require
from engine.pipeline.apis import common
from engine.pipeline.apis.common import Turn, function, object_of, type_of
from utils import jsonio

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# These concern Anthropic's billing, routing and caching, or have its servers edit the history.
_SKIPPED = (
    "metadata",
    "service_tier",
    "speed",
    "inference_geo",
    "diagnostics",
    "cache_control",
    "context_management",
)
# Claude Code begins its system prompt with a line that differs each time, which would defeat the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_FILE_FIELDS: dict[str, Any] = {
    "path": "string",
    "file_text": "string",
    "old_str": "string",
    "new_str": "string",
    "insert_text": "string",
    "insert_line": "integer",
    "view_range": {"type": "array", "items": {"type": "integer"}},
}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
# Tools that the client runs, and whose schemas only Anthropic's models know, by the beginning of their type.
_BUILT_IN = {
    "bash": ("Run a shell command.", object_of(command="string", restart="boolean")),
    "text_editor": (
        "View, create or edit a text file.",
        object_of("command", "path", command={"enum": _FILE_COMMANDS}, **_FILE_FIELDS),
    ),
    "memory": (
        "Keep notes in files under /memories.",
        object_of(
            "command",
            command={"enum": [*_FILE_COMMANDS, "delete", "rename"]},
            old_path="string",
            new_path="string",
            **_FILE_FIELDS,
        ),
    ),
}


def as_chat(body: dict[str, Any]) -> dict[str, Any]:
    """Fields that chat shares, `thinking` among them, pass as they are."""
    common.refuse(body, "a worker runs no tools of its own", "mcp_servers", "container")
    given = body.get("messages")
    require("messages", isinstance(given, list) and bool(given), "a list of one or more messages")
    chat = {name: value for name, value in body.items() if name not in _SKIPPED}

    stops = chat.pop("stop_sequences", None)
    if stops:
        chat["stop"] = fields.each("stop_sequences", fields.listed(stops), _string)

    with fields.reading("system"):
        system = _system_turn(chat.pop("system", ""))
    turns = [_turns(message, f"messages[{index}]") for index, message in enumerate(body["messages"])]
    chat["messages"] = [system, *common.conversation("messages", turns)]

    tools = body.get("tools", [])
    chat["tools"] = [tool for tool in fields.each("tools", tools, _tool) if tool]
    choice = chat.pop("tool_choice", None)
    if choice:
        with fields.reading("tool_choice"):
            chat |= _tool_choice(choice, tools, chat["tools"])

    with fields.reading("output_config"):
        chat |= _output_fields(chat.pop("output_config", {}), chat.pop("output_format", None))
    return chat


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise fields.Mistake("it must be a string")
    return value


def _system_turn(system: Any) -> Turn:
    texts = [_BILLING_LINE.sub("", block["text"]) for block in _blocks(system)]
    return {"role": "system", "content": "\n".join(filter(None, texts))}


def _output_fields(config: dict[str, Any], older_format: Any) -> dict[str, Any]:
    chat = {}
    if config.get("effort"):
        chat["reasoning_effort"] = config["effort"]
    form = older_format or config.get("format")
    if form:
        chat["response_format"] = fields.schema_format(form["schema"])
    return chat


def _tool(tool: dict[str, Any]) -> dict[str, Any] | None:
    """None for a tool that runs on Anthropic's servers or drives a screen."""
    kind = re.sub(r"_\d+$", "", (tool.get("type") or "custom").lower())
    if kind in _BUILT_IN:
        return function(tool["name"], *_BUILT_IN[kind])
    if kind != "custom" and "input_schema" not in tool:
        if kind == "function":
            raise fields.Mistake("it has OpenAI's form, and Messages takes `name` and `input_schema`")
        return None
    about = [tool.get("description")]
    if tool.get("input_examples"):
        about.append(f"Examples of its input: {jsonio.dumps(tool['input_examples']).decode()}")
    return function(tool["name"], "\n".join(filter(None, about)), tool["input_schema"], tool.get("strict"))


def _tool_choice(choice: dict[str, Any], given: list[Any], offered: list[Any]) -> dict[str, Any]:
    """Chat's fields for it. `given` are the caller's tools, and `offered` those that were not skipped."""
    kind = type_of(choice)
    chat: dict[str, Any] = {}
    if kind == "tool":
        is_given = any(tool.get("name") == choice["name"] for tool in given)
        is_offered = any(tool["function"]["name"] == choice["name"] for tool in offered)
        if is_given and not is_offered:
            raise common.hosted_tool_refusal()
        chat["tool_choice"] = common.named_choice(choice["name"])
    elif kind not in _TOOL_CHOICES:
        raise fields.Mistake("its type must be auto, any, none or tool")
    elif kind == "any" and given and not offered:
        raise common.hosted_tool_refusal()
    else:
        chat["tool_choice"] = _TOOL_CHOICES[kind]
    if choice.get("disable_parallel_tool_use"):
        chat["parallel_tool_calls"] = False
    return chat


def _turns(message: dict[str, Any], name: str) -> list[Turn]:
    """Each tool result is a turn of its own, ahead of the rest of its message. `name` is for errors."""
    with fields.reading(name):
        role = common.role_of(message)
        blocks = _blocks(message["content"] or "")
    results = []
    calls = []
    reasoning = []
    parts: list[dict[str, Any]] = []
    for index, block in enumerate(blocks):
        with fields.reading(f"{name}.content[{index}]"):
            match type_of(block):
                case "tool_result":
                    results.append(_tool_result(block))
                case "tool_use":
                    arguments = jsonio.dumps(block.get("input") or {}).decode()
                    calls.append(fields.tool_call(block["id"], _string(block["name"]), arguments))
                case "thinking":
                    reasoning.append(_string(block["thinking"]))
                case "redacted_thinking":
                    pass  # it is encrypted
                case _:
                    parts += _parts_of(block)
    if not (parts or calls or reasoning):
        return results
    turn: Turn = {"role": role, "content": parts}
    if calls:
        turn["tool_calls"] = calls
    if reasoning:
        turn["reasoning_content"] = "".join(reasoning)
    return [*results, turn]


def _tool_result(block: dict[str, Any]) -> Turn:
    parts = _parts(block.get("content") or "")
    if block.get("is_error"):
        parts.insert(0, text_part("The tool failed."))
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts}


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise TypeError
    return content


def _parts(content: Any) -> list[dict[str, Any]]:
    return [part for block in _blocks(content) for part in _parts_of(block)]


def _parts_of(block: dict[str, Any]) -> Iterator[dict[str, Any]]:
    kind = type_of(block)
    source = block.get("source")
    if kind == "text":
        yield text_part(block["text"])
    elif kind == "image" and source and type_of(source) != "file":
        url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
        yield {"type": "image_url", "image_url": {"url": url}}
    elif kind == "search_result":
        yield text_part(f"{block['title']} ({source}):")
        yield from _parts(block["content"])
    elif kind in ("document", "image"):
        yield from _document_parts(block)
    else:
        yield text_part(common.described(block))


def _document_parts(block: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name in ("title", "context"):
        if block.get(name):
            yield text_part(block[name])
    source = block["source"]
    if type_of(source) in ("text", "content"):
        yield from _parts(source.get("content") or source.get("data", ""))
    else:
        url = f"data:{source.get('media_type', '')};base64,{source.get('data', '')}"
        yield {"type": "file", "file": {"file_data": url}}
