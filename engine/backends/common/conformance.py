"""Checks a finished answer against its schema.

The grammar compiler of llama.cpp and Ollama passes over many keywords, and over a whole schema whose grammar
does not parse. It says nothing of either.
"""

import collections
import contextlib
import json
import time
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from engine.backends.common.schema_checks import parts_of
from engine.calls.client import END
from engine.calls.request import Request
from utils import aio, deltas
from utils.errors import InvalidRequest
from utils.routes import CHAT
from utils.sse import Events

_LIMIT_S = 2  # a check that takes longer is given up, and the answer passes


def expect(request: Request, schema: Any) -> None:
    """Note the schemas that the caller gave. Call this before they are rewritten for the engine."""
    body = request.fields
    messages = (request.path == CHAT and body.get("messages")) or [{}]
    is_continued = messages[-1].get("role") == "assistant"
    if isinstance(schema, dict) and not (is_continued or body.get("stop") or body.get("echo")):
        request.schemas = {None: schema}
    for tool in body["tools"] if isinstance(body.get("tools"), list) else ():
        function = tool.get("function") if isinstance(tool, dict) else None
        if isinstance(function, dict) and function.get("strict") and function.get("parameters"):
            request.schemas = {**request.schemas, str(function.get("name")): function["parameters"]}


async def checked(events: Events, request: Request) -> Events:
    """Raises in place of the last chunk of an answer that breaks its schema. One that is cut short passes."""
    text: list[str] = []
    names: dict[int, str] = {}
    arguments: dict[int, list[str]] = collections.defaultdict(list)
    async with contextlib.aclosing(events):
        async for event in events:
            for choice in () if event is END else event.data.get("choices") or ():
                text.append(deltas.choice_text(choice))
                for call in (choice.get("delta") or {}).get("tool_calls") or ():
                    index, function = call.get("index", 0), call.get("function") or {}
                    names.setdefault(index, function.get("name") or "")
                    arguments[index].append(function.get("arguments") or "")
                if choice.get("finish_reason") in ("stop", "tool_calls"):
                    calls: list[Any] = [(name, arguments[index]) for index, name in names.items()]
                    for name, pieces in calls or [(None, text)]:
                        await _check(request, name, "".join(pieces))
            yield event


async def _check(request: Request, tool: str | None, text: str) -> None:
    if tool not in request.schemas:
        return
    if fault := await aio.in_thread(lambda: _fault(text, request.schemas[tool])):
        param = "tools" if tool else "response_format"
        raise InvalidRequest(
            f"The engine cannot enforce all of the schema in `{param}`, and its answer {fault}. "
            "Simplify that part of the schema, or describe it in the prompt.",
            param=param,
            type="schema_not_enforced",
        )


def _fault(text: str, schema: dict[str, Any]) -> str | None:
    import jsonschema
    import referencing
    import regex

    try:
        # An engine that is told to keep thoughts in the text puts them first.
        answer = json.loads(text if text.lstrip()[:1] != "<" else text.rpartition("</think>")[2])
    except (ValueError, RecursionError):
        return "is not JSON"
    deadline = time.monotonic() + _LIMIT_S

    def pattern(_: Any, wanted: str, value: Any, __: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not regex.search(wanted, value, timeout=_LIMIT_S, concurrent=True):
            yield jsonschema.ValidationError("")

    def multiple_of(_: Any, step: Any, value: Any, __: Any) -> Iterator[Exception]:
        # In fractions, because 19.99 / 0.01 is inexact in binary.
        if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError("")

    def of_type(validator: Any, kinds: Any, value: Any, part: Any) -> Iterator[Exception]:
        if not (value is None and part.get("nullable")):  # as OpenAPI allows null
            yield from draft.VALIDATORS["type"](validator, kinds, value, part)

    def timed(check: Any) -> Any:
        def within_the_limit(*arguments: Any) -> Any:
            if time.monotonic() > deadline:
                raise TimeoutError
            return check(*arguments)

        return within_the_limit

    parts = list(parts_of(schema))
    if any("patternProperties" in part for part in parts):  # matched by `re`, which cannot be interrupted
        return None
    draft: Any = jsonschema.Draft202012Validator
    if any(isinstance(part.get("items"), list) for part in parts):  # as pydantic 1 writes a tuple
        draft = jsonschema.Draft7Validator
    if any(part.get(key) is True for part in parts for key in ("exclusiveMinimum", "exclusiveMaximum")):
        draft = jsonschema.Draft4Validator
    checks = {**draft.VALIDATORS, "pattern": pattern, "multipleOf": multiple_of, "type": of_type}
    keywords = {name: timed(check) for name, check in checks.items()}
    own = {key: value for key, value in schema.items() if key != "$schema"}
    # With a registry of its own, it fetches nothing for a `$ref`.
    kind = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    validator = kind(own, registry=referencing.Registry())
    with contextlib.suppress(Exception):  # a schema that the library cannot apply proves nothing
        if error := next(validator.iter_errors(answer), None):
            return f"breaks `{error.validator}` at #/{'/'.join(map(str, error.absolute_schema_path))}"[:300]
    return None
