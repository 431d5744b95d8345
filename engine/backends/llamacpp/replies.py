"""What llama-server's chat and completions streams lack: counts before the end, and one `created`."""

import contextlib
from typing import Any

from engine.calls.continuing import prefill_event
from engine.calls.request import Request
from utils import deltas
from utils.sse import Events


async def counted(events: Events, request: Request) -> Events:
    """Usage on each chunk, from its timings, and an event for the scheduler at each step of the prefill."""
    shows_progress = request.fields.get("return_progress")
    shows_timings = request.fields.get("timings_per_token")
    created = None
    is_counted = False
    finishing = None  # a chat's last chunk, whose usage the server sends with it as a further chunk
    async with contextlib.aclosing(events):
        async for event in events:
            chunk = event.data
            if "created" in chunk:  # the server gives each chunk the time at which it is sent
                created = created or chunk["created"]
                chunk["created"] = created
            progress = chunk.get("prompt_progress")
            if progress:
                if shows_progress:
                    yield event
                yield prefill_event(progress["total"], progress["total"] - progress["processed"])
                continue
            timings = chunk.get("timings")
            if timings and "usage" not in chunk:
                cached = timings.get("cache_n", 0)
                usage: dict[str, Any] = deltas.usage(cached + timings["prompt_n"], timings["predicted_n"])
                usage["prompt_tokens_details"] = {"cached_tokens": cached}
                chunk["usage"] = usage
                if not shows_timings:
                    del chunk["timings"]
            if finishing:
                finishing.data["usage"] = dict(chunk.get("usage") or {})
                yield finishing
                finishing = None
            if is_counted and "usage" not in chunk and _is_last(chunk):
                finishing = event
                continue
            is_counted = is_counted or bool(timings)
            yield event
    if finishing:
        yield finishing


def _is_last(chunk: dict[str, Any]) -> bool:
    return any(choice.get("finish_reason") for choice in chunk.get("choices") or ())
