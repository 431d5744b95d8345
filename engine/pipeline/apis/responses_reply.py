"""Chat chunks as the events of OpenAI's Responses API, with every field that Open Responses requires."""

import copy
import itertools
import time
import uuid
from dataclasses import dataclass
from typing import Any

from engine.backends.common import tools
from engine.pipeline.apis.common import Written, cached_tokens, pieces
from engine.pipeline.apis.responses_tools import Tool, Toolbox, call_item

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
# For each kind of call whose input is streamed: the field that holds it, and the name of its events.
_STREAMED_INPUTS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
# The fields that a response repeats of its request, with their defaults.
_REPEATED: dict[str, Any] = {
    **dict.fromkeys(
        ("instructions", "max_output_tokens", "max_tool_calls", "safety_identifier", "prompt_cache_key")
    ),
    "model": "",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
    "temperature": 1,
    "top_p": 1,
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), 0),
}


def blank(body: dict[str, Any]) -> dict[str, Any]:
    """A response that has just begun."""
    form = (body.get("text") or {}).get("format") or {"type": "text"}
    if form["type"] == "json_schema":
        form = {"name": "answer", "description": None, "strict": False, **form}
    reasoning = body.get("reasoning") or {}
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage", "previous_response_id")),
        **{name: usual if body.get(name) is None else body[name] for name, usual in _REPEATED.items()},
        "output": [],
        "tools": [],
        "text": {"format": form},
        "reasoning": {"effort": reasoning.get("effort"), "summary": None},
        "truncation": "disabled",
        "store": False,
        "background": False,
        "service_tier": "default",
    }


@dataclass
class _HeldCall:
    """A call of a tool that is not a function. Its item can be written only once its arguments are whole."""

    tool: Tool
    call_id: str
    arguments: str = ""


class Writer:
    """After the last event, `reply` is the whole response."""

    def __init__(self, body: dict[str, Any], toolbox: Toolbox) -> None:
        self.reply = {**blank(body), "tools": toolbox.accepted}
        self._items: list[dict[str, Any]] = self.reply["output"]
        self._toolbox = toolbox
        self._numbers = itertools.count()
        self._started = False
        self._is_open = False  # the last item is still being written
        self._reasoning_chunks = 0
        self._held: _HeldCall | None = None

    def add(self, choice: dict[str, Any], usage: dict[str, Any]) -> Written:
        if not self._started:
            self._started = True
            yield self._event("created", response=copy.deepcopy(self.reply))
            yield self._event("in_progress", response=copy.deepcopy(self.reply))
        for kind, text, call_id in pieces(choice):
            if kind == "call":
                yield from self._begin_call(text, call_id or tools.call_id())
            elif kind == "arguments":
                yield from self._write_arguments(text)
            elif kind == "reasoning":
                yield from self._write_reasoning(text)
            else:
                yield from self._write_text(text, _logprobs(choice))

    def end(self, choice: dict[str, Any], usage: dict[str, Any]) -> Written:
        status = "incomplete" if choice["finish_reason"] == "length" else "completed"
        yield from self._close(status)
        counted = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        self.reply["usage"] = {
            "input_tokens": usage.get("prompt_tokens", 0),
            "output_tokens": usage.get("completion_tokens", 0),
            "total_tokens": usage.get("total_tokens", 0),
            "input_tokens_details": {"cached_tokens": cached_tokens(usage), "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": counted or self._reasoning_chunks},
        }
        self.reply["status"] = status
        if status == "incomplete":
            self.reply["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.reply["completed_at"] = int(time.time())
        yield self._event(status, response=self.reply)

    def _begin_call(self, name: str, call_id: str) -> Written:
        yield from self._close("completed")
        tool = self._toolbox.tool(name)
        if tool.kind == "function":
            yield from self._open({"call_id": call_id, **call_item(tool, "")})
        else:
            self._held = _HeldCall(tool, call_id)

    def _write_arguments(self, text: str) -> Written:
        if self._held:
            self._held.arguments += text
        else:
            self._items[-1]["arguments"] += text
            yield self._within("function_call_arguments.delta", delta=text)

    def _write_reasoning(self, text: str) -> Written:
        if not self._is_writing("reasoning"):
            item = {"type": "reasoning", "content": [], "summary": []}
            yield from self._open_with_part(item, {"type": "reasoning_text", "text": ""})
        self._items[-1]["content"][0]["text"] += text
        self._reasoning_chunks += 1
        yield self._within("reasoning_text.delta", content_index=0, delta=text)

    def _write_text(self, text: str, logprobs: list[Any]) -> Written:
        if not self._is_writing("message"):
            item = {"type": "message", "content": [], "role": "assistant"}
            empty_part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            yield from self._open_with_part(item, empty_part)
        (part,) = self._items[-1]["content"]
        part["text"] += text
        part["logprobs"] += logprobs
        yield self._within("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _is_writing(self, kind: str) -> bool:
        return self._is_open and self._items[-1]["type"] == kind

    def _open_with_part(self, item: dict[str, Any], part: dict[str, Any]) -> Written:
        yield from self._close("completed")
        yield from self._open(item)
        self._items[-1]["content"].append(part)
        yield self._within("content_part.added", content_index=0, part=copy.deepcopy(part))

    def _open(self, fields: dict[str, Any]) -> Written:
        prefix = _ID_PREFIXES.get(fields["type"], "tc")
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", **fields, "status": "in_progress"}
        self._items.append(item)
        self._is_open = True
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=copy.deepcopy(item))

    def _write_held_call(self, held: _HeldCall) -> Written:
        item = {"call_id": held.call_id, **call_item(held.tool, held.arguments)}
        if item["type"] not in _STREAMED_INPUTS:
            yield from self._open(item)
            return
        field, event_name = _STREAMED_INPUTS[item["type"]]
        yield from self._open({**item, field: ""})
        self._items[-1][field] = item[field]
        yield self._within(f"{event_name}.delta", delta=item[field])

    def _close(self, status: str) -> Written:
        if self._held:
            yield from self._write_held_call(self._held)
            self._held = None
        if not self._is_open:
            return
        self._is_open = False
        item = self._items[-1]
        for part in item.get("content", ()):
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._within(f"{part['type']}.done", content_index=0, **whole)
            yield self._within("content_part.done", content_index=0, part=part)
        if item["type"] in _STREAMED_INPUTS:
            field, event_name = _STREAMED_INPUTS[item["type"]]
            yield self._within(f"{event_name}.done", name=item["name"], **{field: item[field]})
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _within(self, step: str, **rest: Any) -> dict[str, Any]:
        """An event about the open item."""
        return self._event(step, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **rest)

    def _event(self, step: str, **rest: Any) -> dict[str, Any]:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **rest}


def _logprobs(choice: dict[str, Any]) -> list[dict[str, Any]]:
    def entry(given: dict[str, Any]) -> dict[str, Any]:
        utf8 = given.get("bytes") or list(given["token"].encode(errors="replace"))
        return {"token": given["token"], "logprob": given["logprob"], "bytes": utf8}

    entries = (choice.get("logprobs") or {}).get("content") or ()
    return [
        {**entry(one), "top_logprobs": list(map(entry, one.get("top_logprobs") or ()))} for one in entries
    ]
