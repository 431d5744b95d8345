"""TGI's replies, brought to OpenAI's form. TGI sends blank ids, and finish reasons of its own."""

import os
from typing import Any

from engine.backends.common.tools import call_id

_FINISH_REASONS = {"": None, "eos_token": "stop", "stop_sequence": "stop"}


def as_chunk(reply: dict[str, Any]) -> dict[str, Any]:
    """A whole chat reply as the only chunk of a stream."""
    for choice in reply["choices"]:
        delta = choice["delta"] = choice.pop("message")
        for index, call in enumerate(delta.get("tool_calls") or ()):
            call["index"] = index
    return {**reply, "object": "chat.completion.chunk"}


def new_id() -> str:
    return os.urandom(12).hex()


def tidy(chunk: dict[str, Any], answer_id: str, *, is_streamed: bool) -> None:
    """Change a chunk, or a whole reply, in place."""
    prefix = "chatcmpl" if str(chunk.get("object")).startswith("chat") else "cmpl"
    chunk["id"] = f"{prefix}-{answer_id}"
    for choice in chunk.get("choices") or ():
        reason = choice.get("finish_reason") or ""
        choice["finish_reason"] = _FINISH_REASONS.get(reason, reason)
        message = choice.get("delta") or choice.get("message")
        holder = message or choice
        key = "content" if message else "text"
        spells_out_eos = is_streamed and reason == "eos_token"
        if spells_out_eos or not holder.get(key):
            holder[key] = ""
        if message and message.get("tool_calls"):
            _tidy_calls(choice, message)
        _add_bytes(choice.get("logprobs") or {})


def _add_bytes(logprobs: dict[str, Any]) -> None:
    for entry in logprobs.get("content") or ():
        for token in (entry, *entry["top_logprobs"]):
            token["bytes"] = list(token["token"].encode(errors="replace"))


def _tidy_calls(choice: dict[str, Any], message: dict[str, Any]) -> None:
    message["content"] = message["content"] or None
    if choice["finish_reason"] == "stop":
        choice["finish_reason"] = "tool_calls"
    for call in message["tool_calls"]:
        call["id"] = call_id()  # TGI's own is always "0"
        call["function"].pop("description", None)
