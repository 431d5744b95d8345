"""Ends a stream at a stop string, for engines that lose text at one or do not say which it was."""

import contextlib
from collections.abc import Sequence
from typing import Any

from engine.calls.client import END
from engine.calls.request import Request
from utils import deltas
from utils.sse import Event, Events

MAX_STOPS, MAX_STOP_CHARS = 256, 1000  # matching runs on the loop that serves every stream


def wanted(request: Request) -> Sequence[str]:
    """The stop strings to match here. Too many or too long ones are left to the engine."""
    stops = request.fields.get("stop") or ()
    return stops if len(stops) <= MAX_STOPS and all(len(stop) <= MAX_STOP_CHARS for stop in stops) else ()


async def cut(events: Events, request: Request) -> Events:
    """For one choice. Chunks that may begin a stop string wait whole, which keeps their `logprobs` true.

    Only the answer is searched, and not thoughts or tool calls. Closing `events` stops the engine.
    """
    stops, held, held_chars = deltas.Stops(wanted(request)), list[Event](), 0
    async with contextlib.aclosing(events):
        async for event in events:
            if event is END:
                continue
            held.append(event)
            held_chars += len(stops.feed(deltas.text_of(event.data)))
            doubtful = stops.doubtful()
            while held and held_chars - (length := len(deltas.text_of(held[0].data))) >= doubtful:
                if stops.found and held[0] is event:
                    break
                held_chars -= length
                yield held.pop(0)
            if stops.found:
                break
    if not stops.found:
        for event in held:
            yield event
        return
    if kept := deltas.text_of(held[0].data)[: held_chars - len(stops.found)]:
        yield _with(held[0].data, kept, finish_reason=None)
    reason = {"stop_reason": stops.found} if request.names_stop else {}
    yield _with(held[-1].data, "", finish_reason="stop", logprobs=None, **reason)


def _with(chunk: dict[str, Any], text: str, **ending: Any) -> Event:
    (choice,) = chunk["choices"]
    said = {"delta": {**choice["delta"], "content": text}} if "delta" in choice else {"text": text}
    return Event(None, {**chunk, "choices": [{**choice, **said, **ending}]})
