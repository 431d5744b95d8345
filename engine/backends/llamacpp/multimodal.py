"""Completions and token counts on a llama-server that has a projector."""

import contextlib
from typing import Any

from engine.backends.llamacpp.log import PATTERNS
from engine.calls.client import Client
from engine.calls.errors import overflow_in
from utils import deltas
from utils.errors import IncompleteStream, StokerError
from utils.sse import Event, Events


async def completion(client: Client, body: dict[str, Any]) -> Events:
    """With a projector, /v1/completions takes only text. Pictures and token ids go to /completion."""
    head = deltas.new_head(body.get("model"), is_chat=False)
    async with contextlib.aclosing(client.events("/completion", body, reuse=False)) as events:
        async for event in events:
            yield Event(None, head | _as_chunk(event.data))


def _as_chunk(native: dict[str, Any]) -> dict[str, Any]:
    tokens = native.get("completion_probabilities")
    choice = {
        "index": 0,
        "text": native["content"],
        "logprobs": {"content": tokens} if tokens else None,
        "finish_reason": None,
    }
    chunk: dict[str, Any] = {name: native[name] for name in ("timings", "prompt_progress") if name in native}
    if native["stop"]:
        choice["finish_reason"] = "stop" if native["stop_type"] in ("eos", "word") else "length"
        chunk["usage"] = deltas.usage(native["tokens_evaluated"], native["tokens_predicted"])
    return {**chunk, "choices": [choice]}


def media_count(body: dict[str, Any]) -> int:
    """The images and pieces of audio in a chat or a completion."""
    if "prompt" in body:
        prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        holders = [one for one in (body, *prompts) if isinstance(one, dict)]
        return sum(len(holder.get("multimodal_data") or ()) for holder in holders)
    contents = (
        turn["content"] for turn in body.get("messages") or () if isinstance(turn.get("content"), list)
    )
    return sum(part.get("type") != "text" for content in contents for part in content)


def without_media(body: dict[str, Any]) -> dict[str, Any]:
    if not media_count(body):
        return body
    if "prompt" in body:
        prompt = body["prompt"][0] if isinstance(body["prompt"], list) else body["prompt"]
        return {**body, "prompt": prompt.get("prompt_string", "") if isinstance(prompt, dict) else prompt}
    return {**body, "messages": [_text_only(turn) for turn in body["messages"]]}


def _text_only(turn: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(turn.get("content"), list):
        return turn
    return {**turn, "content": [part for part in turn["content"] if part.get("type") == "text"]}


async def prompt_tokens(answer: Events) -> int:
    """From an answer of one token: /tokenize would count a picture's marker, and not the picture."""
    try:
        usages = [event.data.get("usage") async for event in answer]
    except StokerError as error:
        overflow = overflow_in(error.message, PATTERNS.overflows)
        if overflow and overflow.prompt_tokens:
            return overflow.prompt_tokens
        raise
    if not any(usages):
        raise IncompleteStream("The engine's stream ended before it had counted the prompt.")
    return int(next(filter(None, usages))["prompt_tokens"])
