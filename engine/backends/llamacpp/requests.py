"""A job's fields as llama-server needs them."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from engine.backends.common import conformance, fields, reasoning, schema_checks, schemas, stops, tools, turns
from engine.backends.llamacpp.adapters import Adapters
from engine.calls.client import Client
from engine.calls.request import Request, require
from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT, COMPLETIONS, TOKENIZE

MAX_TOP_LOGPROBS = 256

_NAME, _TRUNCATE = "llama.cpp", "truncate_prompt_tokens"


class Model(NamedTuple):
    takes_tools: bool = True  # the chat template has a place for them
    adapters: Adapters = Adapters()
    takes_parallel_calls: bool = True
    takes_budgets: bool = True  # the server can end its reasoning


def translate(request: Request, model: Model, reads: Collection[str] | None = None) -> None:
    body = request.fields
    model.adapters.select(request)
    if request.path == TOKENIZE:
        fields.rename(body, "prompt", "content")
    if request.generates:
        fields.normalise(request, penalty="repeat_penalty")
    schema_checks.check_sizes(body)
    schema_checks.check_grammar(body.get("grammar"))
    if not request.generates:
        return
    _check_sampling(request)
    conformance.expect(request, body.get("json_schema") or fields.json_schema(request))
    truncates = request.path == COMPLETIONS and isinstance(body.get("prompt"), str)
    truncates = truncates and type(body.get(_TRUNCATE)) is int and body[_TRUNCATE] > 0
    fields.refuse(request, _NAME, *(n for n in fields.VLLM_ONLY if n != _TRUNCATE or not truncates), "suffix")
    fields.refuse(request, _NAME, *fields.GUIDED, hint="Use `response_format` or `grammar`.")
    fields.refuse(request, _NAME, "functions", hint="Use `tools`.")
    fields.refuse(request, _NAME, "audio", "modalities")
    fields.check_echo(request, _NAME)
    if request.path == CHAT:
        _translate_chat(request, model, reads)
    else:
        body.pop("tools", None)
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


def _check_sampling(request: Request) -> None:
    """Refuse the values at which llama-server is known to die, hang or run out of memory."""
    body = request.fields
    require("mirostat", body.get("mirostat", 0) in (0, 1, 2), "0, 1 or 2")
    samplers = body.get("samplers", "")
    has_infill = "infill" in samplers if isinstance(samplers, list) else "i" in str(samplers)
    require("samplers", not has_infill, "free of `infill`")
    top = "top_logprobs" if request.path == CHAT or body.get("logprobs") is True else "logprobs"
    for name, count in ((top, fields.top_logprobs(request)), ("n_probs", body.get("n_probs"))):
        is_within = not isinstance(count, int | float) or count <= MAX_TOP_LOGPROBS
        require(name, is_within, f"at most {MAX_TOP_LOGPROBS} on {_NAME}")
    has_form = fields.json_schema(request) or any(map(body.get, ("grammar", "json_schema", "guided_choice")))
    if has_form or body.get("tool_choice", "auto") not in ("auto", "none"):
        fields.refuse(
            request, _NAME, "ignore_eos", hint="A schema, grammar or forced call must be free to end."
        )


def _translate_chat(request: Request, model: Model, reads: Collection[str] | None) -> None:
    body = request.fields
    body["messages"] = turns.tidied(body.get("messages", []), reads)
    if variables := reasoning.template_variables(body):  # older builds ignore `reasoning_effort`
        body["chat_template_kwargs"] = variables
        body.pop("reasoning_effort", None)
    if request.budget and not model.takes_budgets:
        raise request.budget.refusal("by this build of llama.cpp for this model. Use a current build.")
    if request.budget:
        body["thinking_budget_tokens"] = request.budget.tokens
    if not model.takes_parallel_calls and any(turn.get("tool_calls", ())[1:] for turn in body["messages"]):
        body["messages"] = turns.alternating(body["messages"])  # the template would drop all but the first
    tools.prepare(request)
    if "tools" in body and not model.takes_tools and body.get("tool_choice") != "none":
        raise Unsupported(
            "`tools` would be ignored: this model's chat template has no place for them. "
            "Give it one that has, with --chat-template-file in ENGINE_ARGS.",
            param="tools",
        )


async def as_sent(client: Client, request: Request, body: dict[str, Any]) -> dict[str, Any]:
    """The body less what Stoker does itself."""
    if most := body.get(_TRUNCATE):
        tokens = (await client.json(TOKENIZE, {"content": body["prompt"]}))["tokens"]
        if len(tokens) > most:  # as text, so that the server adds the tokens that begin a prompt
            kept = await client.json("/detokenize", {"tokens": tokens[-most:]})
            body = body | {"prompt": kept["content"]}
    own = ("echo", _TRUNCATE, "logprobs", "top_logprobs", "stop" if stops.wanted(request) else "")
    body = {name: value for name, value in body.items() if name not in own}
    if (top := fields.top_logprobs(request)) is not None:
        body["n_probs"] = top or 1  # as `logprobs` it is refused beside tools, and with 0 it gives nothing
    return body


def _one_of(choices: Any) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(one, str) for one in choices):
        raise InvalidRequest(
            "`guided_choice` is not accepted: it must be a list of strings.", param="guided_choice"
        )
    require("guided_choice", not any("\0" in one for one in choices), "free of NUL characters")
    escaped = (re.sub(r'["\\\x01-\x1f]', lambda found: rf"\x{ord(found[0]):02x}", one) for one in choices)
    return "root ::= " + " | ".join(f'"{one}"' for one in escaped)
