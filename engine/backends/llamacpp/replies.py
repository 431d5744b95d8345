"""What llama-server's chat and completions streams lack: counts before the end."""

import contextlib
from typing import Any

from engine.calls.client import END
from engine.calls.continuing import prefill_event
from engine.calls.request import Request
from utils import deltas
from utils.sse import Events


async def counted(events: Events, request: Request) -> Events:
    """Usage on each chunk, from its timings, and an event for the scheduler at each step of the prefill."""
    shows_progress = request.fields.get("return_progress")
    shows_timings = request.fields.get("timings_per_token")
    async with contextlib.aclosing(events):
        async for event in events:
            if event is END:
                continue
            chunk = event.data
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
            yield event
