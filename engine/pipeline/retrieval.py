"""Embeddings and reranking, with the options that their clients expect, on every engine."""

import dataclasses
import math
import uuid
from typing import Any

from engine.backends.base import Backend
from engine.calls.profile import Profile
from engine.calls.request import Request, require
from engine.calls.retrieval import PER_DOCUMENT, TRUNCATE, as_base64, check_token_ids, items_of
from engine.link import Link
from engine.pipeline import answers
from engine.pipeline.retrieval_slices import Items
from utils.errors import InvalidRequest
from utils.routes import EMBEDDINGS, RERANK, RERANK_V2

_TEXT_OR_OBJECT = 'a text, which an object holds under "text"'


def takes(request: Request, backend: Backend) -> bool:
    """A server of unknown kind may have forms of its own, so it gets the request as it came."""
    return request.path in (EMBEDDINGS, *RERANK) and backend.normalised


async def reply(link: Link, request: Request, profile: Profile) -> Any:
    with answers.blaming_the_engine(request):
        if request.path == EMBEDDINGS:
            return await _embed(link, request, profile)
        return await _rerank(link, request, profile)


async def _embed(link: Link, request: Request, profile: Profile) -> Any:
    body = request.fields
    if "content" in body:  # llama.cpp's own word
        body.setdefault("input", body.pop("content"))
    if "input" in body or "messages" not in body:  # vLLM's own form has `messages`
        _read_inputs(body)
    dimensions = body.pop("dimensions", None)
    _require_count("dimensions", dimensions)
    _read_truncation(body, by_default=False)
    form = str(body.pop("encoding_format", None) or "float").lower()
    require("encoding_format", form in ("float", "base64"), "float or base64")
    body["encoding_format"] = "float" if dimensions else form

    reply = await Items(link, request, profile, "input").reply()
    if dimensions:
        for entry in reply["data"]:
            vector = _shortened(entry["embedding"], dimensions)
            entry["embedding"] = as_base64(vector) if form == "base64" else vector
    return reply


def _read_inputs(body: dict[str, Any]) -> None:
    check_token_ids(body)
    items = [_text_of(item) for item in items_of(body.get("input"))]
    require("input", any(items), "a text or a list of texts, none of them empty")
    for index, item in enumerate(items):
        require(
            f"input[{index}]", bool(item) and isinstance(item, str | list | dict), "a text that is not empty"
        )
        if isinstance(item, list):
            are_ids = all(type(token) is int and 0 <= token < 2**31 for token in item)
            require(f"input[{index}]", are_ids, "a text, or a list of token ids")
    body["input"] = items


def _shortened(vector: list[float], dimensions: int) -> list[float]:
    require(
        "dimensions", dimensions <= len(vector), f"at most {len(vector)}, which is all that the model has"
    )
    length = math.hypot(*vector[:dimensions]) or 1
    return [value / length for value in vector[:dimensions]]


async def _rerank(link: Link, request: Request, profile: Profile) -> Any:
    """/v2/rerank follows Cohere, which cuts a long document. A body with `texts` follows TEI."""
    body = request.fields
    is_v2 = request.path == RERANK_V2
    field = "texts" if "texts" in body and "documents" not in body and not is_v2 else "documents"
    documents = _read_documents(body, field)
    top_n = body.pop("top_n", None) or None
    _require_count("top_n", top_n)
    _require_count(PER_DOCUMENT, body.get(PER_DOCUMENT))
    with_documents = _take_switch(body, "return_text" if field == "texts" else "return_documents")
    _refuse_logits(body)
    _read_truncation(body, by_default=is_v2)

    sent = dataclasses.replace(request, path=RERANK[0]) if is_v2 else request
    try:
        reply = await Items(link, sent, profile, "documents").reply()
    except InvalidRequest as error:
        raise _about(field, error) from None
    results = sorted(reply["results"], key=lambda result: -result["relevance_score"])[:top_n]
    if field == "texts":
        return [_as_tei(result, body["documents"] if with_documents else None) for result in results]
    if with_documents:
        _add_documents(results, documents)
    elif is_v2 or with_documents is False:
        for result in results:
            result.pop("document", None)
    reply["results"] = results
    return {"id": uuid.uuid4().hex, **reply, "meta": {"api_version": {"version": "2"}}} if is_v2 else reply


def _refuse_logits(body: dict[str, Any]) -> None:
    """In TEI's word, and in vLLM's."""
    require("raw_scores", not _take_switch(body, "raw_scores"), "false: scores run from 0 to 1")
    is_activated = _take_switch(body, "use_activation") is not False
    require("use_activation", is_activated, "true: scores run from 0 to 1")


def _add_documents(results: list[dict[str, Any]], documents: list[Any]) -> None:
    for result in results:
        document = documents[result["index"]]
        result["document"] = {"text": document} if isinstance(document, str) else document


def _read_documents(body: dict[str, Any], field: str) -> list[Any]:
    """Leave the query and `documents` in the body as texts, and return the documents as they were given."""
    body["query"] = _text_of(body.get("query"))
    require("query", bool(body["query"]) and _can_be_ranked(body["query"]), _TEXT_OR_OBJECT)
    given = body.pop(field, None)
    require(field, isinstance(given, list) and bool(given), 'a list of texts, or of objects with a "text"')
    require("texts", "texts" not in body, "left out where there are `documents`")
    body["documents"] = [_text_of(item) for item in given]
    for index, item in enumerate(body["documents"]):
        require(f"{field}[{index}]", _can_be_ranked(item), _TEXT_OR_OBJECT)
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
