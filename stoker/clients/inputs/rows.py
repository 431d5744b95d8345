"""One row of an input file, and the request that it stands for."""

import contextlib
import math
import re
from dataclasses import dataclass, field
from typing import Any

import orjson

from stoker.clients.inputs.cells import MISSING, Cells, Shown, as_text, look_up, plain_name, root_of
from stoker.clients.inputs.template import Template

MAX_N = 1024
MAX_ROW_CHARS = 10_000_000
TOO_LONG = f"it is longer than {MAX_ROW_CHARS:,} characters"

_ROUTE_KEYS = ("openai_route", "route", "url")
_CONVERSATION_COLUMNS = ("messages", "conversations")
_BODY_KEYS = ("openai_input", "body")
_COUNTS = ("n", "max_tokens", "max_completion_tokens", "seed", "top_k")
_AMOUNTS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_KNOWN_KEYS = {"id", "custom_id", "input", "prompt", "messages", "system", "sampling_params", "stop"}
_KNOWN_KEYS |= {*_COUNTS, *_AMOUNTS}
_SAMPLING = {*_COUNTS, *_AMOUNTS, "stop", "response_format"}
# These say how a worker delivers an answer, which is the client's to choose.
_BATCHING_KEYS = ("max_batch_size", "min_batch_size", "batch_size_growth_factor")
_DELIVERY_KEYS = {"stream", "stream_options", "use_openai_format", *_BATCHING_KEYS}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Reading:
    """Which of a row's columns or keys mean what."""

    column: str | None = None
    template: Template | None = None
    id_column: str | None = None
    system_column: str | None = "system"
    embeds: bool = False

    @property
    def wanted(self) -> list[str]:
        """A table's header must have one of these, the first being the best."""
        if self.template:
            return [self.template.fields[0], root_of(self.template.fields[0])]
        return [self.column] if self.column else ["prompt", "prompts", *["input", "text"] * self.embeds]

    @property
    def prompt_columns(self) -> list[str]:
        """With no template, a row's prompt is in the first of these that its table has."""
        return self.wanted if self.column else [*self.wanted, *_CONVERSATION_COLUMNS]

    @property
    def known_columns(self) -> list[str]:
        """The names that mean something to this run. A line that has two of them is a header."""
        prompts = self.template.fields if self.template else self.wanted[:1]
        others = (self.id_column or "id", "custom_id", self.system_column)
        return [*prompts, *filter(None, others)]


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
    embeds: bool = False
    record: dict[str, Any] = field(default_factory=dict)  # the row as the file has it

    def body(self, defaults: dict[str, Any], chat: bool, system: str | None = None) -> dict[str, Any]:
        """The OpenAI request. What the row says wins over the arguments."""
        body = {**defaults, **self.parameters}
        if self.embeds:
            return {**{name: body[name] for name in body if name not in _SAMPLING}, "input": self.content}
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


def make_row(index: int, line: int, value: Any, reading: Reading) -> Row:
    """`value` is a prompt, a list of messages, an object, a table's row, or the BadRow that a reader met."""
    row = Row(index, line, index + 1, embeds=reading.embeds)
    try:
        if isinstance(value, BadRow):
            raise value
        row.record = value if isinstance(value, dict) else {"prompt": value}
        _fill(row, row.record, reading)
    except BadRow as problem:
        row.problem = str(problem)
    return row


def _tidy(fields: dict[str, Any]) -> dict[str, Any]:
    tidied = {}
    for key, value in fields.items():
        if value is not None:
            plain = str(key).strip().lower()
            tidied[plain if plain in _KNOWN_KEYS else key] = value
    return tidied


def _fill(row: Row, value: dict[str, Any], reading: Reading) -> None:
    is_table = isinstance(value, Cells)
    outer = {name: _cell(value, name) for name in ("custom_id", "id")} if is_table else _tidy(value)
    fields = _tidy(outer["input"]) if isinstance(outer.get("input"), dict) else dict(outer)
    ids = [source.pop(key, None) for source in (outer, fields) for key in ("custom_id", "id")]
    ids = [_cell(value, reading.id_column)] if reading.id_column else ids
    ids = [_id_in_cell(one) for one in ids] if is_table else ids
    given = next((one for one in ids if one not in (None, "")), row.id)
    fits = isinstance(given, str | float) or (isinstance(given, int) and abs(given) < 2**63)
    row.id = given if fits else as_text(given)
    if isinstance(value, Cells) and value.problem:
        raise BadRow(value.problem)
    _check_writable(row.id)

    system = None
    if reading.system_column and plain_name(reading.system_column) != plain_name(reading.column):
        system = _cell(value, reading.system_column) or _cell(fields, reading.system_column)
    if (prompt := _chosen(value, reading)) is not MISSING:  # a data set's record: its other keys are data
        fields = {"prompt": prompt, "system": (_text_in(system).strip() or None) if is_table else system}
    elif any(key in fields for key in _BODY_KEYS) and "prompt" not in fields and "messages" not in fields:
        fields = _routed(row, fields)
    else:
        named = {plain_name(root_of(name)) for name in (reading.id_column, reading.system_column) if name}
        named -= {"prompt", "messages", "input"}
        fields = {key: one for key, one in fields.items() if plain_name(key) not in named}
        fields["system"] = system
    if row.embeds and "input" in fields:
        fields["prompt"] = fields.pop("input")
    sampling = fields.pop("sampling_params", {})
    if not isinstance(sampling, dict):
        raise BadRow("`sampling_params` is not an object")
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    row.content = _texts(prompt) if row.embeds else _content(prompt if messages is None else messages)
    if fields.pop("apply_chat_template", False) or messages is not None or isinstance(row.content, list):
        row.chat = True
    row.system = fields.pop("system", None)
    if not isinstance(row.system, str | None):
        raise BadRow("`system` is not text")
    row.parameters = _parameters({**fields, **_tidy(sampling)})
    _check_writable([row.content, row.system, row.parameters])


def _cell(record: dict[str, Any], name: str) -> Any:
    value = look_up(record, name)
    return None if value is MISSING else value


def _id_in_cell(cell: Any) -> Any:
    if isinstance(cell, Shown):
        is_plain_number = isinstance(cell.value, int) and cell.text == str(cell.value)
        return cell.value if is_plain_number else cell.text.strip()
    return cell.strip() if isinstance(cell, str) else cell


def _text_in(cell: Any) -> str:
    _check_usable([cell])
    return as_text(cell)


def _check_usable(cells: list[Any]) -> None:
    """Of the cells that make up one message. Beside other cells, an error is read as it is shown."""
    shown = [cell for cell in cells if isinstance(cell, Shown)]
    for cell in shown:
        if cell.problem:
            raise BadRow(cell.problem)
    if len(shown) == len(cells) and all(cell.is_error for cell in shown):
        raise BadRow(f"its cell shows the error {shown[0].text}")


def _prompt_in(row: Cells, reading: Reading) -> str | list[Any]:
    found = {name: look_up(row, name) for name in reading.prompt_columns}
    cell = next((one for one in found.values() if one is not MISSING), None)
    if isinstance(cell, list):
        return cell
    text = _text_in(cell)
    # A table holds a conversation as JSON.
    for name in _CONVERSATION_COLUMNS:
        turns = found.get(name, MISSING)
        if turns is cell or (turns is not MISSING and not text):
            with contextlib.suppress(ValueError):
                if isinstance(messages := orjson.loads(as_text(turns)), list):
                    return messages
    return text


def _chosen(record: dict[str, Any], reading: Reading) -> Any:
    """The prompt of a record that is no job; MISSING for one that is."""
    if reading.template:
        if isinstance(record, Cells):
            _check_usable([look_up(record, name) for name in reading.template.fields])
        try:
            return reading.template.fill(record)
        except LookupError as lack:
            raise BadRow(str(lack)) from None
    if isinstance(record, Cells):
        return _prompt_in(record, reading)
    if reading.column:
        return look_up(record, reading.column)
    is_sharegpt = isinstance(record.get("conversations"), list) and not {"prompt", "messages"} & record.keys()
    return record["conversations"] if is_sharegpt else MISSING


def _texts(value: Any) -> str | list[Any]:
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise BadRow("it has no text to embed (--column names the key)")
    return texts if isinstance(value, list) else str(value)


def _from_sharegpt(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Up to the last turn that asks. What follows is the reference answer."""
    roles = (str(turn["from"]).strip().lower() for turn in turns)
    messages = [
        {"role": _SHAREGPT_ROLES.get(role, role), "content": turn.get("value")}
        for role, turn in zip(roles, turns, strict=True)
    ]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("its conversation has no turn from `human`")
    if not all(message["content"] for message in messages if message["role"] == "user"):
        raise BadRow("a turn from `human` has no `value`")
    return messages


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
    row.embeds = str(route).rstrip("/").endswith("/embeddings") or (
        row.embeds and not fields.keys() & _ROUTE_KEYS
    )
    if not (row.embeds or str(route).rstrip("/").endswith("/completions")):
        raise BadRow(f"its route is {str(route)[:80]!r}, and only completions and embeddings are run")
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
        if all("from" in turn and "role" not in turn for turn in value):
            return _from_sharegpt(value)
        # A chat template would print "User" as a role that the model has never seen.
        return [
            {**m, "role": m["role"].strip().lower()} if isinstance(m.get("role"), str) else m for m in value
        ]
    raise BadRow("its prompt is neither text nor a list of messages")


def _check_writable(value: Any) -> None:
    try:
        orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_DATETIME)
    except TypeError as error:
        if re.search("surrogate|UTF-8", str(error)):
            raise BadRow("it holds bytes that are not text in the file's encoding (see --encoding)") from None
        if "Recursion" in str(error):
            raise BadRow("it is nested more than 250 levels deep") from None
        if "serializable" in str(error):
            raise BadRow(f"a key that would go to the engine is not JSON ({error}); see --column") from None
