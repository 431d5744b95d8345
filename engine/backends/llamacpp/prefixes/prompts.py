"""Compares requests' prompts without tokenizing them."""

import zlib
from typing import Any

from engine.backends.llamacpp import multimodal
from utils import jsonio

_LEAST_COMMON_BYTES = 64
_LONGEST_PROMPT_BYTES = 1_000_000


def prompt_of(body: dict[str, Any]) -> bytes:
    """Bytes that begin alike when two requests' tokens do. Empty for one that must share nothing."""
    messages = [] if "prompt" in body else body.get("messages") or []
    if multimodal.media_count(body) or body.get("cache_prompt") is False:
        return b""
    tools = body.get("tools")
    system = [turn for turn in messages[:1] if turn.get("role") == "system"]
    # Templates differ in whether tools or the system turn come first, so with tools both must be the same.
    checksum = zlib.crc32(repr([tools, system]).encode()) if tools else None
    in_order = [body.get("chat_template_kwargs"), checksum, tools, messages or body.get("prompt")]
    try:
        return jsonio.dumps(in_order)[:_LONGEST_PROMPT_BYTES]
    except TypeError:  # it is not JSON, so the client refuses it
        return b""


def common_length(one: bytes, other: bytes) -> int:
    """Of their common beginning, by bisection; 0 if that is negligible."""
    if len(one) < _LEAST_COMMON_BYTES or not other.startswith(one[:_LEAST_COMMON_BYTES]):
        return 0
    low = _LEAST_COMMON_BYTES
    high = min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(one[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
