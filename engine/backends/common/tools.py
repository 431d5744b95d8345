"""Tools for llama.cpp and Ollama: schemas that they can take, and a call that the model has to make."""

import re
import uuid
from typing import Any

from engine.backends.common import fields, loosening
from engine.backends.common.schema_checks import parts_of
from engine.calls.request import require
from utils import jsonio
from utils.errors import EngineError, InvalidRequest, Unsupported

_OPENING = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\S)')


def check(body: dict[str, Any]) -> None:
    """Check `tools` and `tool_choice`. After it, the choice is a word, and an empty list is absent."""
    require("tools", isinstance(body.get("tools", []), list), "a list")
    _check_functions(body.get("tools", []))
    fields.narrow_tools(body)
    choices = ("auto", "none", "required") if body.get("tools") else ("auto", "none")
    rule = "auto or none, or with `tools` required or one of them"
    require("tool_choice", body.get("tool_choice", "auto") in choices, rule)
    if not body.get("tools"):
        body.pop("tools", None)


def _check_functions(tools: list[Any]) -> None:
    names = set()
    for index, tool in enumerate(tools):
        if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
            message = f"`tools` may hold only functions on this route, and `tools[{index}]` is none."
            raise Unsupported(message, param="tools")
        function = tool.get("function") if isinstance(tool, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and name) or name in names:
            message = (
                f"`tools` is not accepted: `tools[{index}]` needs a `function` with a `name` of its own."
            )
            raise InvalidRequest(message, param="tools")
        names.add(name)


def functions_of(tools: list[Any]) -> list[dict[str, Any]]:
    """The function of each checked tool, with its `parameters` filled in."""
    functions = []
    for tool in tools:
        schema = tool["function"].get("parameters") or {"properties": {}}
        if isinstance(schema, dict):
            schema = {"type": "object", **schema}
        functions.append({**tool["function"], "parameters": schema})
    return functions


def readable(function: dict[str, Any]) -> dict[str, Any]:
    """As a tool that the engine can compile. It has no references: all tools would share the definitions."""
    schema = function["parameters"]
    is_plain = isinstance(schema, dict) and loosening.is_plain(schema)
    if is_plain and not any("$ref" in part for part in parts_of(schema)):
        return {"type": "function", "function": function}
    return _loose(function)


def loosened(tools: list[Any]) -> list[Any]:
    """For a template that fails on the schemas as they were."""
    return [_loose(function) for function in functions_of(tools)]


def _loose(function: dict[str, Any]) -> dict[str, Any]:
    try:
        schema = loosening.loosened(function["parameters"], "tools")
    except InvalidRequest as error:
        message = f"{error.message} See the schema of `{function['name'][:80]}`."
        raise InvalidRequest(message, param="tools") from None
    return {"type": "function", "function": {**function, "parameters": schema}}


def are_offered(body: dict[str, Any]) -> bool:
    return "tools" in body and body.get("tool_choice") != "none"


def is_forced(body: dict[str, Any]) -> bool:
    return "tools" in body and body.get("tool_choice") == "required"


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class ForcedCall:
    """Turns the text of an answer to `rules.one_call` into the `tool_calls` of deltas, as it arrives."""

    def __init__(self) -> None:
        self._opening: str | None = ""  # the text so far, until the arguments begin
        self._depth = 0  # of braces
        self._has_closed = False
        self._in_string = False
        self._is_escaped = False

    def feed(self, piece: str, finish_reason: str | None) -> list[dict[str, Any]]:
        if self._opening is None:
            arguments = self._within_arguments(piece)
            return [{"index": 0, "function": {"arguments": arguments}}] if arguments else []

        self._opening += piece
        found = _OPENING.match(self._opening)
        if not found:
            if finish_reason == "stop":
                raise EngineError("The engine did not hold the model to the forced call's schema.")
            return []
        arguments = self._within_arguments(self._opening[found.end() :])
        self._opening = None
        return [{"index": 0, **fields.tool_call(call_id(), jsonio.loads(found[1]), arguments)}]

    def _within_arguments(self, text: str) -> str:
        """What follows their closing brace belongs to the call around them."""
        for place, char in enumerate(text):
            if self._has_closed:
                return text[:place]
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._in_string = char != '"'
                self._is_escaped = char == "\\"
            elif char == '"':
                self._in_string = True
            elif char == "{":
                self._depth += 1
            elif char == "}":
                self._depth -= 1
                self._has_closed = self._depth == 0
        return text
