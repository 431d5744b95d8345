"""Finishes the JSON that the model wrote under a narrowed schema, and checks it against the caller's."""

import contextlib
import functools
import json
from typing import Any

from engine.backends.common.constraints import numbers
from engine.backends.common.constraints.rules import Form
from utils import aio, deltas
from utils.errors import InvalidRequest
from utils.sse import Event, Events


async def finished(events: Events, form: Form) -> Events:
    """For one choice. Chunks wait whole while their text may still change, which keeps `logprobs` true.

    Raises in place of the last chunk of an answer that breaks its schema. One that is cut short passes.
    """
    said: list[str] = []
    held: list[dict[str, Any]] = []
    async with contextlib.aclosing(events):
        async for event in events:
            held.append(event.data)
            reason = _finish_reason(event.data)
            if not reason and _must_wait(held, form):
                if form.narrowed.needs_mending:  # the wait is long, and silence would look like a hang
                    yield Event(None, _blank(event.data))
                continue
            if form.narrowed.quotes_numbers:
                _unquote(held)
            said += map(deltas.text_of, held)
            if reason:
                mended = await aio.in_thread(functools.partial(_mended, "".join(said), form, reason))
                held = _replaced(held, mended) if mended else held
            for chunk in held:
                yield Event(None, chunk)
            held = []


def _finish_reason(chunk: dict[str, Any]) -> str | None:
    return next((choice.get("finish_reason") for choice in chunk.get("choices") or ()), None)


def _must_wait(held: list[dict[str, Any]], form: Form) -> bool:
    if len(held) == 1 and not deltas.text_of(held[0]):  # reasoning, or the role
        return False
    if form.narrowed.needs_mending:
        return True
    return form.narrowed.quotes_numbers and numbers.is_open("".join(map(deltas.text_of, held)))


def _blank(chunk: dict[str, Any]) -> dict[str, Any]:
    (choice,) = chunk["choices"]
    nothing = {"delta": {"role": "assistant"}} if "delta" in choice else {"text": ""}
    return {**chunk, "choices": [{**choice, **nothing, "logprobs": None}]}


def _unquote(chunks: list[dict[str, Any]]) -> None:
    pieces = list(map(deltas.text_of, chunks))
    for chunk, piece, changed in zip(chunks, pieces, numbers.unquoted(pieces), strict=True):
        if changed == piece:
            continue
        (choice,) = chunk["choices"]
        _set_text(choice, changed)
        entries = (choice.get("logprobs") or {}).get("content") or []
        if len(entries) == 1:
            entries[0] |= {"token": changed, "bytes": list(changed.encode())}


def _set_text(choice: dict[str, Any], text: str) -> None:
    if "delta" in choice:
        choice["delta"]["content"] = text
    else:
        choice["text"] = text


def _replaced(chunks: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """The mended text in the first chunk. Its tokens are no longer those that the model wrote."""
    kept = [chunks[0], chunks[-1]] if len(chunks) > 1 else chunks
    for chunk in kept:
        chunk["choices"][0]["logprobs"] = None
        _set_text(chunk["choices"][0], text if chunk is kept[0] else "")
    return kept


def _mended(text: str, form: Form, finish_reason: str) -> str | None:
    """The answer's new text, if an array in it had to lose items. Raises if it breaks the schema."""
    reasoning = ""
    if text.lstrip().startswith("<"):  # an engine that is told to keep reasoning in the text puts it first
        before, end, text = text.rpartition("</think>")
        reasoning = before + end
    try:
        value = json.loads(text)
        fault = form.fault(value)
    except (ValueError, RecursionError):
        fault = "the syntax of JSON"
    if fault and finish_reason == "length":
        return None
    if fault:
        message = f"The engine did not hold its answer to the schema in `{form.param}`: it breaks {fault}."
        raise InvalidRequest(message, param=form.param, type="schema_not_enforced")
    if form.narrowed.needs_mending and value != json.loads(text):
        return reasoning + json.dumps(value, ensure_ascii=False)
    return None
