"""Tools for llama.cpp and Ollama: schemas that they can take, and a call that the model has to make."""

import re
import uuid
from collections.abc import Callable
from typing import Any

from engine.backends.common import fields, loosening, schema_checks, schemas
from engine.calls.request import Request, require
from utils import jsonio
from utils.errors import EngineError, InvalidRequest, Unsupported

_OPENING = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\S)')


def prepare(request: Request) -> None:
    """Check `tools` and `tool_choice`, which is then a word. A forced call takes the place of any format."""
    body = request.fields
    is_named = isinstance(body.get("tool_choice"), dict) and "allowed_tools" not in body["tool_choice"]
    require("tools", isinstance(body.get("tools", []), list), "a list")
    with fields.reading("tools"):
        for tool in body.get("tools", []):
            if tool.get("type", "function") != "function":
                raise Unsupported("`tools` may hold only functions on this route.", param="tools")
            if not (isinstance(tool["function"]["name"], str) and tool["function"]["name"]):
                raise ValueError
    fields.narrow_tools(body)
    choices = ("auto", "none", "required") if body.get("tools") else ("auto", "none")
    if body.get("tool_choice", "auto") not in choices:
        message = (
            "`tool_choice` is not accepted: it must be auto or none, or with `tools` required or one of them."
        )
        raise InvalidRequest(message, param="tool_choice")
    if not body.get("tools"):
        body.pop("tools", None)
        return
    if is_forced(body):
        for name in ("response_format", "json_schema", "format"):
            body.pop(name, None)
        request.exact_call = is_named or any(tool["function"].get("strict") for tool in body["tools"])
        # A call cannot continue a text.
        if body.get("messages") and body["messages"][-1]["role"] == "assistant":
            body["messages"] = [*body["messages"], {"role": "user", "content": "Go on."}]
            body |= {"continue_final_message": False, "add_generation_prompt": True}
    body["tools"] = _each(body["tools"], _compilable if is_forced(body) else _harmless)


def is_forced(body: dict[str, Any]) -> bool:
    return "tools" in body and body.get("tool_choice") == "required"


def loosened(tools: list[Any]) -> list[Any]:
    """For an engine that has refused the schemas as they were. A `strict` one is never weakened."""
    return _each(
        tools, lambda function: _compilable(function) if function.get("strict") else _loose(function)
    )


def _each(tools: list[Any], schema_of: Callable[[dict[str, Any]], Any]) -> list[Any]:
    functions, empty = (tool["function"] for tool in tools), {"type": "object", "properties": {}}
    filled = ({**one, "parameters": one.get("parameters") or empty} for one in functions)
    return [{"type": "function", "function": {**one, "parameters": schema_of(one)}} for one in filled]


def _loose(function: dict[str, Any]) -> Any:
    return loosening.loosened(function["parameters"], "tools")


def _harmless(function: dict[str, Any]) -> Any:
    """The schema as it is, unless it is one that would bring the engine down."""
    try:
        schema_checks.check_schema(function["parameters"], "tools")
    except InvalidRequest:
        if function.get("strict"):
            raise
        return _loose(function)
    return function["parameters"] if isinstance(function["parameters"], dict) else _loose(function)


def _compilable(function: dict[str, Any]) -> Any:
    """With a schema that does not compile, no call would be forced."""
    try:
        return schemas.portable(_harmless(function), "tools")
    except Unsupported:
        if function.get("strict"):
            raise
        return schemas.portable(_loose(function), "tools")


def call_schema(tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Of an answer that is a call to any one of these prepared tools, for `ForcedCall` to read."""
    calls, arguments = [], {}
    for index, tool in enumerate(tools):
        function, place = tool["function"], f"#/$defs/tool{index}"
        arguments[f"tool{index}"] = schemas.moved({"type": "object", **function["parameters"]}, place)
        parts = {"name": {"const": function["name"]}, "arguments": {"$ref": place}}
        calls.append(
            {"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": arguments}


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class ForcedCall:
    """Turns the text of an answer to `call_schema` into the `tool_calls` of deltas, as it arrives."""

    def __init__(self) -> None:
        self.has_begun = False
        self._held = ""
        self._depth: int | None = 0  # None once the arguments have closed
        self._in_string = self._is_escaped = False

    def _within_arguments(self, text: str) -> str:
        """What follows their closing brace belongs to the call around them."""
        for place, char in enumerate(text):
            if self._depth is None:
                return text[:place]
            if self._in_string:
                self._in_string = self._is_escaped or char != '"'
                self._is_escaped = not self._is_escaped and char == "\\"
            elif char in "{}":
                self._depth = self._depth + (1 if char == "{" else -1) or None
            else:
                self._in_string = char == '"'
        return text

    def feed(self, piece: str, finish_reason: str | None) -> list[dict[str, Any]]:
        self._held, name = self._held + piece, None
        if not self.has_begun:
            if not (opening := _OPENING.match(self._held)):
                if finish_reason == "stop":
                    raise EngineError("The engine did not hold the model to the forced call's schema.")
                return []
            self.has_begun, name, self._held = True, jsonio.loads(opening[1]), self._held[opening.end() :]
        arguments, self._held = self._within_arguments(self._held), ""
        if name:
            return [{"index": 0, **fields.tool_call(call_id(), name, arguments)}]
        return [{"index": 0, "function": {"arguments": arguments}}] if arguments else []
