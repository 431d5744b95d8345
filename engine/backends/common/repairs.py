"""What Stoker adds to the answers of an engine that has no `echo`, and only chat's log-probabilities."""

import contextlib
from typing import Any

from engine.backends.common import fields
from engine.calls.request import Request
from utils import deltas
from utils.routes import COMPLETIONS
from utils.sse import Event, Events


def repaired(events: Events, request: Request) -> Events:
    """One choice's events, with the `echo` and the `logprobs` that the request asks for."""
    if request.path == COMPLETIONS and request.fields.get("echo"):
        events = _with_echo(events, request.fields["prompt"])
    if fields.top_logprobs(request) is not None:
        events = _with_logprobs(events, request)
    return events


async def _with_echo(events: Events, prompt: str) -> Events:
    """For one choice of a completion: the prompt in front of the first text."""
    async with contextlib.aclosing(events):
        async for event in events:
            if prompt and event.data.get("choices"):
                choice = event.data["choices"][0]
                choice["text"] = prompt + choice["text"]
                prompt = ""
            yield event


async def _with_logprobs(events: Events, request: Request) -> Events:
    """For one choice: log-probabilities in the shape of the request's route, with as many as it asks for."""
    top = fields.top_logprobs(request) or 0
    offset = 0
    async with contextlib.aclosing(events):
        async for event in events:
            for choice in event.data.get("choices") or ():
                given = (choice.get("logprobs") or {}).get("content") or ()
                entries = [_entry(entry, top) for entry in given]
                if entries and request.path == COMPLETIONS:
                    choice["logprobs"] = _columns(entries, offset)
                    offset += sum(len(entry["token"]) for entry in entries)
                elif entries:
                    choice["logprobs"] = {"content": entries, "refusal": None}
            yield event


def prompt_count(tokens: int) -> Event:
    """The whole stream for a chat that `counts_only`."""
    choice = {"index": 0, "delta": {}, "finish_reason": "length"}
    return Event(None, {"choices": [choice], "usage": deltas.usage(tokens, 0)})


def _columns(entries: list[dict[str, Any]], offset: int) -> dict[str, list[Any]]:
    """The shape of completions. `offset` is the place of the first token in the answer's text."""
    offsets = []
    alternatives = []
    for entry in entries:
        offsets.append(offset)
        offset += len(entry["token"])
        alternatives.append({one["token"]: one["logprob"] for one in (*entry["top_logprobs"], entry)})
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": alternatives,
        "text_offset": offsets,
    }


def _entry(given: dict[str, Any], top: int) -> dict[str, Any]:
    """Ollama leaves out whatever is empty."""
    blank = {"token": "", "bytes": None}
    return {
        **blank,
        **given,
        "top_logprobs": [blank | other for other in given.get("top_logprobs", ())[:top]],
    }
