"""The routes that a job may call, and a job as a checked request to one of them."""

import math
import re
from dataclasses import dataclass
from typing import Any

from utils.errors import InvalidRequest, InvalidRoute
from utils.job import CHAT, COMPLETIONS, JobInput
from utils.settings import Settings

MODELS = "/v1/models"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
RERANK = ("/v1/rerank", "/rerank")
TOKENIZE = "/tokenize"
ROUTES = (MODELS, CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, MESSAGES, COUNT_TOKENS, *RERANK, TOKENIZE)
MAX_CHOICES = 128
_NATIVE_ROUTES = {"TGI": ("/", "/generate", "/generate_stream", "/info")}  # by the backend's name

# Routes that change or stop an engine. EXTRA_ROUTES can open them for reading only.
_ADMIN = re.compile(
    r"/(slots|props|lora-adapters|models/|tools|cors-proxy|v1/(un)?load_lora|api/(pull|push|create|copy|delete|blobs)"
    r"|api/(sign|user|experimental)|sleep|wake_up|pause|resume|reset_|start_|stop_|scale_|collective_rpc"
    r"|abort|shutdown|(init|update|finish)_weight|adapters)"
)


@dataclass
class Request:
    path: str
    body: dict[str, Any] | None  # None for a GET
    stream: bool = False  # what the caller asked for
    model: str | None = None  # the name that the caller will see in the reply
    default_limit: bool = False  # `max_tokens` may be lowered to what fits the context

    @property
    def generates(self) -> bool:
        """True for chat and completions, whose replies have `choices`."""
        return self.path in (CHAT, COMPLETIONS)

    @property
    def fields(self) -> dict[str, Any]:
        return {} if self.body is None else self.body


def build(job: JobInput, settings: Settings, backend: str = "") -> Request:
    """Check a job that names a route. The request gets its own shallow copy of the body."""
    path, body = job.openai_route or "", job.openai_input
    if path not in ROUTES and path not in (*settings.extra_routes, *_NATIVE_ROUTES.get(backend, ())):
        raise InvalidRoute(path)
    if path == MODELS:
        return Request(path, None)
    if path not in ROUTES and (job.method or ("POST" if body else "GET")) == "GET":
        return Request(path, None)
    if _ADMIN.match(path):
        raise InvalidRequest(f"{path} manages the engine, so a job may not post to it.", param="route")
    if job.method == "GET":
        raise InvalidRequest(f"`method` must be POST for {path}.", param="method")
    if not body and path in ROUTES:
        raise InvalidRequest(f"{path} needs a request body in `openai_input`.", param="openai_input")

    can_stream = path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES) or path not in ROUTES
    request = Request(path, dict(body or {}), stream=job.stream and can_stream)
    if request.generates:  # parameters beside the body count, unless it names them too
        request.body = {**job.params, **request.fields}
    if request.stream or "stream" in request.fields:
        request.fields["stream"] = request.stream
    check(request)
    if path == COMPLETIONS and all(request.fields.get(name) is None for name in _LIMITS):
        request.fields["max_tokens"], request.default_limit = settings.default_max_tokens, True
    return request


_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


def check(request: Request) -> None:
    """Refuse what engines would each misread in a way of their own."""
    if request.path not in ROUTES:
        return
    body = request.fields

    def require(name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InvalidRequest(f"`{name}` is not accepted: it must be {rule}.", param=name)

    for name in (*_LIMITS, "n", "seed", "top_k"):
        if isinstance(value := body.get(name), float) and value.is_integer():  # as spreadsheets write them
            body[name] = int(value)
    for name in _LIMITS:
        value = body.get(name)
        valid = value is None or (type(value) is int and (0 < value < 2**31 or value == -1))
        require(name, valid, "a whole number above 0 and below 2**31, or -1 for no limit")
    require("model", isinstance(body.get("model"), str | None), "a string")
    if not request.generates:
        return
    if request.path == CHAT:
        messages = body.get("messages")
        valid = isinstance(messages, list) and bool(messages) and all(isinstance(m, dict) for m in messages)
        require("messages", valid, "a list of one or more messages")
        require(
            "messages",
            all(isinstance(m.get("role"), str) for m in body["messages"]),
            "a list in which each has a `role`",
        )
    else:
        prompt = body.get("prompt")
        valid = isinstance(prompt, str) or (isinstance(prompt, list) and bool(prompt))
        require("prompt", valid or "prompt_embeds" in body, "a string, or a list of strings or token ids")
    n = body.get("n")
    require("n", n is None or (type(n) is int and 1 <= n <= MAX_CHOICES), f"from 1 to {MAX_CHOICES}")
    penalties = ("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty")
    for name in ("temperature", "top_p", "top_k", "min_p", "seed", *penalties):
        value = body.get(name)
        require(
            name,
            value is None or type(value) is int or (type(value) is float and math.isfinite(value)),
            "a number",
        )
    stop = body.get("stop")
    valid = isinstance(stop, str | None) or (isinstance(stop, list) and all(isinstance(s, str) for s in stop))
    require("stop", valid, "a string or a list of strings")
    require("stream_options", isinstance(body.get("stream_options"), dict | None), "an object")
