"""Takes the constraints out of a chat or completions body, or refuses them."""

from typing import Any

from engine.backends.common import fields, schema_checks, tools
from engine.backends.common.constraints import grammars
from engine.backends.common.constraints.rules import Rule
from engine.calls.request import Request, require
from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT

_NEW_TURN = {"continue_final_message": False, "add_generation_prompt": True}


def extract(request: Request) -> None:
    """After it, schemas are in `request.schemas`, and the only other constraint is a checked `grammar`."""
    body = request.fields
    schema_checks.check_sizes(body)
    name = fields.constraint(body)
    schema = fields.json_schema(request) if name == "response_format" else _own_schema(body, name)
    grammar = _grammar(body, name)
    body.pop("response_format", None)
    body.pop("grammar", None)
    if name:
        body.pop(name, None)
    if name and schema is not None:
        request.schemas = {None: Rule(schema, name)}

    if request.path == CHAT:
        _extract_tools(request)
    else:
        _drop_tools(request)

    rule = request.schemas.get(None)  # a forced call has taken its place, if there is one
    if rule:
        rule.narrowed()  # to refuse it before the model runs
    if grammar and tools.are_offered(body):
        raise Unsupported(f"`{name}` cannot be joined with `tools`. Use `response_format`.", param=name)
    if grammar:
        body["grammar"] = grammar
    if (grammar or rule) and request.path == CHAT:
        _check_not_begun(body, name)


def _drop_tools(request: Request) -> None:
    if request.fields.get("tool_choice", "auto") not in ("auto", "none"):
        message = f"`tool_choice` cannot force a call on {request.path}. Use {CHAT}."
        raise Unsupported(message, param="tool_choice")
    request.fields.pop("tools", None)


def _extract_tools(request: Request) -> None:
    """Leave `tool_choice` as a word, and the tools with schemas that the engine can read."""
    body = request.fields
    choice = body.get("tool_choice")
    tools.check(body)
    if "tools" not in body:
        return
    if tools.is_forced(body):
        request.schemas = {}
        request.exact_call = isinstance(choice, dict) and "allowed_tools" not in choice
        if body["messages"][-1]["role"] == "assistant":  # a call cannot continue a text
            body["messages"] = [*body["messages"], {"role": "user", "content": "Go on."}]
            body |= _NEW_TURN
    functions = tools.functions_of(body["tools"])
    body["tools"] = [tools.readable(function) for function in functions]
    if tools.are_offered(body):
        request.schemas = dict(request.schemas)  # a copy of the request may share it
        for index, function in enumerate(functions):
            rule = _tool_rule(function, index)
            if rule.is_strict or tools.is_forced(body):
                rule.narrowed()  # to refuse it before the model runs
            request.schemas[function["name"]] = rule


def _tool_rule(function: dict[str, Any], index: int) -> Rule:
    subject = f"The schema of `{function['name'][:80]}` in `tools`"
    schema = function["parameters"]
    is_strict = bool(function.get("strict"))
    if not isinstance(schema, dict) or schema["type"] != "object":  # arguments are always an object
        if is_strict:
            raise InvalidRequest(f"{subject} is not accepted: its `type` must be object.", param="tools")
        schema = {"type": "object"}
    return Rule(schema, "tools", subject, prefix=f"t{index}d", is_strict=is_strict)


def _own_schema(body: dict[str, Any], name: str | None) -> Any:
    """That of llama.cpp's `json_schema` or of Ollama's `format`."""
    if name not in ("json_schema", "format"):
        return None
    schema = {} if body[name] == "json" else body[name]
    require(name, isinstance(schema, dict), "a JSON schema")
    return schema or {"type": "object"}


def _grammar(body: dict[str, Any], name: str | None) -> str | None:
    if name == "guided_choice":
        return grammars.of_choices(body[name])
    return grammars.checked(body[name]) if name == "grammar" else None


def _check_not_begun(body: dict[str, Any], name: str | None) -> None:
    """The engines would start the grammar afresh after the begun text."""
    *earlier, last = body["messages"]
    if last["role"] != "assistant" or last.get("tool_calls"):
        return
    if last.get("content") or not earlier:
        message = f"`{name}` cannot be enforced on a begun answer. Leave out the last `assistant` message."
        raise Unsupported(message, param=name)
    body["messages"] = earlier
    body |= _NEW_TURN
