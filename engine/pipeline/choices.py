"""`n` choices and lists of prompts as one request each, for engines that miscount or ignore them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from engine.calls.request import MAX_CHOICES, Request
from engine.scheduler.buffer import Buffer
from utils import deltas
from utils.errors import InvalidRequest
from utils.routes import COMPLETIONS
from utils.sse import Event, Events


def split(request: Request) -> list[Request]:
    """One request per choice, in the order of the choices' indexes."""
    body = request.fields
    n = body.get("n") or 1
    prompt = body.get("prompt") if request.path == COMPLETIONS else None
    is_list_of_prompts = isinstance(prompt, list) and not any(isinstance(part, int) for part in prompt)
    if n == 1 and not is_list_of_prompts:
        return [request]
    bodies = [{**body, "prompt": one} for one in body["prompt"]] if is_list_of_prompts else [body]
    count = len(bodies) * n
    if count > MAX_CHOICES:
        message = f"The job asks for {count} choices (prompts times `n`); the limit is {MAX_CHOICES}."
        raise InvalidRequest(message, param="prompt")
    return [
        dataclasses.replace(
            request,
            body=_one_choice(one, choice),
            repeats_prompt=choice > 0,
            prompt_index=place if len(bodies) > 1 else None,
        )
        for place, one in enumerate(bodies)
        for choice in range(n)
    ]


def _one_choice(body: dict[str, Any], choice: int) -> dict[str, Any]:
    part = {name: value for name, value in body.items() if name != "n"}
    if isinstance(part.get("seed"), int) and part["seed"] >= 0:
        part["seed"] += choice  # repeatable, yet not n copies of one answer
    return part


def joined(request: Request, replies: Sequence[Any]) -> dict[str, Any]:
    """One reply from the parts' replies."""
    choices = [{**reply["choices"][0], "index": index} for index, reply in enumerate(replies)]
    usage = _total(request, [reply.get("usage") or {} for reply in replies])
    return {**replies[0], "choices": choices, "usage": usage}


async def interleaved(request: Request, buffers: Sequence[Buffer]) -> Events:
    """One stream from the parts' streams, under one id, with their usage summed in a last chunk."""
    usages: list[dict[str, Any]] = [{} for _ in buffers]
    head: dict[str, Any] = {}
    async for index, event in Buffer.merged(buffers):
        chunk = event.data
        head = head or deltas.head_of(chunk)
        usages[index] = chunk.pop("usage", None) or usages[index]
        if chunk.get("choices"):
            yield Event(None, {**chunk, **head, "choices": [{**chunk["choices"][0], "index": index}]})
    yield Event(None, {**head, "choices": [], "usage": _total(request, usages)})


def _total(request: Request, usages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """As OpenAI counts: each prompt once, however many choices it has."""
    of_first_choices = usages[:: request.fields.get("n") or 1]
    total: dict[str, Any] = deltas.usage(
        sum(usage.get("prompt_tokens", 0) for usage in of_first_choices),
        sum(usage.get("completion_tokens", 0) for usage in usages),
    )
    details = [
        usage["prompt_tokens_details"] for usage in of_first_choices if usage.get("prompt_tokens_details")
    ]
    if details:
        total["prompt_tokens_details"] = {
            "cached_tokens": sum(one.get("cached_tokens") or 0 for one in details)
        }
    return total
