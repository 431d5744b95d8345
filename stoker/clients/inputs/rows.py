"""One row of an input file, and the request that it stands for."""

import contextlib
import math
import re
from dataclasses import dataclass, field
from typing import Any

import orjson

MAX_N = 1024
MAX_ROW_CHARS = 10_000_000
TOO_LONG = f"it is longer than {MAX_ROW_CHARS:,} characters"

_ROUTE_KEYS = ("openai_route", "route", "url")
_BODY_KEYS = ("openai_input", "body")
_COUNTS = ("n", "max_tokens", "max_completion_tokens", "seed", "top_k")
_AMOUNTS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_KNOWN_KEYS = {"id", "custom_id", "input", "prompt", "messages", "system", "sampling_params", "stop"}
_KNOWN_KEYS |= {*_COUNTS, *_AMOUNTS}
# These say how a worker delivers an answer, which is the client's to choose.
_BATCHING_KEYS = ("max_batch_size", "min_batch_size", "batch_size_growth_factor")
_DELIVERY_KEYS = {"stream", "stream_options", "use_openai_format", *_BATCHING_KEYS}


class BadRow(ValueError):
    """The text finishes the sentence "Line 7 is skipped: ..."."""


@dataclass
class Row:
    index: int  # the place among the file's rows, from 0. Blank lines are not rows
    line: int
    id: str | int | float
    problem: str | None = None
    content: str | list[Any] = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    chat: bool | None = None  # whether the row itself asks for chat; None leaves that to the options

    def body(self, defaults: dict[str, Any], chat: bool, system: str | None = None) -> dict[str, Any]:
        """The OpenAI request. What the row says wins over the arguments."""
        body = {**defaults, **self.parameters}
        if "max_completion_tokens" in body and "max_tokens" not in self.parameters:
            body.pop("max_tokens", None)
        system = self.system or system
        if not (chat or system if self.chat is None else self.chat):
            return {**body, "prompt": self.content}
        messages = (
            [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content
        )
        if system and not any(message.get("role") in ("system", "developer") for message in messages):
            messages = [{"role": "system", "content": system}, *messages]
        return {**body, "messages": messages}


def make_row(index: int, line: int, value: Any, column: str | None) -> Row:
    """`value` is a prompt, a list of messages, an object, or the BadRow that a reader met."""
    row = Row(index, line, index + 1)
    try:
        if isinstance(value, BadRow):
            raise value
        _fill(row, value if isinstance(value, dict) else {"prompt": value}, column)
    except BadRow as problem:
        row.problem = str(problem)
    return row


def _tidy(fields: dict[str, Any]) -> dict[str, Any]:
    tidied = {}
    for key, value in fields.items():
        if value is not None:
            plain = key.strip().lower()
            tidied[plain if plain in _KNOWN_KEYS else key] = value
    return tidied


def _fill(row: Row, value: dict[str, Any], column: str | None) -> None:
    outer = _tidy(value)
    fields = _tidy(outer["input"]) if isinstance(outer.get("input"), dict) else dict(outer)
    ids = [source.pop(key, None) for source in (outer, fields) for key in ("custom_id", "id")]
    given = next((one for one in ids if one not in (None, "")), row.id)
    fits = isinstance(given, str | float) or (isinstance(given, int) and abs(given) < 2**63)
    row.id = given if fits else str(given)
    _check_writable(value)

    if column is not None and column in value:  # a data set's record, whose other keys are not parameters
        fields = {"prompt": value[column], "system": fields.get("system")}
    elif any(key in fields for key in _BODY_KEYS) and "prompt" not in fields and "messages" not in fields:
        fields = _routed(row, fields)
    sampling = fields.pop("sampling_params", {})
    if not isinstance(sampling, dict):
        raise BadRow("`sampling_params` is not an object")
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    row.content = _content(prompt if messages is None else messages)
    if fields.pop("apply_chat_template", False) or messages is not None or isinstance(row.content, list):
        row.chat = True
    row.system = fields.pop("system", None)
    if not isinstance(row.system, str | None):
        raise BadRow("`system` is not text")
    row.parameters = _parameters({**fields, **_tidy(sampling)})


def _parameters(fields: dict[str, Any]) -> dict[str, Any]:
    """Engines ignore a value of the wrong type without a word, so the usual ones are put right here."""
    found = {key: value for key, value in fields.items() if key not in _DELIVERY_KEYS}
    for key in found.keys() & {*_COUNTS, *_AMOUNTS}:
        found[key] = _number(key, found[key])
    if isinstance(found.get("stop"), str):
        found["stop"] = [found["stop"]]
    if not 1 <= found.get("n", 1) <= MAX_N:
        raise BadRow(f"`n` is not from 1 to {MAX_N}")
    return found


def _number(key: str, value: Any) -> int | float:
    if type(value) is int:
        return value
    with contextlib.suppress(ValueError):
        number = float(str(value))
        if key in _COUNTS and number.is_integer():
            return int(number)
        if key in _AMOUNTS and math.isfinite(number):
            return number
    raise BadRow(f"`{key}` is {str(value)[:40]!r}, which is not a {'whole ' * (key in _COUNTS)}number")


def _routed(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    route = next((fields[key] for key in _ROUTE_KEYS if key in fields), "/completions")
    body = next(fields[key] for key in _BODY_KEYS if key in fields)
    if not str(route).rstrip("/").endswith("/completions"):
        raise BadRow(f"its route is {str(route)[:80]!r}, and only chat and text completions are run")
    if not isinstance(body, dict):
        raise BadRow("its body is not an object")
    row.chat = "chat/completions" in route
    return _tidy(body)


def _content(value: Any) -> str | list[Any]:
    if value is None:
        raise BadRow("it has no `prompt` or `messages` (--column names another key)")
    if isinstance(value, str):
        if not value.strip():
            raise BadRow("its prompt is empty")
        return value
    if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
        # A chat template would print "User" as a role that the model has never seen.
        return [
            {**m, "role": m["role"].strip().lower()} if isinstance(m.get("role"), str) else m for m in value
        ]
    raise BadRow("its prompt is neither text nor a list of messages")


def _check_writable(value: Any) -> None:
    try:
        orjson.dumps(value)
    except TypeError as error:
        if re.search("surrogate|UTF-8", str(error)):
            raise BadRow("it holds bytes that are not text in the file's encoding") from None
        if "Recursion" in str(error):
            raise BadRow("it is nested more than 250 levels deep") from None
