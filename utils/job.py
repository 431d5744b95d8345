"""Reads a job's input: `Shape` for the entry points, and `JobInput`, which validates, for handlers."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from utils import jsonio, prompts, redaction
from utils.errors import InvalidRequest, Unsupported, first_mistake
from utils.routes import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    GENERATE_STREAM,
    MODELS,
    ONE_MODEL,
    OTHER,
    ROUTES,
    TGI_ROUTES,
    Dialect,
    Route,
)
from utils.settings import Settings
from utils.spelling import Spelling

_YES = ("1", "on", "t", "true", "y", "yes")  # the texts that pydantic reads as true
_INPUT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt"}


class Shape:
    """A job's route, body, dialect and stream flag. Reading never fails, so that an error finds its form."""

    def __init__(self, job_input: Any, settings: Settings | None = None) -> None:
        self.fields = job_input if isinstance(job_input, dict) else {}
        self.body = _first_given(self.fields, "openai_input", "body")
        self.route = _route_of(self.fields)

        inner = self.body if self.route else self.fields.get("sampling_params")
        self.inner_stream = inner.get("stream") if isinstance(inner, dict) else None
        flag = self.fields.get("stream") if self.inner_stream is None else self.inner_stream
        self.asks_for_stream = _is_yes(flag)

        self.traits = _traits_of(self.route, settings)
        self.dialect = self._dialect(settings)
        self.stream = self._answer_is_a_stream()

        self.max_batch_size: int | None = None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            self.max_batch_size = int(self.fields.get("max_batch_size") or 0) or None

    def _dialect(self, settings: Settings | None) -> Dialect:
        if settings and settings.output_format == "tokens" and not (self.route or self.body):
            return Dialect.TOKENS
        if self.traits.dialect is Dialect.TGI and self.route == GENERATE and _is_legacy_vllm(self.body):
            return Dialect.VLLM
        return self.traits.dialect

    def _answer_is_a_stream(self) -> bool:
        if self.dialect is Dialect.TGI and self.route == GENERATE_STREAM:
            return True
        return self.asks_for_stream and (self.traits.streams or self.dialect is Dialect.VLLM)

    @property
    def counts_as(self) -> str:
        """The route, or the one that a `prompt` or `messages` job goes to; empty for any other job."""
        if self.route.startswith(ONE_MODEL):
            return MODELS
        given = _first_given(self.fields, "messages", "prompt")
        if self.route or given is None:
            return self.route
        is_chat = _is_messages(given) or _is_yes(self.fields.get("apply_chat_template"))
        return CHAT if is_chat else COMPLETIONS

    @property
    def model(self) -> object:
        """What the job gives as its `model`, which a handler may still change."""
        body = self.body if isinstance(self.body, dict) else {}
        return body.get("model") or self.fields.get("model")

    @property
    def user(self) -> str | None:
        """Who the body says is calling, in OpenAI's words or Anthropic's."""
        body = self.body if isinstance(self.body, dict) else {}
        metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
        named = (
            body.get("user"),
            body.get("safety_identifier"),
            metadata.get("user_id"),
            self.fields.get("user"),
        )
        return next((str(name) for name in named if isinstance(name, str | int)), None)


def _first_given(fields: dict[str, Any], preferred: str, other: str) -> Any:
    return fields.get(other) if fields.get(preferred) is None else fields[preferred]


def _route_of(fields: dict[str, Any]) -> str:
    named = fields.get("openai_route") or fields.get("route")
    if named:
        return str(named)
    return CHAT if fields.get("openai_input") else ""


def _traits_of(route: str, settings: Settings | None) -> Route:
    if settings and route in TGI_ROUTES and route in settings.extra_routes:
        return OTHER  # listed there, it means the engine's own route of that name
    return ROUTES.get(route, OTHER)


def _is_yes(flag: Any) -> bool:
    return flag.lower() in _YES if isinstance(flag, str) else bool(flag)


def _is_legacy_vllm(body: Any) -> bool:
    return isinstance(body, dict) and "prompt" in body and "inputs" not in body


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) for m in value)


class _Fields(BaseModel):
    """The keys that Stoker reads itself. Any other key is a parameter for the engine."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    prompt: Any = None
    messages: Any = None
    stream: bool | None = None
    sampling_params: dict[str, Any] | None = None
    apply_chat_template: bool | None = None
    max_batch_size: int | None = Field(None, gt=0)
    openai_route: str | None = None
    openai_input: dict[str, Any] | None = None
    route: str | None = None
    body: dict[str, Any] | None = None
    method: Annotated[Literal["GET", "POST"], BeforeValidator(lambda v: str(v).upper())] | None = None
    # worker-vllm's batching knobs. Stoker batches by what arrived, so they are read and not passed on.
    min_batch_size: Any = None
    batch_size_growth_factor: Any = None
    use_openai_format: Any = None


# In another spelling these would go to the engine, which would ignore them.
_KEYS = Spelling(name for name in _Fields.model_fields if "_" in name)


class JobInput:
    """`JobInput(job["input"])`. A wrong input raises InvalidRequest, a ValueError that names the field.

    A job names a route (`openai_route`, `openai_input`, `method`) or gives the model's input directly
    (`llm_input`, `params`). A handler may change any attribute before it calls an engine.
    """

    def __init__(self, job: dict[str, Any]) -> None:
        fields = _validated(job)
        shape = Shape(job)
        self.llm_input: Any = fields.prompt if fields.messages is None else fields.messages
        self.params: dict[str, Any] = dict(fields.model_extra or {})
        for name, value in (fields.sampling_params or {}).items():
            self.params[name] = self.params.get(name) if value is None else value
        self.apply_chat_template = bool(fields.apply_chat_template)
        self.max_batch_size = fields.max_batch_size
        self.method = fields.method

        self.openai_route = shape.route or None
        self.openai_input: dict[str, Any] | None = copy.copy(shape.body)
        if self.openai_route is None and fields.body is not None and self.llm_input is None:
            raise InvalidRequest("`route` is missing: `body` needs a route to go to.", param="route")

        self._own_texts: list[str] = []  # that `add_system` has added
        self._move_input_to_body()
        self.params.pop("stream", None)
        if not isinstance(shape.inner_stream, bool | None):
            raise InvalidRequest("`stream` is not accepted: it must be true or false.", param="stream")
        self.stream = shape.asks_for_stream

        if self.apply_chat_template:
            self._make_prompt_a_turn()

    def _make_prompt_a_turn(self) -> None:
        if isinstance(self.llm_input, str):
            self.llm_input = [{"role": "user", "content": self.llm_input}]
        elif self.llm_input and not _is_messages(self.llm_input):
            message = "`apply_chat_template` needs one prompt as text, or a list of messages."
            raise InvalidRequest(message, param="apply_chat_template")

    def _move_input_to_body(self) -> None:
        """`sampling_params` fills in what a body lacks, so it too may hold the turns or the prompt."""
        name = _INPUT_FIELDS.get(self.openai_route or "")
        if name and name in self.params and self.openai_input and self.openai_input.get(name) is None:
            self.openai_input[name] = self.params.pop(name)

    @property
    def messages(self) -> list[dict[str, Any]] | None:
        """The turns of a chat, Messages or Responses job, to read or change in place; else None."""
        found = self.llm_input
        if self.openai_route:
            found = prompts.turns(self.openai_route, self.openai_input or {})
        return found if _is_messages(found) else None

    @property
    def text(self) -> str:
        """What the user said last: a turn's text, else the prompt, the input to embed or the query."""
        with self._as_route() as (route, body):
            return prompts.last_user_text(route, body)

    def add_system(self, text: str) -> None:
        """Put `text` in front of the system prompt, or of a prompt that has none."""
        with self._as_route() as (route, body):
            prompts.add_system(route, body, text)
        self._own_texts.append(text)

    def rewrite_user(self, change: Callable[[str], str]) -> None:
        """Pass all of the caller's text through `change`. A job that it cannot read is refused."""
        with self._as_route() as (route, body):
            if body and route not in ROUTES:
                raise Unsupported(f"This worker's handler cannot read requests to {route}.", param="route")
            walk = redaction.Walk(route, redaction.Change(change, self._own_texts))
            walk.rewrite(body)
            walk.rewrite(self.params)

    @contextlib.contextmanager
    def _as_route(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The route and body. A job with no route gets a temporary body, whose changes are copied back."""
        if self.openai_route:
            yield self.openai_route, self.openai_input or {}
            return
        route = CHAT if self.messages else COMPLETIONS
        name = _INPUT_FIELDS[route]
        body = {} if self.llm_input is None else {name: self.llm_input}
        yield route, body
        self.llm_input = body.get(name)


def _validated(job: Any) -> _Fields:
    if not isinstance(job, dict):
        raise InvalidRequest('`input` must be an object, such as {"prompt": "Hello"}.', param="input")
    if jsonio.too_deep(job):
        raise InvalidRequest(f"`input` is nested more than {jsonio.MAX_DEPTH} levels deep.", param="input")
    _KEYS.check(job)
    _check_llm_input("prompt", job.get("prompt"))
    _check_llm_input("messages", job.get("messages"))
    try:
        return _Fields.model_validate(job)
    except ValidationError as failure:
        place, reason = first_mistake(failure)
        name = place[0] if place else "input"
        raise InvalidRequest(f"`{name}` is not accepted: {reason}.", param=name) from None


def _check_llm_input(name: str, value: Any) -> None:
    """Text, or a list of messages. A `prompt` may also be several prompts, or token ids."""
    if value is None or isinstance(value, str):
        return
    if not isinstance(value, list) or not value:
        message = f"`{name}` is not accepted: it must be a string or a list of messages."
        raise InvalidRequest(message, param=name)
    holds_messages = name == "messages" or isinstance(value[0], dict)
    for index, item in enumerate(value):
        if not isinstance(item, dict if holds_messages else str | int | list):
            rule = "an object with a `role`" if holds_messages else "a string or token ids"
            raise InvalidRequest(f"`{name}[{index}]` is not accepted: it must be {rule}.", param=name)
