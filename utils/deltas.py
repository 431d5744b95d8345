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
        same = (h for h in held if h.get("index", 0) == part.get("index", 0)) if by_index else iter(())
        if (earlier := next(same, None)) is None:
            held.append(part)
        else:
            add(earlier, part)


def as_reply(whole: dict[str, Any]) -> dict[str, Any]:
    """Turn joined chunks into the reply that was not streamed, in place."""
    whole["choices"].sort(key=lambda choice: choice.get("index", 0))
    for choice in whole["choices"]:
        if "delta" in choice:
            message = choice["message"] = {"role": "assistant", **choice.pop("delta")}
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


def new_head(model: str | None, *, is_chat: bool) -> dict[str, Any]:
    """The fields that every chunk of one answer repeats."""
    prefix, kind = ("chatcmpl", "chat.completion.chunk") if is_chat else ("cmpl", "text_completion")
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def choice_text(choice: dict[str, Any]) -> str:
    """The text of a choice of a completion, a chat or a chunk of either."""
    said = choice.get("delta") or choice.get("message") or {}
    return str(choice.get("text") or said.get("content") or "")


def text_of(chunk: Any) -> str:
    """The answer's text in one event of any route's stream."""
    if not isinstance(chunk, dict):
        return ""
    if choices := chunk.get("choices"):
        return choice_text(choices[0])
    delta = chunk.get("delta")
    return str((delta.get("text") if isinstance(delta, dict) else delta) or "")


class Stops:
    """Finds stop strings in text that arrives cut anywhere."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._reach = max(map(len, self._stops), default=1) - 1
        self._tail = ""

    def feed(self, piece: str) -> str:
        """The piece, up to the end of the first stop string. Of two that end together, the longer counts."""
        if not self._stops or self.found:
            return "" if self.found else piece
        window = self._tail + piece
        matches = [(at + len(stop), at) for stop in self._stops if (at := window.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = window[start:end]
            return window[len(self._tail) : end]
        self._tail = window[max(0, len(window) - self._reach) :]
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
            longest = max(longest, len(self._tail) - at if at >= 0 else 0)
        return longest
