"""TGI's replies, brought to OpenAI's form.

TGI sends blank ids and finish reasons of its own. It leaves a stop string in the text, and notices one
only at the end of a token.
"""

import os
from collections.abc import Sequence
from typing import Any

from engine.backends.common.tools import call_id
from utils.deltas import Stops, usage

_FINISH_REASONS = {"": None, "eos_token": "stop", "stop_sequence": "stop"}


def as_chunk(reply: dict[str, Any]) -> dict[str, Any]:
    """A whole chat reply as the only chunk of a stream."""
    for choice in reply["choices"]:
        delta = choice["delta"] = choice.pop("message")
        for index, call in enumerate(delta.get("tool_calls") or ()):
            call["index"] = index
    return {**reply, "object": "chat.completion.chunk"}


class Answer:
    """Follows one choice through its chunks, holding back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, streamed: bool) -> None:
        self.overran = False  # the answer has passed a stop string, and TGI is still generating
        self._stops, self._held, self._tokens = Stops(stops), "", 0
        self._streamed = streamed
        self._head: dict[str, Any] = {}
        self._id = os.urandom(12).hex()

    def tidy(self, chunk: dict[str, Any]) -> dict[str, Any]:
        """A chunk, or a whole reply, changed in place."""
        chunk["id"] = f"{'chatcmpl' if str(chunk.get('object')).startswith('chat') else 'cmpl'}-{self._id}"
        self._head = chunk
        for choice in chunk.get("choices") or ():
            self._tokens += 1
            reason = choice.get("finish_reason")
            message = choice.get("delta") or choice.get("message")
            holder, key = (message, "content") if message else (choice, "text")
            # A streamed completion spells out its end-of-sequence token.
            text = "" if self._streamed and reason == "eos_token" else holder.get(key) or ""
            holder[key], stopped = self._release(text, last=bool(reason))
            self.overran = stopped and not reason
            choice["finish_reason"] = "stop" if stopped else _FINISH_REASONS.get(reason or "", reason)
            if message and message.get("tool_calls"):
                _tidy_calls(choice, message)
            for entry in (choice.get("logprobs") or {}).get("content") or ():
                for token in (entry, *entry["top_logprobs"]):
                    token["bytes"] = list(token["token"].encode(errors="replace"))
        return chunk

    def usage(self, prompt_tokens: int) -> dict[str, Any]:
        """The last chunk of a stream that was cut short. TGI sends one chunk for each token."""
        return {**self._head, "choices": [], "usage": usage(prompt_tokens, self._tokens)}

    def _release(self, text: str, last: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop string came after it."""
        text = self._held + self._stops.feed(text)
        safe = len(text) - (self._stops.doubtful() if self._stops.found or not last else 0)
        self._held = "" if self._stops.found else text[safe:]
        return text[:safe], bool(self._stops.found)


def _tidy_calls(choice: dict[str, Any], message: dict[str, Any]) -> None:
    message["content"] = message["content"] or None
    if choice["finish_reason"] == "stop":
        choice["finish_reason"] = "tool_calls"
    for call in message["tool_calls"]:
        call["id"] = call_id()  # TGI's own is always "0"
        call["function"].pop("description", None)
