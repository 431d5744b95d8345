"""Checking the fields of a row: its prompt or messages, its texts to embed, and its parameters."""

import contextlib
import math
import re
from typing import Any

import orjson

from stoker.clients.errors import BadRow
from stoker.clients.inputs.cells import plain_name
from stoker.clients.inputs.rows import MAX_N, REAL_NUMBERS, WHOLE_NUMBERS

_ROW_KEYS = ("id", "custom_id", "input", "prompt", "messages", "system", "sampling_params")
_OTHER_PARAMETERS = (
    "apply_chat_template",
    "chat_template_kwargs",
    "dimensions",
    "grammar",
    "guided_choice",
    "guided_json",
    "guided_regex",
    "ignore_eos",
    "json_schema",
    "logit_bias",
    "logprobs",
    "model",
    "reasoning_effort",
    "response_format",
    "stop",
    "structured_outputs",
    "tool_choice",
    "tools",
    "top_logprobs",
)
_KNOWN_KEYS = frozenset((*_ROW_KEYS, *WHOLE_NUMBERS, *REAL_NUMBERS, *_OTHER_PARAMETERS))
_MESSAGE_KEYS = frozenset(("role", "content", "from", "value"))
# These say how a worker delivers an answer, which is the client's to choose.
_BATCHING_KEYS = ("max_batch_size", "min_batch_size", "batch_size_growth_factor")
_DELIVERY_KEYS = {"stream", "stream_options", "use_openai_format", *_BATCHING_KEYS}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}


def with_known_keys(fields: dict[str, Any], known: frozenset[str] = _KNOWN_KEYS) -> dict[str, Any]:
    """With `Max Tokens` spelled `max_tokens`, since an engine ignores a key that it does not know."""
    spelled = {}
    for key, value in fields.items():
        plain = key if key in known else plain_name(key)
        spelled[plain if plain in known else key] = value
    return spelled


def given_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A null stands for a field that is not given."""
    return with_known_keys({key: value for key, value in fields.items() if value is not None})


def prompt_or_messages(value: Any) -> str | list[Any]:
    if value is None:
        raise BadRow("it has no `prompt` or `messages` (--column names another key)")
    if isinstance(value, str):
        if not value.strip():
            raise BadRow("its prompt is empty")
        return value
    if not (isinstance(value, list) and value):
        raise BadRow("its prompt is neither text nor a list of messages")
    messages = [_message(number, item) for number, item in enumerate(value, 1)]
    if all("from" in message and "role" not in message for message in messages):
        return _from_sharegpt(messages)
    return messages


def _message(number: int, item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise BadRow(f"its prompt is neither text nor a list of messages: item {number} is not an object")
    message = with_known_keys(item, _MESSAGE_KEYS)
    if isinstance(message.get("role"), str):
        # A chat template would print "User" as a role that the model has never seen.
        message["role"] = message["role"].strip().lower()
    return message


def _from_sharegpt(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The turns up to the last question. What follows it is the data set's reference answer."""
    messages = []
    for number, turn in enumerate(turns, 1):
        speaker = str(turn["from"]).strip().lower()
        role = _SHAREGPT_ROLES.get(speaker, speaker)
        if role == "user" and not turn.get("value"):
            raise BadRow(f"turn {number}, from `human`, has no `value`")
        messages.append({"role": role, "content": turn.get("value")})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("its conversation has no turn from `human`")
    return messages


def texts_to_embed(value: Any) -> str | list[Any]:
    if isinstance(value, str) and value.strip():
        return value
    if not (isinstance(value, list) and value):
        raise BadRow("it has no text to embed (--column names the key)")
    for number, text in enumerate(value, 1):
        if not (isinstance(text, str) and text.strip()):
            raise BadRow(f"item {number} of its list has no text to embed")
    return value


def parameters(fields: dict[str, Any]) -> dict[str, Any]:
    """Engines silently ignore a value of the wrong type, so the usual mistakes are corrected here."""
    found = {key: value for key, value in fields.items() if key not in _DELIVERY_KEYS}
    for key in found.keys() & {*WHOLE_NUMBERS, *REAL_NUMBERS}:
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
        if key in WHOLE_NUMBERS and number.is_integer():
            return int(number)
        if key in REAL_NUMBERS and math.isfinite(number):
            return number
    kind = "whole number" if key in WHOLE_NUMBERS else "number"
    raise BadRow(f"`{key}` is {str(value)[:40]!r}, which is not a {kind}")


def check_is_json(value: Any) -> None:
    try:
        orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_DATETIME)
    except TypeError as error:
        if re.search("surrogate|UTF-8", str(error)):
            raise BadRow("it holds bytes that are not text in the file's encoding (see --encoding)") from None
        if "Recursion" in str(error):
            raise BadRow("it is nested more than 250 levels deep") from None
        if "serializable" in str(error):
            raise BadRow(f"a key that would go to the engine is not JSON ({error}); see --column") from None
