"""Embeddings and reranking, with the options that their clients expect, on every engine."""

import base64
import dataclasses
import math
import struct
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from engine.calls.request import Request
from engine.calls.request import require as require_field
from utils.errors import ContextOverflow, InvalidRequest
from utils.routes import RERANK, RERANK_V2

# What a backend is asked, in vLLM's words. A TRUNCATE of -1 stands for the model's limit.
TRUNCATE = "truncate_prompt_tokens"
PER_DOCUMENT = "max_tokens_per_doc"
_OWN_IDS = "model_token_ids"
_SUSPECTS = 4  # of the longest items, so many are tried alone to name one that is too long
_TEXT_OR_OBJECT = 'a text, which an object holds under "text"'

Send = Callable[[Request], Awaitable[Any]]


async def embed(request: Request, send: Send) -> Any:
    body = request.fields
    if "content" in body:  # llama.cpp's own word
        body.setdefault("input", body.pop("content"))
    items = []
    if "input" in body or "messages" not in body:  # vLLM's own form has `messages`
        items = _read_inputs(body)
    dimensions = body.pop("dimensions", None)
    _require_count("dimensions", dimensions)
    _read_truncation(body, by_default=False)
    form = str(body.pop("encoding_format", None) or "float").lower()
    require("encoding_format", form in ("float", "base64"), "float or base64")
    body["encoding_format"] = "float" if dimensions else form

    reply = await _naming_overflows(request, "input", items, send)
    if dimensions:
        for entry in reply["data"]:
            vector = _shortened(entry["embedding"], dimensions)
            entry["embedding"] = as_base64(vector) if form == "base64" else vector
    return reply


def items_of(given: Any) -> list[Any]:
    """`input` as a list of texts or of lists of ids. One text, or one list of ids, may stand alone."""
    is_one = not isinstance(given, list) or (bool(given) and type(given[0]) is int)
    return [given] if is_one else list(given)


def _read_inputs(body: dict[str, Any]) -> list[Any]:
    check_token_ids(body)
    items = [_text_of(item) for item in items_of(body.get("input"))]
    require("input", any(items), "a text or a list of texts, none of them empty")
    for index, item in enumerate(items):
        require(
            "input", bool(item) and isinstance(item, str | list | dict), "a text that is not empty", index
        )
        if isinstance(item, list):
            are_ids = all(type(token) is int and 0 <= token < 2**31 for token in item)
            require("input", are_ids, "a text, or a list of token ids", index)
    body["input"] = items
    return items


def check_token_ids(body: dict[str, Any]) -> None:
    """Ids from another tokenizer would give a meaningless vector, so the caller must vouch for them."""
    are_own = body.pop(_OWN_IDS, None)
    require(_OWN_IDS, isinstance(are_own, bool | None), "true or false")
    for index, item in enumerate(items_of(body.get("input"))):
        if isinstance(item, list) and any(type(token) is int for token in item) and not are_own:
            raise InvalidRequest(
                f"`input[{index}]` holds token ids, which may be another model's. Send text: LangChain's "
                "OpenAIEmbeddings does so with check_embedding_ctx_length=False. "
                f'If the ids come from this model\'s own tokenizer, add "{_OWN_IDS}": true.',
                param="input",
            )


def _shortened(vector: list[float], dimensions: int) -> list[float]:
    require(
        "dimensions", dimensions <= len(vector), f"at most {len(vector)}, which is all that the model has"
    )
    length = math.hypot(*vector[:dimensions]) or 1
    return [value / length for value in vector[:dimensions]]


def as_base64(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


async def rerank(request: Request, send: Send) -> Any:
    """/v2/rerank follows Cohere, which cuts a long document. A body with `texts` follows TEI."""
    body = request.fields
    is_v2 = request.path == RERANK_V2
    field = "texts" if "texts" in body and "documents" not in body and not is_v2 else "documents"
    documents = _read_documents(body, field)
    top_n = body.pop("top_n", None) or None
    _require_count("top_n", top_n)
    _require_count(PER_DOCUMENT, body.get(PER_DOCUMENT))
    with_documents = _take_switch(body, "return_text" if field == "texts" else "return_documents")
    require("raw_scores", not _take_switch(body, "raw_scores"), "false: scores run from 0 to 1")
    require(
        "use_activation", _take_switch(body, "use_activation") is not False, "true: scores run from 0 to 1"
    )
    _read_truncation(body, by_default=is_v2)

    sent = dataclasses.replace(request, path=RERANK[0]) if is_v2 else request
    try:
        reply = await _naming_overflows(sent, "documents", body["documents"], send)
    except InvalidRequest as error:
        raise _about(field, error) from None
    results = sorted(reply["results"], key=lambda result: -result["relevance_score"])[:top_n]
    if field == "texts":
        return [_as_tei(result, body["documents"] if with_documents else None) for result in results]
    for result in results:
        if with_documents:
            document = documents[result["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
        elif is_v2 or with_documents is False:
            result.pop("document", None)
    reply["results"] = results
    return {"id": uuid.uuid4().hex, **reply, "meta": {"api_version": {"version": "2"}}} if is_v2 else reply


def _read_documents(body: dict[str, Any], field: str) -> list[Any]:
    """Leave the query and `documents` in the body as texts, and return the documents as they were given."""
    body["query"] = _text_of(body.get("query"))
    require("query", bool(body["query"]) and _can_be_ranked(body["query"]), _TEXT_OR_OBJECT)
    given = body.pop(field, None)
    require(field, isinstance(given, list) and bool(given), 'a list of texts, or of objects with a "text"')
    require("texts", "texts" not in body, "left out where there are `documents`")
    body["documents"] = [_text_of(item) for item in given]
    for index, item in enumerate(body["documents"]):
        require(field, _can_be_ranked(item), _TEXT_OR_OBJECT, index)
    return list(given)


def _text_of(item: Any) -> Any:
    """The text of an object such as a reply's `document`. One with a picture is left to the engine."""
    has_text = isinstance(item, dict) and isinstance(item.get("text"), str)
    return item["text"] if has_text and not item.get("image") else item


def _can_be_ranked(item: Any) -> bool:
    """An object without a text may be a picture, in llama.cpp's form or in vLLM's."""
    if isinstance(item, dict):
        return bool(item.get("image")) or any(isinstance(item.get(key), list) for key in ("text", "content"))
    return isinstance(item, str)


def _as_tei(result: dict[str, Any], texts: list[Any] | None) -> dict[str, Any]:
    entry = {"index": result["index"], "score": result["relevance_score"]}
    return {**entry, "text": texts[result["index"]]} if texts else entry


def _about(field: str, error: InvalidRequest) -> InvalidRequest:
    """An error about `documents`, under the name that the caller gave them."""
    if error.param != "documents" or field == "documents":
        return error
    return InvalidRequest(error.message.replace("`documents", f"`{field}"), param=field, type=error.type)


def require(name: str, holds: bool, rule: str, index: int | None = None) -> None:
    """`index` names an item of a list."""
    if index is None:
        require_field(name, holds, rule)
    elif not holds:
        raise InvalidRequest(f"`{name}[{index}]` is not accepted: it must be {rule}.", param=name)


def _require_count(name: str, value: Any) -> None:
    require(name, value is None or (type(value) is int and value > 0), "a whole number above 0")


def _take_switch(body: dict[str, Any], name: str) -> bool | None:
    value: bool | None = body.pop(name, None)
    require(name, isinstance(value, bool | None), "true or false")
    return value


def _read_truncation(body: dict[str, Any], by_default: bool) -> None:
    """Leave TRUNCATE as the one field that asks for it."""
    wanted = _take_switch(body, "truncate")
    most = body.pop(TRUNCATE, None)
    require(TRUNCATE, most is None or (type(most) is int and (most > 0 or most == -1)), "above 0, or -1")
    for name in ("truncation_direction", "truncation_side"):  # TEI's and vLLM's
        side = str(body.pop(name, None) or "right")
        require(name, side.lower() == "right", "right: a text's beginning is kept")
    if most or wanted or (wanted is None and by_default):
        body[TRUNCATE] = most or -1


async def _naming_overflows(request: Request, field: str, items: list[Any], send: Send) -> Any:
    """Engines do not say which item is too long, and advise a longer context that the model lacks."""
    try:
        return await send(request)
    except ContextOverflow as overflow:
        error = overflow
    if error.limit is None:
        raise error
    if len(items) == 1:
        raise too_long(field, 0, error.limit, error.prompt_tokens)
    longest = sorted(range(len(items)), key=lambda index: -len(items[index]))[:_SUSPECTS]
    for index in sorted(longest):
        try:
            await send(dataclasses.replace(request, body={**request.fields, field: [items[index]]}))
        except ContextOverflow as overflow:
            raise too_long(field, index, error.limit, overflow.prompt_tokens) from None
    raise too_long(field, None, error.limit, error.prompt_tokens)


def too_long(field: str, index: int | None, limit: int, tokens: int | None) -> InvalidRequest:
    item = f"an item of `{field}`" if index is None else f"`{field}[{index}]`"
    if field == "documents":
        item += ", with the query,"
    size = f"has {tokens} tokens" if tokens else "is longer"
    return InvalidRequest(
        f"This model's maximum context length is {limit} tokens. However, {item} {size}. "
        f'Split it, or send "truncate": true to use its beginning ({ContextOverflow.type}).',
        param=field,
        type=ContextOverflow.type,
    )
