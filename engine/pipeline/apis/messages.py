"""A request to Anthropic's Messages API as one to chat."""

import re
from collections.abc import Iterator
from typing import Any

from engine.backends.common import fields
from engine.backends.common.turns import text_part
from engine.calls.request import require
from engine.pipeline.apis.common import described, function, hosted_tool_refusal, object_of, refuse, role_of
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
_FILE_FIELDS: dict[str, Any] = dict.fromkeys(
    ("path", "file_text", "old_str", "new_str", "insert_text"), "string"
)
_FILE_FIELDS |= {"insert_line": "integer", "view_range": {"type": "array", "items": {"type": "integer"}}}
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
    refuse(body, "a worker runs no tools of its own", "mcp_servers", "container")
    given = body.get("messages")
    require("messages", isinstance(given, list) and bool(given), "a list of one or more messages")
    chat = {name: value for name, value in body.items() if name not in _SKIPPED}
    if stops := chat.pop("stop_sequences", None):
        chat["stop"] = fields.each("stop_sequences", fields.listed(stops), lambda one: text_part(one)["text"])
    with fields.reading("system"):
        system = [_BILLING_LINE.sub("", block["text"]) for block in _blocks(chat.pop("system", ""))]
        chat["messages"] = [{"role": "system", "content": "\n".join(filter(None, system))}]
    for turns in fields.each("messages", given, lambda message: list(_turns(message))):
        chat["messages"] += turns
    chat["tools"] = list(filter(None, fields.each("tools", body.get("tools", ()), _tool)))
    with fields.reading("tool_choice"):
        if choice := chat.pop("tool_choice", None):
            chat |= _choice(choice, body.get("tools", []), chat["tools"])
    with fields.reading("output_config"):  # `thinking` is read as it is on chat
        config = chat.pop("output_config", {})
        if config.get("effort"):
            chat["reasoning_effort"] = config["effort"]
        if form := chat.pop("output_format", None) or config.get("format"):
            chat["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": form["schema"]},
            }
    return chat


def _tool(tool: dict[str, Any]) -> dict[str, Any] | None:
    """None for a tool that runs on Anthropic's servers or drives a screen."""
    kind = re.sub(r"_\d+$", "", tool.get("type") or "custom")
    if kind in _BUILT_IN:
        return function(tool["name"], *_BUILT_IN[kind])
    if kind != "custom" and "input_schema" not in tool:
        return None
    examples = (
        tool.get("input_examples")
        and f"Examples of its input: {jsonio.dumps(tool['input_examples']).decode()}"
    )
    description = "\n".join(filter(None, (tool.get("description"), examples)))
    return function(tool["name"], description, tool["input_schema"], strict=tool.get("strict"))


def _choice(choice: dict[str, Any], given: list[Any], offered: list[Any]) -> dict[str, Any]:
    kind, names = choice["type"], [tool["function"]["name"] for tool in offered]
    is_skipped = (
        kind == "tool"
        and choice["name"] not in names
        and choice["name"] in (one.get("name") for one in given)
    )
    if is_skipped or (kind == "any" and given and not offered):
        raise hosted_tool_refusal()
    word = (
        {"type": "function", "function": {"name": choice["name"]}} if kind == "tool" else _TOOL_CHOICES[kind]
    )
    return {
        "tool_choice": word,
        **({"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}),
    }


def _turns(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each tool result is a turn of its own, ahead of the rest of its message."""
    turn: dict[str, Any] = {"role": role_of(message), "content": []}
    reasoning = []
    for block in _blocks(message["content"] or ""):
        if block["type"] == "tool_result":
            parts = [text_part("The tool failed.")] * bool(block.get("is_error")) + _parts(
                block.get("content") or ""
            )
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts}
        elif block["type"] == "tool_use":
            call = fields.tool_call(
                block["id"], block["name"], jsonio.dumps(block.get("input") or {}).decode()
            )
            turn.setdefault("tool_calls", []).append(call)
        elif block["type"] == "thinking":
            reasoning.append(block["thinking"])
        elif block["type"] != "redacted_thinking":  # which is encrypted
            turn["content"] += _parts([block])
    if reasoning:
        turn["reasoning_content"] = "".join(reasoning)
    if turn["content"] or len(turn) > 2:
        yield turn


def _blocks(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise TypeError
    return [text_part(content)] if isinstance(content, str) else content


def _parts(content: Any) -> list[dict[str, Any]]:
    return [part for block in _blocks(content) for part in _parts_of(block)]


def _parts_of(block: dict[str, Any]) -> Iterator[dict[str, Any]]:
    kind, source = block["type"], block.get("source")
    if kind == "text":
        yield text_part(block["text"])
    elif kind == "image" and source and source["type"] != "file":
        url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
        yield {"type": "image_url", "image_url": {"url": url}}
    elif kind == "search_result":
        yield from (text_part(f"{block['title']} ({source}):"), *_parts(block["content"]))
    elif kind in ("document", "image"):
        yield from (text_part(block[name]) for name in ("title", "context") if block.get(name))
        if block["source"]["type"] in ("text", "content"):
            yield from _parts(block["source"].get("content") or block["source"].get("data", ""))
        else:
            kind, data = (block["source"].get(name, "") for name in ("media_type", "data"))
            yield {"type": "file", "file": {"file_data": f"data:{kind};base64,{data}"}}
    else:
        yield text_part(described(block))
