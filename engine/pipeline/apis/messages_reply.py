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
                block = {"type": "tool_use", "id": call_id or tools.call_id(), "name": text, "input": {}}
                yield from self._open(block)
            elif kind == "arguments":
                self._arguments += text
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
            elif kind == "reasoning":
                yield from self._write(text, {"type": "thinking", "thinking": "", "signature": ""})
            else:
                yield from self._write(text, {"type": "text", "text": ""})

    def end(self, choice: dict[str, Any], usage: dict[str, Any]) -> Written:
        yield from self._start(usage)
        yield from self._close()
        ending = self._ending(choice)
        self.reply |= {**ending, "usage": _usage(usage)}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def _ending(self, choice: dict[str, Any]) -> dict[str, Any]:
        stop_string = choice["stop_reason"] if isinstance(choice.get("stop_reason"), str) else None
        if choice["finish_reason"] == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": stop_string}
        if any(block["type"] == "tool_use" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {"stop_reason": "stop_sequence" if stop_string else "end_turn", "stop_sequence": stop_string}

    def _write(self, text: str, empty_block: dict[str, Any]) -> Written:
        """Add text to the open block, or to `empty_block` if that is of another type."""
        kind = empty_block["type"]  # also the name of the field that holds the text
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._open(empty_block)
        self._blocks[-1][kind] += text
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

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
            with contextlib.suppress(ValueError, TypeError):  # the arguments were cut short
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
