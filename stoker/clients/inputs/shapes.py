"""The shapes that a row may have, and how each becomes a Row.

A table's row, or a record read with --column or --template, gives only a prompt: the rest of it is data.
Any other object is a job, whose other keys go to the engine. A job may hold its request under a route.
"""

import contextlib
from typing import Any

import orjson

from stoker.clients.errors import BadRow
from stoker.clients.inputs import fields
from stoker.clients.inputs.cells import MISSING, Cells, Shown, as_text, look_up, plain_name, root_of
from stoker.clients.inputs.rows import CONVERSATION_COLUMNS, Reading, Row

_ID_KEYS = ("custom_id", "id")
_ROUTE_KEYS = ("openai_route", "route", "url")
_BODY_KEYS = ("openai_input", "body")


def make_row(index: int, line: int, value: Any, reading: Reading) -> Row:
    """`value` is a prompt, a list of messages, an object, a table's row, or the BadRow that a reader met."""
    row = Row(index, line, index + 1, embeds=reading.embeds)
    try:
        if isinstance(value, BadRow):
            raise value
        row.record = value if isinstance(value, dict) else {"prompt": value}
        if isinstance(value, Cells):
            request = _read_cells(row, value, reading)
        else:
            request = _read_object(row, row.record, reading)
        _set_request(row, request)
    except BadRow as problem:
        row.problem = str(problem)
    return row


def _read_cells(row: Row, cells: Cells, reading: Reading) -> dict[str, Any]:
    """Set the row's id, and return the fields of its request."""
    id_columns = [reading.id_column] if reading.id_column else _ID_KEYS
    _set_id(row, [_id_in_cell(_value_of(cells, name)) for name in id_columns])
    if cells.problem:
        raise BadRow(cells.problem)
    if reading.template:
        _check_usable([look_up(cells, name) for name in reading.template.fields])
        prompt: str | list[Any] = reading.template.fill(cells)
    else:
        prompt = _prompt_in_cells(cells, reading)
    system = _text_in(_system_in(cells, reading) or None).strip()
    return {"prompt": prompt, "system": system or None}


def _read_object(row: Row, record: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Set the row's id, and return the fields of its request."""
    job = fields.given_fields(record)
    request = fields.given_fields(job["input"]) if isinstance(job.get("input"), dict) else job
    ids = [holder.pop(key, None) for holder in (job, request) for key in _ID_KEYS]
    _set_id(row, [_value_of(record, reading.id_column)] if reading.id_column else ids)

    system = _system_in(record, reading) or _system_in(request, reading)
    prompt = _prompt_in_record(record, reading)
    if prompt is not MISSING:
        return {"prompt": prompt, "system": system}
    if "prompt" not in request and "messages" not in request:
        routed = fields.with_known_keys(request, frozenset(_ROUTE_KEYS + _BODY_KEYS))
        if routed.keys() & _BODY_KEYS:
            return _read_routed(row, routed)
    # The keys that --id-column and --system-column name do not go to the engine.
    named = {plain_name(root_of(name)) for name in (reading.id_column, reading.system_column) if name}
    named -= {"prompt", "messages", "input"}
    request = {key: value for key, value in request.items() if plain_name(key) not in named}
    return {**request, "system": system}


def _read_routed(row: Row, job: dict[str, Any]) -> dict[str, Any]:
    """A line of OpenAI's Batch API, or a job with `openai_route`. The route says what the row asks for."""
    route = next((str(job[key]) for key in _ROUTE_KEYS if key in job), None)
    body = next(job[key] for key in _BODY_KEYS if key in job)
    row.chat = False
    if route is not None:
        path = route.lower().rstrip("/")
        row.embeds = path.endswith("/embeddings")
        row.chat = "chat/completions" in path
        if not (row.embeds or path.endswith("/completions")):
            raise BadRow(f"its route is {route[:80]!r}, and only completions and embeddings are run")
    if not isinstance(body, dict):
        raise BadRow("its body is not an object")
    return fields.given_fields(body)


def _set_id(row: Row, candidates: list[Any]) -> None:
    """The first that is given. Without one, the row keeps its number."""
    given = next((one for one in candidates if one not in (None, "")), row.id)
    fits_json = isinstance(given, str | float) or (isinstance(given, int) and abs(given) < 2**63)
    row.id = given if fits_json else as_text(given)
    fields.check_is_json(row.id)


def _set_request(row: Row, request: dict[str, Any]) -> None:
    """What is left of `request` once its prompt and system message are taken out goes to the engine."""
    sampling = request.pop("sampling_params", {})
    if not isinstance(sampling, dict):
        raise BadRow("`sampling_params` is not an object")
    prompt = request.pop("prompt", None)
    messages = request.pop("messages", None)
    if row.embeds:
        row.content = fields.texts_to_embed(request.pop("input", prompt))
    else:
        row.content = fields.prompt_or_messages(prompt if messages is None else messages)
    if request.pop("apply_chat_template", False) or messages is not None or isinstance(row.content, list):
        row.chat = True
    row.system = request.pop("system", None)
    if not isinstance(row.system, str | None):
        raise BadRow("`system` is not text")
    row.parameters = fields.parameters({**request, **fields.given_fields(sampling)})
    fields.check_is_json([row.content, row.system, row.parameters])


def _prompt_in_record(record: dict[str, Any], reading: Reading) -> Any:
    """The prompt of a data set's record; MISSING for a job."""
    if reading.template:
        return reading.template.fill(record)
    if reading.column:
        return look_up(record, reading.column)
    if "prompt" in record or "messages" in record:
        return MISSING
    turns = look_up(record, "conversations")  # as ShareGPT has them
    return turns if isinstance(turns, list) else MISSING


def _prompt_in_cells(cells: Cells, reading: Reading) -> str | list[Any]:
    found = {name: look_up(cells, name) for name in reading.prompt_columns}
    cell = next((one for one in found.values() if one is not MISSING), None)
    if isinstance(cell, list):
        return cell
    text = _text_in(cell)
    # A table holds a conversation as JSON, in place of a prompt column or beside an empty prompt.
    for name in CONVERSATION_COLUMNS:
        turns = found.get(name, MISSING)
        if turns is cell or (turns is not MISSING and not text):
            with contextlib.suppress(ValueError):
                messages = orjson.loads(as_text(turns))
                if isinstance(messages, list):
                    return messages
    return text


def _system_in(record: dict[str, Any], reading: Reading) -> Any:
    if not reading.system_column or plain_name(reading.system_column) == plain_name(reading.column):
        return None
    return _value_of(record, reading.system_column)


def _value_of(record: dict[str, Any], name: str) -> Any:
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
    """Refuse the cells of one message if one has no value, or if they hold only errors such as #N/A."""
    shown = [cell for cell in cells if isinstance(cell, Shown)]
    for cell in shown:
        if cell.problem:
            raise BadRow(cell.problem)
    filled = [cell for cell in cells if as_text(cell).strip()]
    if filled and all(isinstance(cell, Shown) and cell.is_error for cell in filled):
        raise BadRow(f"its cell shows the error {filled[0].text}")
