"""A job's fields as vLLM needs them."""

from collections.abc import Collection
from typing import Any

from engine.backends.common import fields, loosening, turns
from engine.backends.vllm.patterns import matching_anywhere
from engine.calls.request import Request
from utils.routes import CHAT, COMPLETIONS, TOKENIZE

# Fields that vLLM has dropped and now ignores -> their keys in `structured_outputs`.
_GUIDED = {"guided_regex": "regex", "guided_choice": "choice", "guided_grammar": "grammar"}


def translate(request: Request, reads_guided: bool, reads: Collection[str] | None = None) -> None:
    body = request.fields
    if request.path == TOKENIZE:
        fields.rename(body, "content", "prompt")
    if not request.generates:
        return
    fields.normalise(request, penalty="repetition_penalty")
    constraint = fields.constraint(body)
    if constraint in fields.OF_GGUF_ENGINES:
        fields.refuse(request, "vLLM", constraint, hint="Use `response_format` or `guided_grammar`.")
    if constraint in ("response_format", "structured_outputs"):
        body[constraint] = matching_anywhere(body[constraint])
    if request.path == COMPLETIONS:
        body.setdefault("max_tokens", None)  # left out, it would mean 16
    request.default_limit = True  # vLLM refuses a limit past the context, so ask again with what fits
    if body.get("best_of") == body.get("n"):
        body.pop("best_of", None)
    fields.refuse(request, "vLLM", "best_of", "early_stopping", hint="vLLM has dropped it.")
    fields.refuse(request, "vLLM", "functions", hint="Use `tools`.")
    if request.path == CHAT:
        _translate_chat(body, reads)
    if request.budget:
        body["thinking_token_budget"] = request.budget.tokens
    if "tools" not in body and body.get("tool_choice") in ("auto", "none"):
        del body["tool_choice"]
    if body.get("temperature") == 0 and "n" in body and "use_beam_search" not in body:
        body.update(temperature=1, top_k=1)  # greedy all the same, but allowed with several choices
    if not reads_guided:
        _translate_guided(request)


def _translate_chat(body: dict[str, Any], reads: Collection[str] | None) -> None:
    if reads is not None:  # leave a multimodal model's messages alone: vLLM has content types of its own
        body["messages"] = turns.tidied(body["messages"], reads)
    if isinstance(body.get("tool_choice"), dict) and "allowed_tools" in body["tool_choice"]:
        fields.narrow_tools(body)
    if body.get("tools") and body.get("tool_choice", "auto") not in ("auto", "none"):
        body.pop("response_format", None)
        body.pop("stop", None)  # which could only cut the call
        with fields.reading("tools"):
            body["tools"] = [_held_to_its_schema(tool) for tool in body["tools"]]
    if body.get("tools"):
        with fields.reading("tools"):
            body["tools"] = [matching_anywhere(tool) if _is_strict(tool) else tool for tool in body["tools"]]


def _is_strict(tool: dict[str, Any]) -> bool:
    return bool((tool.get("function") or {}).get("strict"))


def _held_to_its_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """vLLM forces only the name of a tool that is not `strict`, where the other engines force all of it."""
    function = tool.get("function") or {}
    if function.get("strict") is None and loosening.is_plain(function.get("parameters")):
        return {**tool, "function": {**function, "strict": True}}
    return tool


def _translate_guided(request: Request) -> None:
    body = request.fields
    fields.refuse(request, "vLLM", "guided_whitespace_pattern", hint="See STRUCTURED_OUTPUTS_CONFIG.")
    for name, key in _GUIDED.items():
        if name in body:
            body["structured_outputs"] = {key: body.pop(name)}
