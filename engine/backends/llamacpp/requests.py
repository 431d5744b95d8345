"""A job's fields as llama-server needs them."""

from collections.abc import Collection
from typing import Any, NamedTuple

from engine.backends.common import fields, reasoning, schema_checks, tools, turns
from engine.backends.common.constraints import extraction, grammars
from engine.backends.llamacpp.adapters import Adapters
from engine.backends.llamacpp.prompts import render, tokenize
from engine.calls.client import Client
from engine.calls.request import Request, require
from engine.calls.retrieval import TRUNCATE
from utils.errors import Unsupported
from utils.routes import CHAT, COMPLETIONS, TOKENIZE

MAX_TOP_LOGPROBS = 256
_MAX_NAMED_TOKENS = 32
_PROMPT_END_CHARS = 12  # a template may write earlier turns differently once another follows

_NAME = "llama.cpp"
_NOT_SENT = ("echo", "logprobs", "top_logprobs")


class Model(NamedTuple):
    takes_tools: bool = True  # the chat template has a place for them
    adapters: Adapters = Adapters()
    takes_parallel_calls: bool = True
    takes_budgets: bool = True  # the server can end its reasoning


def translate(request: Request, model: Model, reads: Collection[str] | None = None) -> None:
    body = request.fields
    if request.path == TOKENIZE:
        fields.rename(body, "prompt", "content")
    if not request.generates:
        schema_checks.check_sizes(body)
        if body.get("grammar"):
            body["grammar"] = grammars.checked(body["grammar"])
        return
    fields.normalise(request, penalty="repeat_penalty")
    _check_sampling(request)
    _refuse_ignored(request)
    if request.path == CHAT:
        _translate_chat(request, model, reads)
    extraction.extract(request)
    if tools.are_offered(body) and not model.takes_tools:
        raise Unsupported(
            "`tools` would be ignored: this model's chat template has no place for them. "
            "Give it one that has, with --chat-template-file in ENGINE_ARGS.",
            param="tools",
        )
    if request.schemas.get(None) or "grammar" in body or tools.is_forced(body):
        hint = "A schema, grammar or forced call must be free to end."
        fields.refuse(request, _NAME, "ignore_eos", hint=hint)


def _refuse_ignored(request: Request) -> None:
    """Refuse the fields that llama-server would accept and ignore."""
    body = request.fields
    is_text = request.path == COMPLETIONS and isinstance(body.get("prompt"), str)
    can_truncate = is_text and type(body.get(TRUNCATE)) is int and body[TRUNCATE] > 0
    lacking = [name for name in fields.VLLM_ONLY if not (name == TRUNCATE and can_truncate)]
    fields.refuse(request, _NAME, *lacking, "suffix", "audio", "modalities")
    fields.refuse(request, _NAME, *fields.GUIDED, hint="Use `response_format` or `grammar`.")
    fields.refuse(request, _NAME, "functions", hint="Use `tools`.")
    fields.check_echo(request, _NAME)


def _check_sampling(request: Request) -> None:
    """Refuse the values at which llama-server is known to die, hang or run out of memory."""
    body = request.fields
    require("mirostat", body.get("mirostat", 0) in (0, 1, 2), "0, 1 or 2")
    samplers = body.get("samplers", "")
    # As a string, it has one letter for each sampler.
    has_infill = "infill" in samplers if isinstance(samplers, list) else "i" in str(samplers)
    require("samplers", not has_infill, "free of `infill`")
    top = "top_logprobs" if request.path == CHAT or body.get("logprobs") is True else "logprobs"
    for name, count in ((top, fields.top_logprobs(request)), ("n_probs", body.get("n_probs"))):
        is_within = not isinstance(count, int | float) or count <= MAX_TOP_LOGPROBS
        require(name, is_within, f"at most {MAX_TOP_LOGPROBS} on {_NAME}")


def _translate_chat(request: Request, model: Model, reads: Collection[str] | None) -> None:
    body = request.fields
    body["messages"] = turns.tidied(body.get("messages", []), reads)
    variables = reasoning.template_variables(body)
    if variables:  # older builds ignore `reasoning_effort`
        body["chat_template_kwargs"] = variables
        body.pop("reasoning_effort", None)
    if request.budget and not model.takes_budgets:
        raise request.budget.refusal("by this build of llama.cpp for this model. Use a current build.")
    if request.budget:
        body["thinking_budget_tokens"] = request.budget.tokens
    has_parallel_calls = any(len(turn.get("tool_calls", ())) > 1 for turn in body["messages"])
    if has_parallel_calls and not model.takes_parallel_calls:
        body["messages"] = turns.alternating(body["messages"])  # the template would drop all but the first


async def prepare(client: Client, request: Request) -> None:
    """The part of translating that needs the server's tokenizer or chat template. It may be repeated."""
    body = request.fields
    if TRUNCATE in body:
        body["prompt"] = await _last_tokens(client, body["prompt"], body.pop(TRUNCATE))
    if "grammar" not in body:
        return
    await _check_tokens(client, body["grammar"])
    if request.path == CHAT and "think>" not in body["grammar"]:  # else the grammar covers the reasoning too
        request.body = await _at_the_answer(client, body)


async def _last_tokens(client: Client, prompt: str, count: int) -> str:
    """As text, so that the server adds the tokens that begin a prompt."""
    tokens = await tokenize(client, prompt)
    if len(tokens) <= count:
        return prompt
    return str((await client.json("/detokenize", {"tokens": tokens[-count:]}))["content"])


async def _check_tokens(client: Client, grammar: str) -> None:
    names = sorted(grammars.named_tokens(grammar))
    require("grammar", len(names) <= _MAX_NAMED_TOKENS, f"one that names at most {_MAX_NAMED_TOKENS} tokens")
    for name in names:
        if len(await tokenize(client, name)) != 1:
            grammars.refuse(f"{name[:80]}, which is not one token of this model")


async def _at_the_answer(client: Client, body: dict[str, Any]) -> dict[str, Any]:
    """A grammar holds from the first token, so the prompt must end where the answer begins.

    Some templates open the reasoning even when it is turned off. For a begun answer, the server closes it.
    """
    body = reasoning.turned_off(body)
    body.pop("reasoning_format", None)

    def begun_with(text: str) -> dict[str, Any]:
        messages = [*body["messages"], {"role": "assistant", "content": text}]
        return {**body, "messages": messages, "add_generation_prompt": False}

    prompt = (await render(client, body)).rstrip()
    if prompt.endswith("</think>") or body["messages"][-1]["role"] == "assistant":
        return body
    # If the template puts something between the prompt and a begun answer, that closes the reasoning.
    begun = await render(client, begun_with("X"))
    if not begun.endswith("X"):
        return body
    before_the_answer = begun.removesuffix("X").rstrip()
    if before_the_answer[-_PROMPT_END_CHARS:] == prompt[-_PROMPT_END_CHARS:]:
        return body
    return begun_with("\n")


def without_stops(body: dict[str, Any]) -> dict[str, Any]:
    """For an answer that Stoker ends itself."""
    return {**body, "stop": []}


def as_sent(request: Request, streamed: dict[str, Any]) -> dict[str, Any]:
    """The body of one streamed call to chat or completions."""
    body = {name: value for name, value in streamed.items() if name not in _NOT_SENT}
    body["return_progress"] = True  # so that a long prefill does not look like a hang
    body["timings_per_token"] = True  # a chunk may hold several tokens, and a stream may be ended early
    top = fields.top_logprobs(request)
    if top is not None:
        body["n_probs"] = top or 1  # as `logprobs` it is refused beside tools, and with 0 it gives nothing
    if request.path == COMPLETIONS and "response_format" in body:  # which this route ignores
        body["json_schema"] = body.pop("response_format")["json_schema"]["schema"]
    return body
