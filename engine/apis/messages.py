"""Anthropic's Messages API to and from chat."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from engine.backends.common import fields
from utils import jsonio
from utils.errors import Unsupported

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def as_chat(body: dict[str, Any]) -> dict[str, Any]:
    chat = dict(body)
    fields.rename(chat, "stop_sequences", "stop")
    with fields.reading("messages", "system"):
        system = [{"role": "system", "content": chat.pop("system")}] if chat.get("system") else []
        chat["messages"] = [turn for message in [*system, *body["messages"]] for turn in _turns(message)]
    with fields.reading("tools", "tool_choice", "thinking", "output_config"):
        chat["tools"] = [_tool(tool) for tool in body.get("tools") or ()]
        if choice := body.get("tool_choice"):
            named = {"type": "function", "function": {"name": choice.get("name")}}
            chat["tool_choice"] = _TOOL_CHOICES.get(choice["type"], named)
            chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
        if thinking := chat.pop("thinking", None):
            chat["chat_template_kwargs"] = {"enable_thinking": thinking["type"] != "disabled"}
        if wanted := output_format(body):
            chat["response_format"] = {"type": "json_schema", "json_schema": wanted}
    return chat


def output_format(body: dict[str, Any]) -> Any:
    config = body.get("output_config")
    return (config.get("format") if isinstance(config, dict) else None) or body.get("output_format")


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" not in tool:
        raise Unsupported(
            "Each of `tools` needs an `input_schema`: this engine has no built-in tools.", param="tools"
        )
    function = {
        "name": tool["name"],
        "description": tool.get("description", ""),
        "parameters": tool["input_schema"],
    }
    return {"type": "function", "function": function}


def _turns(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each tool result is a turn of its own, ahead of the rest of its message."""
    turn: dict[str, Any] = {"role": message["role"], "content": []}
    for block in _blocks(message["content"]):
        if block["type"] == "tool_result":
            parts = [_part(inner) for inner in _blocks(block.get("content") or "")]
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": _plain(parts)}
        elif block["type"] == "tool_use":
            call = fields.tool_call(block["id"], block["name"], jsonio.dumps(block["input"]).decode())
            turn.setdefault("tool_calls", []).append(call)
        elif block["type"] == "thinking":
            turn["reasoning_content"] = block["thinking"]
        elif block["type"] != "redacted_thinking":
            turn["content"].append(_part(block))
    if turn["content"] or "tool_calls" in turn:
        yield {**turn, "content": _plain(turn["content"])}


def _plain(parts: list[dict[str, Any]]) -> Any:
    """Text alone becomes a string, which every chat template can read."""
    return "\n".join(part["text"] for part in parts) if all(p["type"] == "text" for p in parts) else parts


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] != "image":
        return block
    source = block["source"]
    return {
        "type": "image_url",
        "image_url": source.get("url") or f"data:{source['media_type']};base64,{source['data']}",
    }


class Writer:
    """Turns chat chunks into events. After the last, `reply` is the whole message."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._blocks: list[dict[str, Any]] = []
        self._started = False
        self._arguments = ""
        self.reply: dict[str, Any] = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": body.get("model"),
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},  # chat counts only at the end
        }

    def add(self, thought: str | None, text: str | None, calls: Sequence[Any]) -> Iterator[dict[str, Any]]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": {**self.reply, "content": []}}
        for kind, piece, extra in (("thinking", thought, {"signature": ""}), ("text", text, {})):
            if piece:
                if not self._blocks or self._blocks[-1]["type"] != kind:
                    yield from self._open({"type": kind, kind: "", **extra})
                self._blocks[-1][kind] += piece
                yield self._event("delta", delta={"type": f"{kind}_delta", kind: piece})
        for call in calls:
            if name := call["function"].get("name"):
                yield from self._open({"type": "tool_use", "id": call.get("id"), "name": name, "input": {}})
            if piece := call["function"].get("arguments"):
                self._arguments += piece
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": piece})

    def end(self, finish_reason: str, counts: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield from self._close()
        ending = {"stop_reason": _STOP_REASONS.get(finish_reason, "end_turn"), "stop_sequence": None}
        usage = {
            "input_tokens": counts.get("prompt_tokens", 0),
            "output_tokens": counts.get("completion_tokens", 0),
        }
        self.reply |= {**ending, "usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _open(self, block: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield from self._close()
        self._blocks.append(dict(block))
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[dict[str, Any]]:
        if self._arguments:
            with contextlib.suppress(ValueError):  # cut short
                self._blocks[-1]["input"] = jsonio.loads(self._arguments)
            self._arguments = ""
        if self._blocks:
            yield self._event("stop")

    def _event(self, step: str, **rest: Any) -> dict[str, Any]:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **rest}
