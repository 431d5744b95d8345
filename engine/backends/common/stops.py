"""Ends a stream at a stop string, for engines that lose text at one or do not say which it was."""

import contextlib
from collections.abc import Sequence
from typing import Any

from engine.backends.base import Ask
from engine.calls.request import Request
from utils import deltas
from utils.sse import Event, Events

# Matching runs on the event loop, which serves every stream.
MAX_STOPS = 256
MAX_STOP_CHARS = 1000


def wanted(request: Request) -> Sequence[str]:
    """The stop strings to match here. Too many or too long ones are left to the engine."""
    stops = request.fields.get("stop") or ()
    return stops if len(stops) <= MAX_STOPS and all(len(stop) <= MAX_STOP_CHARS for stop in stops) else ()


async def cut(events: Events, request: Request) -> Events:
    """For one choice. Chunks that may begin a stop string wait whole, which keeps their `logprobs` true.

    Only the answer is searched, and not reasoning or tool calls. Closing `events` stops the engine.
    """
    stops = deltas.Stops(wanted(request))
    held: list[Event] = []
    held_chars = 0  # up to the end of the stop string, once there is one
    async with contextlib.aclosing(events):
        async for event in events:
            held.append(event)
            held_chars += len(stops.feed(deltas.text_of(event.data)))
            doubtful = stops.doubtful()
            while held:
                length = len(deltas.text_of(held[0].data))
                ends_the_stop = stops.found and held[0] is event
                if ends_the_stop or held_chars - length < doubtful:
                    break
                held_chars -= length
                yield held.pop(0)
            if stops.found:
                break
    if not stops.found:
        for event in held:
            yield event
        return
    before_the_stop = deltas.text_of(held[0].data)[: held_chars - len(stops.found)]
    if before_the_stop:
        yield _with(held[0].data, before_the_stop, finish_reason=None)
    reason = {"stop_reason": stops.found} if request.names_stop else {}
    yield _with(held[-1].data, "", finish_reason="stop", logprobs=None, **reason)


async def cut_and_count(ask: Ask, body: dict[str, Any], request: Request) -> Events:
    """`cut`, for an engine that sends a chunk for each token, and usage only after a whole answer."""
    tokens = 0

    async def tallied() -> Events:
        nonlocal tokens
        async with contextlib.aclosing(ask(body)) as events:
            async for event in events:
                tokens += 1
                yield event

    last: dict[str, Any] = {}
    async with contextlib.aclosing(cut(tallied(), request)) as events:
        async for event in events:
            last = event.data
            yield event
    was_cut = any(choice.get("finish_reason") for choice in last.get("choices", ()))
    if was_cut and not last.get("usage"):  # the prompt is in the engine's cache, so this costs one token
        usages = [event.data.get("usage") async for event in ask({**body, "max_tokens": 1})]
        yield Event(None, {**last, "choices": [], "usage": deltas.usage(usages[-1]["prompt_tokens"], tokens)})


def _with(chunk: dict[str, Any], text: str, **ending: Any) -> Event:
    (choice,) = chunk["choices"]
    said = {"delta": {**choice["delta"], "content": text}} if "delta" in choice else {"text": text}
    return Event(None, {**chunk, "choices": [{**choice, **said, **ending}]})
