"""Merges the dialects' stream outputs: those of one post to the queue, and those of an oversize result."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from utils import jsonio

_SNAPSHOT_START = b'"{\\"text\\":['
_TOKENS_START = b'{"choices":[{"tokens":'


class Snapshot(str):
    """An object of a legacy vLLM stream. It repeats all the text so far, so it replaces those before it."""


class Tokens(dict[str, Any]):
    """A delta in worker-vllm's older form."""


def merged(parts: Sequence[Any]) -> Any:
    """These outputs, which are all of one kind, as one."""
    if isinstance(parts[0], Snapshot):
        return parts[-1]
    if isinstance(parts[0], Tokens):
        return _all_tokens(parts)
    return "".join(parts)


def join_encoded(earlier: bytes, later: bytes) -> bytes | None:
    """Two outputs, each as JSON, as one; or None if they cannot be joined."""
    # A handler's own output may begin like one of these, and have any other shape.
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if earlier.startswith(_SNAPSHOT_START) and later.startswith(_SNAPSHOT_START):
            return later if _continues(_snapshot(earlier), _snapshot(later)) else None
        if earlier.startswith(_TOKENS_START) and later.startswith(_TOKENS_START):
            return _joined_tokens([jsonio.loads(earlier), jsonio.loads(later)])
    return None


def _snapshot(encoded: bytes) -> Any:
    line = jsonio.loads(encoded)
    return jsonio.loads(line.rstrip("\0"))


def _continues(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Whether the later snapshot holds all that the earlier one does."""
    pairs = zip(earlier["text"], later["text"], strict=True)
    return len(earlier) == 1 and all(new.startswith(old) for old, new in pairs)


def _joined_tokens(parts: list[dict[str, Any]]) -> bytes | None:
    if any(set(part) != {"choices", "usage"} for part in parts):
        return None
    choices = [{"tokens": ["".join(choice["tokens"])]} for choice in _all_tokens(parts)["choices"]]
    return jsonio.dumps({**parts[-1], "choices": choices})


def join_tgi(held: dict[str, Any], new: dict[str, Any]) -> bool:
    """Add a later TGI event's token to `held`. False for a last event, or one with `top_tokens`."""
    for event in (held, new):
        token = event.get("token")
        if not isinstance(token, dict) or token.get("special") or not isinstance(token.get("text"), str):
            return False
        if event.get("generated_text") is not None or event.get("top_tokens"):
            return False
    text = held["token"]["text"] + new["token"]["text"]
    held["token"] = {"id": 0, "text": text, "logprob": None, "special": False}
    held["index"] = new.get("index")
    return True


def _all_tokens(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    columns = itertools.zip_longest(*(part["choices"] for part in parts), fillvalue={"tokens": []})
    texts = [[token for choice in column for token in choice["tokens"] if token] for column in columns]
    choices = [{"tokens": tokens or [""]} for tokens in texts]
    return {"choices": choices, "usage": parts[-1]["usage"]}
