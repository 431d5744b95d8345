"""What counts as an answer: a reply that meets the schema, if there is one."""

import contextlib
import json
import re
from decimal import Decimal
from typing import Any

from stoker.clients.errors import RequestFailed
from stoker.clients.inputs.json_rows import read_one
from stoker.clients.reply import Reply
from stoker.clients.transport import Body

_AROUND_JSON = re.compile(r"\A\s*(<think>.*?</think>\s*)?(```\w*)?|```\s*\Z", re.DOTALL)


def read_schema(given: Any) -> dict[str, Any]:
    """From JSON's text, an object or a pydantic model; bare, or wrapped as for OpenAI. Raises ValueError."""
    import jsonschema

    schema = (
        read_one(given) if isinstance(given, str) else getattr(given, "model_json_schema", lambda: given)()
    )
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict) and "properties" not in schema:
            schema = schema[wrapper]
    kind = _validator_for(schema) if isinstance(schema, dict) else None
    if not (kind and schema.keys() & kind.VALIDATORS.keys()):
        raise ValueError('it must be a JSON Schema, such as {"type": "object", "properties": {...}}')
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(
            f"it is not a valid JSON Schema: {error.message[:200]}, at {error.json_path}"
        ) from None
    return dict(schema)


def _validator_for(schema: dict[str, Any]) -> Any:
    import jsonschema

    usual = jsonschema.Draft7Validator if "definitions" in schema else jsonschema.Draft202012Validator
    return (
        jsonschema.validators.validator_for(schema, usual)
        if isinstance(schema.get("$schema"), str)
        else usual
    )


def _exactly(text: str) -> Any:
    """JSON with its fractions as they are written, since 19.99 is no multiple of 0.01 in binary."""

    def number(digits: str) -> int | Decimal:
        return int(value) if (value := Decimal(digits)).adjusted() < 20 and value == int(value) else value

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is no number")

    return json.loads(text, parse_float=number, parse_constant=refuse)


class Form:
    """What the answers must look like. A label is asked for in an object: OpenAI takes only those."""

    def __init__(self, schema: dict[str, Any] | None, choices: list[str] | None) -> None:
        self._schema, self._choices = schema, choices
        self.fields = list((schema or {}).get("properties") or ())
        if choices:
            label = {"label": {"type": "string", "enum": choices}}
            schema = {
                "type": "object",
                "properties": label,
                "required": ["label"],
                "additionalProperties": False,
            }
        self.response_format = schema and {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema},
        }
        if self._schema:
            import referencing

            # With a registry of its own, it fetches nothing for a `$ref`.
            exact = _exactly(json.dumps(self._schema))
            self._validator = _validator_for(self._schema)(exact, registry=referencing.Registry())

    def result(self, reply: Reply, body: Body) -> dict[str, Any]:
        """The fields of an answered row's line. Raises RequestFailed for a reply that is no answer."""
        texts = reply.answers
        reasons = reply.finish_reasons
        result: dict[str, list[Any]] = {"text": texts, "finish_reason": reasons}
        kind = body["response_format"].get("type") if isinstance(body.get("response_format"), dict) else None
        try:
            if self._choices:
                result["text"] = list(map(self._label, texts))
            elif self._schema:
                result["parsed"] = list(map(self._parsed, texts))
            elif (
                kind in ("json_object", "json_schema") or "json_schema" in body
            ) and "tool_calls" not in reasons:
                list(map(_json_in, texts))
        except (ValueError, RecursionError, ArithmeticError) as fault:
            if "length" in reasons:
                raise RequestFailed(
                    "The answer's JSON was cut short: raise --max-tokens.", "cut_json"
                ) from None
            raise RequestFailed(f"The answer {fault}.", "invalid_answer") from None
        return {name: values if len(texts) > 1 else values[0] for name, values in result.items()}

    def _label(self, text: str) -> str:
        label: Any = text.strip()
        with contextlib.suppress(ValueError):
            label = label if label in (self._choices or ()) else _json_in(text)
        label = label.get("label") if isinstance(label, dict) else label
        if label not in (self._choices or ()):
            raise ValueError("is none of --choices")
        return str(label)

    def _parsed(self, text: str) -> Any:
        from referencing.exceptions import Unresolvable

        value = _json_in(text)
        try:
            error = next(self._validator.iter_errors(_exactly(_AROUND_JSON.sub("", text))), None)
        except Unresolvable as lack:
            raise ValueError(f"cannot be checked, since the schema lacks {lack.ref!r}") from None
        if error:
            raise ValueError(f"does not meet the schema's `{error.validator}` at {error.json_path}")
        return value


def _json_in(text: str) -> Any:
    try:
        return json.loads(_AROUND_JSON.sub("", text))
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}, at character {error.pos + 1})") from None
