"""A job's fields as llama-server needs them."""

import json
from typing import Any, NamedTuple

from engine.apis import messages
from engine.backends.common import fields, schema_checks, schemas
from engine.calls.client import Client
from engine.calls.request import Request
from utils.errors import InvalidRequest, Unsupported
from utils.routes import COMPLETIONS, MESSAGES, RESPONSES, TOKENIZE

_NAME, _TRUNCATE = "llama.cpp", "truncate_prompt_tokens"


class Model(NamedTuple):
    takes_tools: bool = True  # the chat template has a place for them
    adapters: tuple[str, ...] = ()


def runs_as_chat(request: Request, model: Model) -> bool:
    """Whether the server's own route would get this job wrong, so that it has to be run as chat.

    Its /v1/responses ignores `text.format` and calls every answer complete. Its /v1/messages drops the
    choice of an adapter, a format, and the name in `tool_choice`. A forced call needs portable schemas.
    """
    if request.path != MESSAGES:
        return request.path == RESPONSES
    body = request.fields
    choice = body.get("tool_choice")
    forced = isinstance(choice, dict) and choice.get("type") != "auto"
    unplaced = body.get("tools") and not model.takes_tools
    return bool(model.adapters or forced or unplaced or messages.output_format(body))


def translate(request: Request, model: Model) -> None:
    body = request.fields
    if adapters := model.adapters:
        scales = [{"id": i, "scale": float(name == request.model)} for i, name in enumerate(adapters)]
        body.setdefault("lora", scales)
    if request.path == TOKENIZE:
        fields.rename(body, "prompt", "content")
    for schema in _tool_schemas(body.get("tools")):
        schema_checks.check_schema(schema, "tools")
    schema_checks.check_grammar(body.get("grammar"))
    if not request.generates:
        return
    fields.normalise(request, penalty="repeat_penalty")
    truncates = request.path == COMPLETIONS and isinstance(body.get("prompt"), str)
    truncates = truncates and type(body.get(_TRUNCATE)) is int and body[_TRUNCATE] > 0
    fields.refuse(request, _NAME, *(n for n in fields.VLLM_ONLY if n != _TRUNCATE or not truncates), "suffix")
    fields.refuse(request, _NAME, *fields.GUIDED, hint="Use `response_format` or `grammar`.")
    fields.refuse(request, _NAME, "functions", hint="Use `tools`.")
    fields.check_echo(request, _NAME)
    # Completions ignore `response_format`, and chat ignores `json_object` unless it has a schema.
    schema = schemas.portable(fields.json_schema(request))
    body.pop("response_format", None)
    if schema and request.path == COMPLETIONS:
        body.setdefault("json_schema", schema)
    elif schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if "json_schema" in body and body["json_schema"] is not schema:
        body["json_schema"] = schemas.portable(body["json_schema"], "json_schema")
    if "guided_choice" in body:
        body.setdefault("grammar", _one_of(body.pop("guided_choice")))
    if "tools" in body and request.path != COMPLETIONS:
        if not model.takes_tools and body.get("tool_choice") != "none":
            raise Unsupported(
                "`tools` would be ignored: this model's chat template has no place for them. "
                "Give it one that has, with --chat-template-file in ENGINE_ARGS.",
                param="tools",
            )
        fields.narrow_tools(body)  # llama-server reads a named choice as "auto"
        if body.get("tool_choice") == "required":  # with a schema that does not compile, no call is forced
            with fields.reading("tools"):
                body["tools"] = [_portable_tool(tool) for tool in body["tools"]]


async def as_sent(client: Client, request: Request, body: dict[str, Any] | None) -> dict[str, Any] | None:
    """The body less what Stoker does itself."""
    if body is None or not request.generates:
        return body
    if most := body.get(_TRUNCATE):
        tokens = (await client.json(TOKENIZE, {"content": body["prompt"]}))["tokens"]
        if len(tokens) > most:  # as text, so that the server adds the tokens that begin a prompt
            kept = await client.json("/detokenize", {"tokens": tokens[-most:]})
            body = body | {"prompt": kept["content"]}
    body = {name: value for name, value in body.items() if name not in ("echo", _TRUNCATE)}
    if (top := fields.top_logprobs(request)) is not None:  # with 0 alternatives it gives nothing at all
        wanted = {"logprobs": True, "top_logprobs": top or 1}
        body = body | ({"logprobs": top or 1} if request.path == COMPLETIONS else wanted)
    return body


def _tool_schemas(tools: Any) -> list[Any]:
    """In chat's form or that of Messages."""
    with fields.reading("tools"):
        return [
            tool.get("input_schema") or tool.get("function", {}).get("parameters") for tool in tools or ()
        ]


def _portable_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(tool["function"])
    if "parameters" in function:
        function["parameters"] = schemas.portable(function["parameters"], "tools")
    return {**tool, "function": function}


def _one_of(choices: Any) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(one, str) for one in choices):
        raise InvalidRequest(
            "`guided_choice` is not accepted: it must be a list of strings.", param="guided_choice"
        )
    return "root ::= " + " | ".join(json.dumps(one, ensure_ascii=False) for one in choices)
