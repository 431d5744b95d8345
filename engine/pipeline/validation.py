"""The first stage: a job becomes a checked request to one of the engine's routes."""

import math
import re
import urllib.parse
from collections.abc import Collection
from typing import Any

from engine.calls.request import LIMITS, MAX_CHOICES, Request, require
from utils import prompts
from utils.errors import InvalidRequest, InvalidRoute
from utils.job import JobInput
from utils.routes import CHAT, COMPLETIONS, COUNT_TOKENS, ENGINE_ROUTES, MESSAGES, MODELS, ONE_MODEL, OTHER
from utils.settings import Settings
from utils.spelling import Spelling

_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Objects whose members are options too. In any other, such as a schema, a null may be data.
_HOLD_OPTIONS = frozenset(
    {"function", "tool_choice", "response_format", "stream_options", "reasoning", "thinking", "output_config"}
)
# The fields that change an answer. In another spelling, Ollama would read them unchecked.
_FIELDS = Spelling(
    (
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
)

# Routes that change or stop an engine. EXTRA_ROUTES can open them for reading only.
_ADMIN = re.compile(
    r"/(slots|props|lora-adapters|models/|tools|cors-proxy|v1/(un)?load_lora|api/(pull|push|create|copy|delete|blobs)"
    r"|api/(sign|user|experimental)|sleep|wake_up|pause|resume|reset_|start_|stop_|scale_|collective_rpc"
    r"|abort|shutdown|(init|update|finish)_weight|adapters)"
)


def build(job: JobInput, settings: Settings, native_routes: Collection[str] = ()) -> Request:
    """Check a job that names a route. The request gets its own shallow copy of the body."""
    path = job.openai_route or ""
    if path.startswith(ONE_MODEL) and path != ONE_MODEL:
        return Request(MODELS, None, model=urllib.parse.unquote(path.removeprefix(ONE_MODEL)))
    if path not in (*ENGINE_ROUTES, *settings.extra_routes, *native_routes):
        raise InvalidRoute(path)
    if _is_get(job, path):
        return Request(path, None)

    body = _body_to_post(job, path)
    request = Request(path, body, stream=job.stream and ENGINE_ROUTES.get(path, OTHER).streams)
    if request.stream or "stream" in body:
        body["stream"] = request.stream
    if path in (MESSAGES, COUNT_TOKENS):
        prompts.hoist_system(body)
    check(request)
    if path == COMPLETIONS and all(body.get(name) is None for name in LIMITS):
        body["max_tokens"] = settings.default_max_tokens
        request.default_limit = True
    return request


def _is_get(job: JobInput, path: str) -> bool:
    if path in ENGINE_ROUTES:
        return path == MODELS
    return job.method == "GET" if job.method else not job.openai_input


def _body_to_post(job: JobInput, path: str) -> dict[str, Any]:
    body = job.openai_input or {}
    if _ADMIN.match(path):
        raise InvalidRequest(f"{path} manages the engine, so a job may not post to it.", param="route")
    if job.method == "GET":
        raise InvalidRequest(f"`method` must be POST for {path}.", param="method")
    if path not in ENGINE_ROUTES:
        return dict(body)
    if not body:
        raise InvalidRequest(f"{path} needs a request body in `openai_input`.", param="openai_input")
    if path in (CHAT, COMPLETIONS):  # parameters beside the body count, unless it names them too
        return _without_nulls(job.params) | _without_nulls(body)
    return _without_nulls(body)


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
    _FIELDS.check(body)
    _check_whole_numbers(body)
    require("model", isinstance(body.get("model"), str | None), "a string")
    if request.path == CHAT:
        body["messages"] = _checked_messages(body.get("messages"))
    elif request.path == COMPLETIONS:
        _check_prompt(body)
    if request.generates:
        _check_sampling(body)


def _check_whole_numbers(body: dict[str, Any]) -> None:
    for name in (*LIMITS, "n", "seed", "top_k"):
        value = body.get(name)
        if isinstance(value, float) and value.is_integer():  # as spreadsheets write them
            body[name] = int(value)
    for name in LIMITS:
        value = body.get(name)
        is_valid = value is None or (type(value) is int and (0 < value < 2**31 or value == -1))
        require(name, is_valid, "a whole number above 0 and below 2**31, or -1 for no limit")


def _check_prompt(body: dict[str, Any]) -> None:
    prompt = body.get("prompt")
    if isinstance(prompt, dict) and "prompt_string" in prompt:  # llama.cpp's prompt with pictures
        prompt = body["prompt"] = [prompt]
    is_valid = isinstance(prompt, str) or (isinstance(prompt, list) and bool(prompt))
    require("prompt", is_valid or "prompt_embeds" in body, "a string, or a list of strings or token ids")
    for index, item in enumerate(prompt if isinstance(prompt, list) else ()):
        if type(item) not in (str, int, list, dict):
            require(f"prompt[{index}]", False, "a string or token ids")


def _check_sampling(body: dict[str, Any]) -> None:
    n = body.get("n")
    require("n", n is None or (type(n) is int and 1 <= n <= MAX_CHOICES), f"from 1 to {MAX_CHOICES}")
    for name in ("temperature", "top_p", "top_k", "min_p", "seed", *_PENALTIES):
        value = body.get(name)
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        require(name, value is None or is_number, "a number")
    stop = body.get("stop")
    require("stop", isinstance(stop, str | list | None), "a string or a list of strings")
    for index, text in enumerate(stop if isinstance(stop, list) else ()):
        require(f"stop[{index}]", isinstance(text, str), "a string")
    require("stream_options", isinstance(body.get("stream_options"), dict | None), "an object")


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
