"""OpenAI's Responses API to and from chat."""

import copy
import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from engine.backends.common import fields
from utils.errors import Unsupported

CUT_SHORT: dict[str, Any] = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


def as_chat(body: dict[str, Any]) -> dict[str, Any]:
    chat = dict(body)
    for name in ("previous_response_id", "conversation", "background", "prompt"):
        if body.get(name):
            raise Unsupported(f"`{name}` is not supported: a worker keeps nothing between jobs.", param=name)
    fields.rename(chat, "max_output_tokens", "max_tokens")
    with fields.reading("input"):
        given = chat.pop("input")
        turns = chat["messages"] = []
        if instructions := chat.pop("instructions", None):
            turns.append({"role": "system", "content": instructions})
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            _add(turns, item)
    with fields.reading("tools", "tool_choice", "text"):
        chat["tools"] = [_tool(tool) for tool in body.get("tools") or ()]
        if isinstance(choice := body.get("tool_choice"), dict):
            chat["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
        if wanted := (chat.pop("text", None) or {}).get("format"):
            chat["response_format"] = wanted
    return chat


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool["type"] != "function":
        raise Unsupported(
            "`tools` may hold only functions: this engine has no built-in tools.", param="tools"
        )
    return {
        "type": "function",
        "function": {k: tool[k] for k in ("name", "description", "parameters") if tool.get(k)},
    }


def _add(turns: list[dict[str, Any]], item: dict[str, Any]) -> None:
    kind = item.get("type", "message")
    if kind == "message":
        turns.append({"role": item["role"], "content": _content(item["content"])})
    elif kind == "function_call_output":
        turns.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
    elif kind == "function_call":
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": ""})
        call = fields.tool_call(item["call_id"], item["name"], item["arguments"])
        turns[-1].setdefault("tool_calls", []).append(call)
    elif kind != "reasoning":
        raise Unsupported(
            f"`input` holds an item of type {str(kind)[:40]!r}, which this engine cannot read.", param="input"
        )


def _content(content: Any) -> Any:
    kinds = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
    if isinstance(content, str):
        return content
    return [{**part, "type": kinds.get(part["type"], part["type"])} for part in content]


class Writer:
    """Turns chat chunks into events. After the last, `reply` is the whole response."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._items: list[dict[str, Any]] = []
        self._numbers = itertools.count()
        self._started = False
        echoed = ("model", "instructions", "max_output_tokens", "temperature", "top_p", "metadata")
        self.reply: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            **{name: body.get(name) for name in echoed},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def add(self, thought: str | None, text: str | None, calls: Sequence[Any]) -> Iterator[dict[str, Any]]:
        if not self._started:
            self._started = True
            yield from (self._event(step, response=self.reply) for step in ("created", "in_progress"))
        yield from self._write("reasoning", "reasoning_text", thought)
        yield from self._write("message", "output_text", text)
        for call in calls:
            if name := call["function"].get("name"):
                yield from self._open("function_call", call_id=call.get("id"), name=name, arguments="")
            if piece := call["function"].get("arguments"):
                self._items[-1]["arguments"] += piece
                yield self._within("function_call_arguments.delta", delta=piece)

    def end(self, finish_reason: str, counts: dict[str, Any]) -> Iterator[dict[str, Any]]:
        ending = CUT_SHORT if finish_reason == "length" else {"status": "completed"}
        yield from self._close(ending["status"])
        cached = counts.get("prompt_tokens_details") or {}
        usage = {
            "input_tokens": counts.get("prompt_tokens", 0),
            "output_tokens": counts.get("completion_tokens", 0),
            "total_tokens": counts.get("total_tokens", 0),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0, **cached},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        self.reply |= {**ending, "usage": usage}
        yield self._event(ending["status"], response=self.reply)

    def _write(self, kind: str, part_kind: str, piece: str | None) -> Iterator[dict[str, Any]]:
        if not piece:
            return
        if not self._items or self._items[-1]["type"] != kind:
            own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open(kind, content=[], **own)
            part = {"type": part_kind, "text": "", **({"annotations": []} if kind == "message" else {})}
            self._items[-1]["content"].append(part)
            yield self._within("content_part.added", content_index=0, part=part)
        self._items[-1]["content"][0]["text"] += piece
        yield self._within(f"{part_kind}.delta", content_index=0, delta=piece, logprobs=[])

    def _open(self, kind: str, **rest: Any) -> Iterator[dict[str, Any]]:
        yield from self._close("completed")
        self._items.append(
            {"id": f"{kind}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **rest}
        )
        yield self._within("output_item.added", item=self._items[-1])

    def _close(self, status: str) -> Iterator[dict[str, Any]]:
        for item in self._items[-1:]:
            for part in item.get("content", ()):
                yield self._within(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
                yield self._within("content_part.done", content_index=0, part=part)
            if "arguments" in item:
                yield self._within(
                    "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
                )
            item["status"] = status
            yield self._within("output_item.done", item=item)

    def _within(self, step: str, **rest: Any) -> dict[str, Any]:
        return self._event(step, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **rest)

    def _event(self, step: str, **rest: Any) -> dict[str, Any]:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **copy.deepcopy(rest)}
