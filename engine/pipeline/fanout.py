"""`n` choices and lists of prompts as one request each, for engines that miscount or ignore them."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from engine.calls.request import MAX_CHOICES, Request
from utils import aio, deltas
from utils.errors import InvalidRequest
from utils.routes import COMPLETIONS
from utils.sse import Event, Events


def split(request: Request) -> list[Request]:
    """One request per choice, in the order of the choices' indexes."""
    body, n = request.fields, request.fields.get("n") or 1
    prompt = body.get("prompt") if request.path == COMPLETIONS else None
    several = isinstance(prompt, list) and not any(isinstance(part, int) for part in prompt)
    if n == 1 and not several:
        return [request]
    variants = [{"prompt": one} for one in body["prompt"]] if several else [{}]
    if (choices := len(variants) * n) > MAX_CHOICES:
        message = f"The job asks for {choices} choices (prompts times `n`); the limit is {MAX_CHOICES}."
        raise InvalidRequest(message, param="prompt")
    parts = []
    for place, variant in enumerate(variants):
        for i in range(n):
            part = {key: value for key, value in {**body, **variant}.items() if key != "n"}
            if isinstance(part.get("seed"), int) and part["seed"] >= 0:
                part["seed"] += i  # repeatable, yet not n copies of one answer
            prompt_index = place if len(variants) > 1 else None
            parts.append(
                dataclasses.replace(request, body=part, repeats_prompt=i > 0, prompt_index=prompt_index)
            )
    return parts


def joined(request: Request, replies: Sequence[Any]) -> dict[str, Any]:
    """One reply from the parts' replies."""
    choices = [{**reply["choices"][0], "index": index} for index, reply in enumerate(replies)]
    usage = _total(request, [reply.get("usage") for reply in replies])
    return {**replies[0], "choices": choices, "usage": usage}


async def interleave(request: Request, streams: Sequence[Events]) -> Events:
    """One stream from the parts' streams, under one id, with their usage summed in a last chunk."""
    arrivals: asyncio.Queue[tuple[int, Event | Exception | None]] = asyncio.Queue(len(streams))

    async def read(index: int) -> None:
        try:
            async with contextlib.aclosing(streams[index]) as events:
                async for event in events:
                    await arrivals.put((index, event))
        except Exception as error:
            await arrivals.put((index, error))
        else:
            await arrivals.put((index, None))

    tasks = [asyncio.create_task(read(index)) for index in range(len(streams))]
    usages: list[Any] = [None] * len(streams)
    head: dict[str, Any] = {}
    try:
        running = len(tasks)
        while running:
            index, event = await arrivals.get()
            if isinstance(event, Exception):
                raise event
            if event is None:
                running -= 1
                continue
            chunk = event.data
            head = head or {key: chunk[key] for key in ("id", "object", "created", "model") if key in chunk}
            usages[index] = chunk.pop("usage", None) or usages[index]
            if chunk.get("choices"):
                yield Event(None, {**chunk, **head, "choices": [{**chunk["choices"][0], "index": index}]})
    finally:
        await aio.cancel(*tasks)
    yield Event(None, {**head, "choices": [], "usage": _total(request, usages)})


def _total(request: Request, usages: Sequence[Any]) -> dict[str, Any]:
    """As OpenAI counts: each prompt once, however many choices it has."""
    n = request.fields.get("n") or 1
    prompt = sum((usage or {}).get("prompt_tokens", 0) for usage in usages[::n])
    completion = sum((usage or {}).get("completion_tokens", 0) for usage in usages)
    details = [
        usage["prompt_tokens_details"]
        for usage in usages[::n]
        if usage and usage.get("prompt_tokens_details")
    ]
    cached = {
        "prompt_tokens_details": {"cached_tokens": sum(one.get("cached_tokens") or 0 for one in details)}
    }
    return {**deltas.usage(prompt, completion), **(cached if details else {})}
