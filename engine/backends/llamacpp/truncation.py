"""Cuts what is to be embedded or reranked down to the context, which llama-server does not do.

This is for a model whose texts the server tokenizes itself.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from engine.backends.common.bert import PAIR_MARKERS
from engine.backends.llamacpp.log import PATTERNS
from engine.backends.llamacpp.prompts import tokenize
from engine.calls.client import Client
from engine.calls.errors import overflow_in
from engine.calls.request import Request
from engine.calls.retrieval import PER_DOCUMENT, TRUNCATE, items_of
from utils.errors import StokerError
from utils.routes import EMBEDDINGS

_ATTEMPTS = 4
_MOST_CHARS_PER_TOKEN = 64
_UNKNOWN_CONTEXT = 1 << 17

Post = Callable[[str, dict[str, Any]], Awaitable[Any]]


def limit_of(most: int | None, context: int | None) -> int:
    """`most` is the request's TRUNCATE."""
    limit = context or _UNKNOWN_CONTEXT
    return min(most, limit) if most and most > 0 else limit


async def send(client: Client, request: Request, context: int | None, post: Post) -> Any:
    """A reranker's template and the server's batch size are unknown, so each overflow lowers the limit."""
    body = dict(request.fields)
    most = body.pop(TRUNCATE, None)
    per_document = body.pop(PER_DOCUMENT, None)
    limit = limit_of(most, context)
    attempts_left = _ATTEMPTS
    while True:
        attempts_left -= 1
        if most and request.path == EMBEDDINGS:
            body["input"] = await _inputs(client, request.fields["input"], limit)
        elif (most or per_document) and "documents" in body:
            body |= await _pairs(client, request.fields, limit if most else None, per_document)
        try:
            return await post(request.path, body)
        except StokerError as error:
            overflow = overflow_in(error.message, PATTERNS.overflows)
            if not (most and attempts_left and overflow and overflow.limit):
                raise
            if overflow.limit < limit:
                limit = overflow.limit
            else:
                excess = -(overflow.room or 0)
                limit -= max(excess, 1)


async def _inputs(client: Client, given: Any, limit: int) -> list[Any]:
    """A long text becomes tokens, between the markers that the model expects around them."""
    marked = await tokenize(client, "a", add_special=True)
    unmarked = await tokenize(client, "a", add_special=False)
    place = marked.index(unmarked[0])
    before = marked[:place]
    after = marked[place + 1 :]
    room = max(limit - len(before) - len(after), 1)
    inputs = []
    for item in items_of(given):
        kept = await _beginning(client, item, room)
        if kept:
            inputs.append([*before, *kept, *after])
        elif isinstance(item, list):
            inputs.append(item[:limit])
        else:
            inputs.append(item)
    return inputs


async def _pairs(
    client: Client, body: dict[str, Any], limit: int | None, per_document: int | None
) -> dict[str, Any]:
    query = body["query"]
    rooms = [per_document] if per_document else []  # the limits on a document's tokens
    if limit:
        query = await _shortened(client, query, limit // 2)
        rooms.append(limit - len(await tokenize(client, query, add_special=False)) - PAIR_MARKERS)
    documents = [await _shortened(client, text, max(min(rooms), 1)) for text in body["documents"]]
    return {"query": query, "documents": documents}


async def _shortened(client: Client, text: Any, room: int) -> Any:
    kept = await _beginning(client, text, room)
    return (await client.json("/detokenize", {"tokens": kept}))["content"] if kept else text


async def _beginning(client: Client, text: Any, room: int) -> list[int] | None:
    """The first `room` tokens of a text that has more."""
    if not isinstance(text, str) or len(text.encode(errors="replace")) < room:
        return None
    start = text[: room * _MOST_CHARS_PER_TOKEN]
    tokens = await tokenize(client, start, add_special=False)
    return tokens[:room] if len(tokens) > room or start != text else None
