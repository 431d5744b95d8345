"""What counts as an answer: a reply that meets the schema, if there is one."""

import contextlib
import json
import re
from decimal import Decimal
from typing import Any

from stoker.clients.answered import which
from stoker.clients.errors import RequestFailed
from stoker.clients.inputs.json_rows import read_one
from stoker.clients.reply import Reply
from stoker.clients.transport import Body

CUT_JSON = "cut_json"
INVALID_ANSWER = "invalid_answer"

_AROUND_JSON = re.compile(r"\A\s*(<think>.*?</think>\s*)?(```\w*)?|```\s*\Z", re.DOTALL)


def read_schema(given: Any) -> dict[str, Any]:
    """From JSON's text, an object or a pydantic model; bare, or wrapped as for OpenAI. Raises ValueError."""
    import jsonschema

    schema = given
    if isinstance(given, str):
        schema = read_one(given)
    elif hasattr(given, "model_json_schema"):
        schema = given.model_json_schema()
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict) and "properties" not in schema:
            schema = schema[wrapper]
    if not (isinstance(schema, dict) and schema.keys() & _validator_class(schema).VALIDATORS.keys()):
        raise ValueError('it must be a JSON Schema, such as {"type": "object", "properties": {...}}')
    try:
        _validator_class(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(
            f"it is not a valid JSON Schema: {error.message[:200]}, at {error.json_path}"
        ) from None
    return dict(schema)


def _validator_class(schema: dict[str, Any]) -> Any:
    import jsonschema

    default = jsonschema.Draft7Validator if "definitions" in schema else jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        return jsonschema.validators.validator_for(schema, default)
    return default


def _load_with_decimals(text: str) -> Any:
    """JSON with its fractions as they are written, since 19.99 is no multiple of 0.01 in binary."""

    def number(digits: str) -> int | Decimal:
        value = Decimal(digits)
        is_whole = value.adjusted() < 20 and value == int(value)
        return int(value) if is_whole else value

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is no number")

    return json.loads(text, parse_float=number, parse_constant=refuse)


class AnswerFormat:
    """What the answers must look like: JSON that meets a schema, one of some labels, or any text."""

    def __init__(self, schema: dict[str, Any] | None, choices: list[str] | None) -> None:
        self._schema = schema
        self._choices = choices or []
        self.fields: list[str] = []
        self.response_format = None
        if choices:
            # OpenAI takes only a schema for an object, so this is the form that every server takes.
            self.response_format = response_format(
                {
                    "type": "object",
                    "properties": {"label": {"type": "string", "enum": choices}},
                    "required": ["label"],
                    "additionalProperties": False,
                }
            )
        elif schema:
            import referencing

            self.fields = list(schema.get("properties") or ())
            self.response_format = response_format(schema)
            exact = _load_with_decimals(json.dumps(schema))
            # With a registry of its own, the validator fetches nothing for a `$ref`.
            self._validator = _validator_class(schema)(exact, registry=referencing.Registry())

    def result(self, reply: Reply, body: Body) -> dict[str, Any]:
        """The fields of an answered row's line. Raises RequestFailed for a reply that is no answer."""
        answers = []
        for text, reason in zip(reply.answers, reply.finish_reasons, strict=True):
            try:
                answers.append(self._fields_of(text, reason, body))
            except (ValueError, RecursionError, ArithmeticError) as fault:
                subject = which("answer", len(answers) + 1, len(reply.choices))
                if reason == "length":
                    message = f"{subject} was cut short inside its JSON: raise --max-tokens."
                    raise RequestFailed(message, CUT_JSON) from None
                raise RequestFailed(f"{subject} {fault}.", INVALID_ANSWER) from None
        if len(answers) == 1:
            return answers[0]
        return {name: [answer[name] for answer in answers] for name in answers[0]}

    def _fields_of(self, text: str, reason: str | None, body: Body) -> dict[str, Any]:
        """Raises ValueError, whose text finishes the sentence "The answer ..."."""
        fields: dict[str, Any] = {"text": text, "finish_reason": reason}
        if self._choices:
            fields["text"] = self._label(text)
        elif self._schema:
            fields["parsed"] = self._parsed(text)
        elif _asks_for_json(body) and reason != "tool_calls":
            _json_in(text)
        return fields

    def _label(self, text: str) -> str:
        """The label may be bare, in any letter case, or a JSON string, or inside an object."""
        label: Any = text.strip()
        if label not in self._choices:
            with contextlib.suppress(ValueError):
                label = _json_in(text)
        if isinstance(label, dict):
            label = label.get("label")
        if label in self._choices:
            return str(label)
        alike = [
            one for one in self._choices if isinstance(label, str) and one.casefold() == label.casefold()
        ]
        if len(alike) != 1:
            raise ValueError("is none of --choices")
        return alike[0]

    def _parsed(self, text: str) -> Any:
        from referencing.exceptions import Unresolvable

        value = _json_in(text)
        try:
            exact = _load_with_decimals(_AROUND_JSON.sub("", text))
            error = next(self._validator.iter_errors(exact), None)
        except Unresolvable as lack:
            raise ValueError(f"cannot be checked, since the schema lacks {lack.ref!r}") from None
        if error:
            raise ValueError(f"does not meet the schema's `{error.validator}` at {error.json_path}")
        return value


def response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _asks_for_json(body: Body) -> bool:
    wanted = body.get("response_format")
    if isinstance(wanted, dict) and wanted.get("type") in ("json_object", "json_schema"):
        return True
    return "json_schema" in body


def _json_in(text: str) -> Any:
    try:
        return json.loads(_AROUND_JSON.sub("", text))
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}, at character {error.pos + 1})") from None
