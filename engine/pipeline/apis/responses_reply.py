"""Chat chunks as the events of OpenAI's Responses API, with every field that Open Responses requires."""

import copy
import itertools
import time
import uuid
from typing import Any

from engine.backends.common import tools
from engine.pipeline.apis.common import Written, cached_tokens, pieces
from engine.pipeline.apis.responses_tools import Tool, Toolbox, call_item

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
# What a response repeats of its request, and says if the request had none.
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
    form, reasoning = (body.get("text") or {}).get("format") or {"type": "text"}, body.get("reasoning") or {}
    if form["type"] == "json_schema":
        form = {"name": "answer", "description": None, "strict": False, **form}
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


class Writer:
    """After the last event, `reply` is the whole response."""

    def __init__(self, body: dict[str, Any], toolbox: Toolbox) -> None:
        self.reply = {**blank(body), "tools": toolbox.accepted}
        self._items: list[dict[str, Any]] = self.reply["output"]
        self._toolbox, self._numbers = toolbox, itertools.count()
        self._started = self._is_open = False
        self._thoughts = 0
        # A call that is not a function's has no form until its arguments are whole.
        self._held: tuple[Tool, str] | None = None
        self._arguments = ""

    def add(self, choice: dict[str, Any], usage: dict[str, Any]) -> Written:
        if not self._started:
            self._started = True
            yield from (
                self._event(step, response=copy.deepcopy(self.reply)) for step in ("created", "in_progress")
            )
        for kind, text, call_id in pieces(choice):
            if kind == "call":
                yield from self._close("completed")
                tool, call_id = self._toolbox.tool(text), call_id or tools.call_id()
                if tool.kind == "function":
                    yield from self._open(call_id=call_id, **call_item(tool, ""))
                else:
                    self._held, self._arguments = (tool, call_id), ""
            elif kind == "arguments" and self._held:
                self._arguments += text
            elif kind == "arguments":
                self._items[-1]["arguments"] += text
                yield self._within("function_call_arguments.delta", delta=text)
            else:
                yield from self._write(text, None if kind == "thought" else _logprobs(choice))

    def end(self, choice: dict[str, Any], usage: dict[str, Any]) -> Written:
        status = "incomplete" if choice["finish_reason"] == "length" else "completed"
        yield from self._close(status)
        thoughts = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or self._thoughts
        self.reply["usage"] = {
            "input_tokens": usage.get("prompt_tokens", 0),
            "output_tokens": usage.get("completion_tokens", 0),
            "total_tokens": usage.get("total_tokens", 0),
            "input_tokens_details": {"cached_tokens": cached_tokens(usage), "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": thoughts},
        }
        cut = {"incomplete_details": {"reason": "max_output_tokens"}}
        self.reply |= {
            "status": status,
            **(cut if status == "incomplete" else {"completed_at": int(time.time())}),
        }
        yield self._event(status, response=self.reply)

    def _write(self, text: str, logprobs: list[Any] | None) -> Written:
        """A thought has no `logprobs`."""
        kind = "reasoning" if logprobs is None else "message"
        if not self._is_open or self._items[-1]["type"] != kind:
            yield from self._close("completed")
            own: dict[str, Any] = {"summary": []} if logprobs is None else {"role": "assistant"}
            yield from self._open(type=kind, content=[], **own)
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._items[-1]["content"].append(
                {"type": "reasoning_text", "text": ""} if logprobs is None else part
            )
            yield self._within(
                "content_part.added", content_index=0, part=copy.deepcopy(self._items[-1]["content"][0])
            )
        (part,) = self._items[-1]["content"]
        part["text"] += text
        if logprobs is None:
            self._thoughts += 1
            yield self._within("reasoning_text.delta", content_index=0, delta=text)
        else:
            part["logprobs"] += logprobs
            yield self._within("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open(self, **fields: Any) -> Written:
        item_id = f"{_ID_PREFIXES.get(fields['type'], 'tc')}_{uuid.uuid4().hex}"
        self._items.append({"id": item_id, **fields, "status": "in_progress"})
        self._is_open = True
        yield self._event(
            "output_item.added", output_index=len(self._items) - 1, item=copy.deepcopy(self._items[-1])
        )

    def _close(self, status: str) -> Written:
        if self._held:
            (tool, call_id), self._held = self._held, None
            whole = call_item(tool, self._arguments)
            streamed = _streamed_field(whole)
            yield from self._open(call_id=call_id, **(whole | ({streamed[0]: ""} if streamed else {})))
            if streamed:
                self._items[-1] |= whole
                yield self._within(f"{streamed[1]}.delta", delta=whole[streamed[0]])
        if not self._is_open:
            return
        item, self._is_open = self._items[-1], False
        for part in item.get("content", ()):
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._within(f"{part['type']}.done", content_index=0, **said)
            yield self._within("content_part.done", content_index=0, part=part)
        if streamed := _streamed_field(item):
            yield self._within(f"{streamed[1]}.done", name=item["name"], **{streamed[0]: item[streamed[0]]})
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _within(self, step: str, **rest: Any) -> dict[str, Any]:
        return self._event(step, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **rest)

    def _event(self, step: str, **rest: Any) -> dict[str, Any]:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **rest}


def _streamed_field(item: dict[str, Any]) -> tuple[str, str] | None:
    """Of a call: the field that comes in deltas, and the name of their events."""
    kinds = {
        "function_call": ("arguments", "function_call_arguments"),
        "custom_tool_call": ("input", "custom_tool_call_input"),
    }
    return kinds.get(item["type"])


def _logprobs(choice: dict[str, Any]) -> list[dict[str, Any]]:
    def entry(given: dict[str, Any]) -> dict[str, Any]:
        spelt = given.get("bytes") or list(given["token"].encode(errors="replace"))
        return {"token": given["token"], "logprob": given["logprob"], "bytes": spelt}

    entries = (choice.get("logprobs") or {}).get("content") or ()
    return [
        {**entry(one), "top_logprobs": list(map(entry, one.get("top_logprobs") or ()))} for one in entries
    ]
