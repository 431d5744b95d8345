"""Embeddings and reranking, with the options that their clients expect, on every engine."""

import base64
import dataclasses
import math
import struct
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from engine.calls.request import Request, require
from utils.errors import ContextOverflow, InvalidRequest
from utils.routes import RERANK, RERANK_V2

# What a backend is asked, in vLLM's words. A TRUNCATE of -1 stands for the model's limit.
TRUNCATE, PER_DOCUMENT = "truncate_prompt_tokens", "max_tokens_per_doc"
_SUSPECTS = 4  # of the longest items, so many are tried alone to name one that is too long

Send = Callable[[Request], Awaitable[Any]]


async def embed(request: Request, send: Send) -> Any:
    body = request.fields
    if "content" in body:  # llama.cpp's own word
        body.setdefault("input", body.pop("content"))
    given, wanted, form = body.get("input"), body.pop("dimensions", None), body.get("encoding_format")
    items = given if isinstance(given, list) and not (given and type(given[0]) is int) else [given]
    if "input" in body or "messages" not in body:  # vLLM's own form
        valid = bool(items) and all(item and isinstance(item, str | list | dict) for item in items)
        require("input", valid, "a text or a list of texts, none of them empty")
    _require_count("dimensions", wanted)
    _read_truncation(body, by_default=False)
    if wanted:
        require("encoding_format", form in (None, "float", "base64"), "float or base64")
        body["encoding_format"] = "float"
    reply = await _naming_overflows(request, "input", items, send)
    for entry in reply["data"] if wanted else ():
        vector = entry["embedding"]
        require(
            "dimensions", wanted <= len(vector), f"at most {len(vector)}, which is all that the model has"
        )
        length = math.hypot(*vector[:wanted]) or 1
        vector = [value / length for value in vector[:wanted]]
        entry["embedding"] = as_base64(vector) if form == "base64" else vector
    return reply


def as_base64(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


async def rerank(request: Request, send: Send, scores_are_logits: Callable[[Request], bool]) -> Any:
    """/v2/rerank follows Cohere: scores run from 0 to 1, and a long document is cut."""
    body, is_v2 = request.fields, request.path == RERANK_V2
    if "texts" in body and "documents" not in body and not is_v2:  # TEI's form, which llama.cpp answers
        return await send(request)
    given = body.get("documents")
    top_n, with_documents = body.pop("top_n", None), body.pop("return_documents", None)
    require("query", isinstance(body.get("query"), str | dict) and bool(body["query"]), "a text")
    valid = isinstance(given, list) and bool(given) and all(isinstance(item, str | dict) for item in given)
    require("documents", valid, 'a list of one or more texts, or of objects with a "text"')
    require("texts", "texts" not in body, "left out where there are `documents`")
    _require_count("top_n", top_n or None)
    _require_count(PER_DOCUMENT, body.get(PER_DOCUMENT))
    require("return_documents", isinstance(with_documents, bool | None), "true or false")
    _read_truncation(body, by_default=is_v2)
    documents = [{"text": item} if isinstance(item, str) else item for item in body["documents"]]
    body["documents"] = [item["text"] if isinstance(item.get("text"), str) else item for item in documents]

    are_logits = is_v2 and scores_are_logits(request)
    sent = dataclasses.replace(request, path=RERANK[0]) if is_v2 else request
    reply = await _naming_overflows(sent, "documents", body["documents"], send)
    reply["results"] = sorted(reply["results"], key=lambda one: -one["relevance_score"])[: top_n or None]
    for result in reply["results"]:
        if are_logits:
            result["relevance_score"] = (1 + math.tanh(result["relevance_score"] / 2)) / 2  # the sigmoid
        if with_documents:
            result["document"] = documents[result["index"]]
        elif is_v2 or with_documents is False:
            result.pop("document", None)
    return {"id": uuid.uuid4().hex, **reply, "meta": {"api_version": {"version": "2"}}} if is_v2 else reply


def _require_count(name: str, value: Any) -> None:
    require(name, value is None or (type(value) is int and value > 0), "a whole number above 0")


def _read_truncation(body: dict[str, Any], by_default: bool) -> None:
    """Leave TRUNCATE as the one field that asks for it."""
    wanted, most = body.pop("truncate", None), body.pop(TRUNCATE, None)
    require("truncate", isinstance(wanted, bool | None), "true or false")
    require(TRUNCATE, most is None or (type(most) is int and (most > 0 or most == -1)), "above 0, or -1")
    if most or wanted or (wanted is None and by_default):
        body[TRUNCATE] = most or -1


async def _naming_overflows(request: Request, field: str, items: list[Any], send: Send) -> Any:
    """Engines do not say which item is too long, and advise a longer context that the model lacks."""
    try:
        return await send(request)
    except ContextOverflow as overflow:
        error, culprit = overflow, 0 if len(items) == 1 else None
    longest = sorted(range(len(items)), key=lambda index: -len(items[index] or ""))[:_SUSPECTS]
    for index in sorted(longest) if culprit is None else ():
        try:
            await send(dataclasses.replace(request, body={**request.fields, field: [items[index]]}))
        except ContextOverflow as overflow:
            error, culprit = overflow, index
            break
    if error.limit is None:
        raise error
    item = f"an item of `{field}`" if culprit is None else f"`{field}[{culprit}]`"
    size = f"has {error.prompt_tokens} tokens" if error.prompt_tokens else "is longer"
    raise InvalidRequest(
        f"This model's maximum context length is {error.limit} tokens. However, {item}"
        f"{', with the query,' * (field == 'documents')} {size}. "
        'Split it, or send "truncate": true to use its beginning.',
        param=field,
        type=error.type,
    )
