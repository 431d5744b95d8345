"""A job as a checked request to one of the engine's routes."""

import math
import re
import urllib.parse
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from utils import prompts
from utils.errors import InvalidRequest, InvalidRoute, Unsupported
from utils.job import JobInput
from utils.routes import CHAT, COMPLETIONS, COUNT_TOKENS, ENGINE_ROUTES, MESSAGES, MODELS, ONE_MODEL, OTHER
from utils.scope import Scope
from utils.settings import Settings

MAX_CHOICES = 128
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Objects whose members are options too. In any other, such as a schema, a null may be data.
_HOLD_OPTIONS = frozenset(
    {"function", "tool_choice", "response_format", "stream_options", "reasoning", "thinking", "output_config"}
)
# The fields that change an answer, by their letters alone.
_FIELDS = {
    name.replace("_", ""): name
    for name in (
        *LIMITS,
        *("model", "messages", "prompt", "input", "system", "instructions", "suffix", "images", "template"),
        *("stream", "stream_options", "n", "echo", "logprobs", "top_logprobs", "stop", "stop_sequences"),
        *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "ignore_eos", "min_tokens"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty", "options", "raw"),
        *("tools", "tool_choice", "parallel_tool_calls", "response_format", "json_schema", "format", "text"),
        *("grammar", "guided_json", "guided_choice", "guided_regex", "guided_grammar", "structured_outputs"),
        *("reasoning", "reasoning_effort", "think", "thinking", "thinking_token_budget", "keep_alive"),
        *("query", "documents", "top_n", "return_documents", "dimensions", "encoding_format", "truncate"),
    )
}

# Routes that change or stop an engine. EXTRA_ROUTES can open them for reading only.
_ADMIN = re.compile(
    r"/(slots|props|lora-adapters|models/|tools|cors-proxy|v1/(un)?load_lora|api/(pull|push|create|copy|delete|blobs)"
    r"|api/(sign|user|experimental)|sleep|wake_up|pause|resume|reset_|start_|stop_|scale_|collective_rpc"
    r"|abort|shutdown|(init|update|finish)_weight|adapters)"
)


class Budget(NamedTuple):
    """The most tokens that a model may spend on reasoning."""

    field: str  # as the caller spelt it
    tokens: int

    def refusal(self, reason: str) -> Unsupported:
        return Unsupported(f"`{self.field}` is not supported {reason}", param=self.field.partition(".")[0])


@dataclass
class Request:
    path: str
    body: dict[str, Any] | None  # None for a GET
    stream: bool = False  # what the caller asked for
    model: str | None = None  # the name that the caller will see in the reply
    counted_model: str = ""  # the name under which its tokens are counted
    default_limit: bool = False  # `max_tokens` may be lowered to what fits the context
    scope: Scope = field(default_factory=Scope)  # of the job that is charged for it
    repeats_prompt: bool = False  # it is a further choice, whose prompt has been charged already
    names_stop: bool = False  # the last chunk must give the stop string that was hit, as `stop_reason`
    counts_only: bool = False  # only the prompt's tokens are wanted, so an engine that can need not read it
    exact_call: bool = False  # the forced call must be one, and hold to its schema
    budget: Budget | None = None
    prompt_index: int | None = None  # its place in the caller's list of prompts
    schemas: dict[str | None, Any] = field(default_factory=dict)  # of strict tools by name, and the answer's

    @property
    def generates(self) -> bool:
        """True for chat and completions, whose replies have `choices`."""
        return self.path in (CHAT, COMPLETIONS)

    @property
    def fields(self) -> dict[str, Any]:
        return {} if self.body is None else self.body

    def copy(self) -> "Request":
        """With a body of its own. Nested values are shared, so replace them and never change them."""
        return replace(self, body=None if self.body is None else dict(self.body))


def build(job: JobInput, settings: Settings, native_routes: Collection[str] = ()) -> Request:
    """Check a job that names a route. The request gets its own shallow copy of the body."""
    path, body = job.openai_route or "", job.openai_input
    if path.startswith(ONE_MODEL) and path != ONE_MODEL:
        return Request(MODELS, None, model=urllib.parse.unquote(path.removeprefix(ONE_MODEL)))
    if path not in ENGINE_ROUTES and path not in (*settings.extra_routes, *native_routes):
        raise InvalidRoute(path)
    if path == MODELS:
        return Request(path, None)
    if path not in ENGINE_ROUTES and (job.method or ("POST" if body else "GET")) == "GET":
        return Request(path, None)
    if _ADMIN.match(path):
        raise InvalidRequest(f"{path} manages the engine, so a job may not post to it.", param="route")
    if job.method == "GET":
        raise InvalidRequest(f"`method` must be POST for {path}.", param="method")
    if not body and path in ENGINE_ROUTES:
        raise InvalidRequest(f"{path} needs a request body in `openai_input`.", param="openai_input")

    request = Request(path, dict(body or {}), stream=job.stream and ENGINE_ROUTES.get(path, OTHER).streams)
    if request.generates:  # parameters beside the body count, unless it names them too
        request.body = _without_nulls(job.params) | _without_nulls(request.fields)
    elif path in ENGINE_ROUTES:
        request.body = _without_nulls(request.fields)
    if request.stream or "stream" in request.fields:
        request.fields["stream"] = request.stream
    if path in (MESSAGES, COUNT_TOKENS):
        prompts.hoist_system(request.fields)
    check(request)
    if path == COMPLETIONS and all(request.fields.get(name) is None for name in LIMITS):
        request.fields["max_tokens"], request.default_limit = settings.default_max_tokens, True
    return request


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Many clients send null for an option that is not set, and engines refuse that or misread it."""
    kept = {name: value for name, value in fields.items() if value is not None}
    for name in _HOLD_OPTIONS & kept.keys():
        if isinstance(kept[name], dict):
            kept[name] = _without_nulls(kept[name])
    if isinstance(kept.get("tools"), list):
        kept["tools"] = [_without_nulls(tool) if isinstance(tool, dict) else tool for tool in kept["tools"]]
    return kept


def check(request: Request) -> None:
    """Refuse what engines would each misread in a way of their own."""
    if request.path not in ENGINE_ROUTES:
        return
    body = request.fields

    _check_spelling(body)
    for name in (*LIMITS, "n", "seed", "top_k"):
        if isinstance(value := body.get(name), float) and value.is_integer():  # as spreadsheets write them
            body[name] = int(value)
    for name in LIMITS:
        value = body.get(name)
        valid = value is None or (type(value) is int and (0 < value < 2**31 or value == -1))
        require(name, valid, "a whole number above 0 and below 2**31, or -1 for no limit")
    require("model", isinstance(body.get("model"), str | None), "a string")
    if not request.generates:
        return
    if request.path == CHAT:
        body["messages"] = _checked_messages(body.get("messages"))
    else:
        prompt = body.get("prompt")
        if isinstance(prompt, dict) and "prompt_string" in prompt:  # llama.cpp's prompt with pictures
            prompt = body["prompt"] = [prompt]
        valid = isinstance(prompt, str) or (isinstance(prompt, list) and bool(prompt))
        require("prompt", valid or "prompt_embeds" in body, "a string, or a list of strings or token ids")
        for index, item in enumerate(prompt if isinstance(prompt, list) else ()):
            if type(item) not in (str, int, list, dict):
                require(f"prompt[{index}]", False, "a string or token ids")
    n = body.get("n")
    require("n", n is None or (type(n) is int and 1 <= n <= MAX_CHOICES), f"from 1 to {MAX_CHOICES}")
    penalties = ("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty")
    for name in ("temperature", "top_p", "top_k", "min_p", "seed", *penalties):
        value = body.get(name)
        valid = value is None or type(value) is int or (type(value) is float and math.isfinite(value))
        require(name, valid, "a number")
    stop = body.get("stop")
    require("stop", isinstance(stop, str | list | None), "a string or a list of strings")
    for index, text in enumerate(stop if isinstance(stop, list) else ()):
        require(f"stop[{index}]", isinstance(text, str), "a string")
    require("stream_options", isinstance(body.get("stream_options"), dict | None), "an object")


def _check_spelling(body: dict[str, Any]) -> None:
    """Most engines would ignore `maxTokens` or `Temperature`, and Ollama would read them unchecked."""
    for name in body:
        if not isinstance(name, str) or name.islower():
            continue
        if meant := _FIELDS.get(name.lower().replace("_", "")):
            raise InvalidRequest(f"`{name}` is not accepted: write it as `{meant}`.", param=name)


def _checked_messages(messages: Any) -> list[dict[str, Any]]:
    """With the usual roles in lower case, since a template would take `User` for a role of its own."""
    require("messages", isinstance(messages, list) and bool(messages), "a list of one or more messages")
    checked = []
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, dict) else None
        require(f"messages[{index}]", isinstance(role, str), "an object with a `role`")
        usual = str(role).lower()
        checked.append({**message, "role": usual} if usual != role and usual in _ROLES else message)
    return checked


def require(name: str, holds: bool, rule: str) -> None:
    """`name` is a field, or one of its items, such as `messages[2]`."""
    if not holds:
        raise InvalidRequest(f"`{name}` is not accepted: it must be {rule}.", param=name.partition("[")[0])
