"""Joins the pieces of a stream, and finds stop strings across them."""

import time
import uuid
from collections.abc import Iterable
from typing import Any

# Strings under these keys arrive in pieces. Any other string (an id, a role) arrives whole, or repeats.
_PIECES = {"text", "content", "reasoning", "reasoning_content", "refusal", "arguments", "transcript", "data"}
_INDEXED = {"choices", "tool_calls"}


def add(whole: dict[str, Any], chunk: dict[str, Any]) -> None:
    """Add a later chunk to `whole`, in place. `whole` takes over the chunk's parts."""
    for key, value in chunk.items():
        held = whole.get(key)
        if held is None or (value and key in ("usage", "timings")):
            whole[key] = value
        elif isinstance(value, dict) and isinstance(held, dict):
            add(held, value)
        elif isinstance(value, list) and isinstance(held, list):
            _extend(held, value, by_index=key in _INDEXED)
        elif key in _PIECES and isinstance(value, str) and isinstance(held, str):
            whole[key] = held + value
        elif value and key != "created":
            whole[key] = value


def _extend(held: list[Any], parts: list[Any], by_index: bool) -> None:
    for part in parts:
        earlier = _with_index(held, part.get("index", 0)) if by_index else None
        if earlier is None:
            held.append(part)
        else:
            add(earlier, part)


def _with_index(parts: list[Any], index: int) -> Any:
    for part in parts:
        if part.get("index", 0) == index:
            return part
    return None


def as_reply(whole: dict[str, Any]) -> dict[str, Any]:
    """Turn joined chunks into the reply that was not streamed, in place."""
    whole["choices"].sort(key=lambda choice: choice.get("index", 0))
    for choice in whole["choices"]:
        if "delta" in choice:
            message = {"role": "assistant", **choice.pop("delta")}
            choice["message"] = message
            message["content"] = message.get("content") or ""
            for call in message.get("tool_calls") or ():
                call.pop("index", None)
            whole["object"] = "chat.completion"
    return whole


def add_typed(held: dict[str, Any], later: dict[str, Any]) -> bool:
    """Add a later Messages or Responses event to `held`, if both are deltas of the same thing."""
    places = ("type", "index", "item_id", "output_index", "content_index", "summary_index")
    if not str(later.get("type")).endswith("delta") or any(held.get(key) != later.get(key) for key in places):
        return False
    if isinstance(held.get("delta"), str) and isinstance(later.get("delta"), str):  # Responses
        held["delta"] += later["delta"]
        if later.get("logprobs"):
            held.setdefault("logprobs", []).extend(later["logprobs"])
        return True
    for key in ("text", "thinking", "partial_json"):  # Messages
        if later["type"] == "content_block_delta" and key in held["delta"] and key in later["delta"]:
            held["delta"][key] += later["delta"][key]
            return True
    return False


def head_of(chunk: dict[str, Any]) -> dict[str, Any]:
    """The fields that all chunks of one answer share."""
    return {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}


def new_head(model: str | None, *, is_chat: bool) -> dict[str, Any]:
    """The fields that every chunk of one answer repeats."""
    prefix = "chatcmpl" if is_chat else "cmpl"
    kind = "chat.completion.chunk" if is_chat else "text_completion"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def choice_text(choice: dict[str, Any]) -> str:
    """The text of a choice of a completion, a chat or a chunk of either."""
    message = choice.get("delta") or choice.get("message") or {}
    return str(choice.get("text") or message.get("content") or "")


def text_of(chunk: Any) -> str:
    """The answer's text in one event of any route's stream."""
    if not isinstance(chunk, dict):
        return ""
    if chunk.get("choices"):
        return choice_text(chunk["choices"][0])
    delta = chunk.get("delta")
    text = delta.get("text") if isinstance(delta, dict) else delta
    return str(text or "")


class Stops:
    """Finds stop strings in text that arrives cut anywhere."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._tail = ""  # the end of the text so far, in which a stop string may have begun
        self._tail_chars = max(map(len, self._stops), default=1) - 1

    def feed(self, piece: str) -> str:
        """The piece, up to the end of the first stop string. Of two that end together, the longer counts."""
        if self.found:
            return ""
        if not self._stops:
            return piece
        window = self._tail + piece
        matches = []
        for stop in self._stops:
            start = window.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            end, start = min(matches)
            self.found = window[start:end]
            return window[len(self._tail) : end]
        self._tail = window[max(0, len(window) - self._tail_chars) :]
        return piece

    def doubtful(self) -> int:
        """How many characters at the end are a stop string, or may yet become one."""
        if self.found:
            return len(self.found)
        longest = 0
        for stop in self._stops:
            at = self._tail.find(stop[0])
            while at >= 0 and not stop.startswith(self._tail[at:]):
                at = self._tail.find(stop[0], at + 1)
            if at >= 0:
                longest = max(longest, len(self._tail) - at)
        return longest
