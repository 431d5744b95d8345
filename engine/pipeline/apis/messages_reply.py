"""Chat chunks as the events of Anthropic's Messages API."""

import contextlib
import uuid
from typing import Any

from engine.backends.common import tools
from engine.pipeline.apis.common import Written, cached_tokens, pieces
from utils import jsonio


class Writer:
    """After the last event, `reply` is the whole message."""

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
        }

    def add(self, choice: dict[str, Any], usage: dict[str, Any]) -> Written:
        for kind, text, call_id in pieces(choice):
            yield from self._start(usage)
            if kind == "call":
                yield from self._open(
                    {"type": "tool_use", "id": call_id or tools.call_id(), "name": text, "input": {}}
                )
            elif kind == "arguments":
                self._arguments += text
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
            else:
                name, extra = ("thinking", {"signature": ""}) if kind == "thought" else ("text", {})
                if not self._blocks or self._blocks[-1]["type"] != name:
                    yield from self._open({"type": name, name: "", **extra})
                self._blocks[-1][name] += text
                yield self._event("delta", delta={"type": f"{name}_delta", name: text})

    def end(self, choice: dict[str, Any], usage: dict[str, Any]) -> Written:
        yield from self._start(usage)
        yield from self._close()
        sequence = choice["stop_reason"] if isinstance(choice.get("stop_reason"), str) else None
        if choice["finish_reason"] == "length":
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason, sequence = "tool_use", None
        else:
            reason = "stop_sequence" if sequence else "end_turn"
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        self.reply |= {**ending, "usage": _usage(usage)}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def _start(self, usage: dict[str, Any]) -> Written:
        if not self._started:
            self._started = True
            counts = {**_usage(usage), "output_tokens": 0}
            yield {"type": "message_start", "message": {**self.reply, "content": [], "usage": counts}}

    def _open(self, block: dict[str, Any]) -> Written:
        yield from self._close()
        self._blocks.append(dict(block))
        yield self._event("start", content_block=block)

    def _close(self) -> Written:
        if self._arguments:
            with contextlib.suppress(ValueError, TypeError):  # cut short
                self._blocks[-1]["input"] = dict(jsonio.loads(self._arguments))
            self._arguments = ""
        if self._blocks:
            yield self._event("stop")

    def _event(self, step: str, **rest: Any) -> dict[str, Any]:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **rest}


def _usage(usage: dict[str, Any]) -> dict[str, int]:
    """Anthropic's `input_tokens` are only those that were not in the cache."""
    return {
        "input_tokens": usage.get("prompt_tokens", 0) - cached_tokens(usage),
        "cache_read_input_tokens": cached_tokens(usage),
        "output_tokens": usage.get("completion_tokens", 0),
    }
