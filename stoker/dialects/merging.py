"""How the dialects' stream outputs become fewer: in one post to the queue, and in an oversize result."""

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
    """One output that says what these, all of one kind, say."""
    if isinstance(parts[0], Snapshot):
        return parts[-1]
    if isinstance(parts[0], Tokens):
        return _all_tokens(parts)
    return "".join(parts)


def join_encoded(earlier: bytes, later: bytes) -> bytes | None:
    """Two outputs, as JSON, in one; or None. A handler's own may look alike, so nothing is assumed."""
    try:
        if earlier.startswith(_SNAPSHOT_START) and later.startswith(_SNAPSHOT_START):
            held, new = (jsonio.loads(jsonio.loads(raw).rstrip("\0")) for raw in (earlier, later))
            pairs = zip(held["text"], new["text"], strict=True)
            return later if len(held) == 1 and all(text.startswith(old) for old, text in pairs) else None
        if earlier.startswith(_TOKENS_START) and later.startswith(_TOKENS_START):
            both = [jsonio.loads(earlier), jsonio.loads(later)]
            if all(set(part) == {"choices", "usage"} for part in both):
                choices = [{"tokens": ["".join(one["tokens"])]} for one in _all_tokens(both)["choices"]]
                return jsonio.dumps({**both[1], "choices": choices})
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    return None


def join_tgi(held: dict[str, Any], new: dict[str, Any]) -> bool:
    """Add a later TGI event's token to `held`. The last event, and any with alternatives, stay."""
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
