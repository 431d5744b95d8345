"""What llama-server's chat and completions streams lack: counts before the end."""

import contextlib
from typing import Any

from engine.calls.client import END, Client
from utils import deltas
from utils.routes import TOKENIZE
from utils.sse import Events


async def counted(events: Events, keep_timings: bool) -> Events:
    """Usage on each chunk, from its timings, since a stream that is ended early gets none."""
    async with contextlib.aclosing(events):
        async for event in events:
            timings = None if event is END else event.data.get("timings")
            if timings and "usage" not in event.data:
                cached = timings.get("cache_n", 0)
                usage = deltas.usage(cached + timings["prompt_n"], timings["predicted_n"])
                event.data["usage"] = {**usage, "prompt_tokens_details": {"cached_tokens": cached}}
                if not keep_timings:
                    del event.data["timings"]
            yield event


async def prompt_tokens(client: Client, body: dict[str, Any]) -> int:
    """Without a prefill, so that one past the context is counted too."""
    prompt = (await client.json("/apply-template", body))["prompt"]
    return len((await client.json(TOKENIZE, {"content": prompt, "add_special": True}))["tokens"])
