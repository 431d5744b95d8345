"""Every failure that Stoker reports, each with an HTTP status and a stable type.

StokerError
    InvalidRequest        the caller can fix it
        ContextOverflow
        Unsupported
        BreaksEngine
        InvalidRoute
        ModelNotFound
        TooLarge
    Unauthorized
    Overloaded
    EngineError           the engine failed the request
        IncompleteStream
        EngineUnavailable
            EngineDied
        EngineTimeout
    HandlerError          the user's handler raised, or yielded what JSON cannot hold
    DeliveryError         the queue did not take the answer
    StartupError          a waiting job fails with it, unless it is a FaultyHost
        ConfigError       every worker would fail this way
            OutOfMemory
            BadProjector
            NoSuchAdapter
        HostError         this machine may be at fault
            FaultyHost    there is evidence against this machine, so another may do better
"""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from utils.routes import advice_on

INVALID_ROUTE = {"error": "invalid route"}


class ErrorItem(dict[str, Any]):
    """An error as `generate()` yields it. It carries the original past the handler."""

    error: "StokerError"


class StokerError(Exception):
    status = 500
    type = "internal_error"

    def __init__(
        self, message: str, *, param: str | None = None, status: int | None = None, type: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status or self.status
        self.type = type or self.type

    def details(self) -> dict[str, Any]:
        """The object in a failed job's `error`, in an error event and in an HTTP error body."""
        param = {"param": self.param} if self.param else {}
        return {"message": self.message, "type": self.type, "status": self.status, **param}

    def as_item(self) -> ErrorItem:
        details = self.details()
        plain = {"error": details.pop("message"), **details}
        item = ErrorItem(INVALID_ROUTE if isinstance(self, InvalidRoute) else plain)
        item.error = self
        return item

    @staticmethod
    def from_item(item: Mapping[str, Any]) -> "StokerError":
        """Read an error that a handler yielded. One with no status is the caller's fault."""
        if isinstance(item, ErrorItem) and item == item.error.as_item():  # the handler has not changed it
            return item.error
        error = item["error"]
        fields = error if isinstance(error, Mapping) else {**item, "message": error}
        status = fields.get("status")
        kind = fields.get("type")
        param = fields.get("param")
        if not isinstance(status, int) or not 400 <= status <= 599:
            status = InvalidRequest.status
        if not isinstance(kind, str):
            kind = InvalidRequest.type if status < 500 else HandlerError.type
        message = str(fields.get("message") or error)
        return StokerError(message, status=status, type=kind, param=param if isinstance(param, str) else None)


class InvalidRequest(StokerError, ValueError):
    status = 400
    type = "invalid_request_error"


class ContextOverflow(InvalidRequest):
    type = "context_length_exceeded"
    limit: int | None = None  # in tokens, where that is known
    prompt_tokens: int | None = None

    @property
    def room(self) -> int | None:
        """The tokens that would have fitted after the prompt."""
        return None if self.limit is None or self.prompt_tokens is None else self.limit - self.prompt_tokens

    @classmethod
    def of(cls, limit: int, prompt_tokens: int | None, max_tokens: int | None = None) -> "ContextOverflow":
        """Worded as OpenAI words it, because clients search for the phrase and read the numbers."""
        message = f"This model's maximum context length is {limit} tokens. However, "
        if prompt_tokens is None:
            message += f"you requested {max_tokens} output tokens." if max_tokens else "the prompt is longer."
        elif max_tokens and prompt_tokens < limit:
            message += (
                f"you requested {prompt_tokens + max_tokens} tokens "
                f"({prompt_tokens} in the prompt, {max_tokens} in the completion)."
            )
        else:
            message += f"your prompt has {prompt_tokens} tokens."
        error = cls(f"{message} {cls.advice(limit, prompt_tokens)}")
        error.limit = limit
        error.prompt_tokens = prompt_tokens
        return error

    @classmethod
    def advice(cls, limit: int, prompt_tokens: int | None) -> str:
        """With the words by which LangChain and Claude Code know that they must shorten a conversation."""
        too_long = f"; prompt is too long: {prompt_tokens} tokens > {limit} maximum" if prompt_tokens else ""
        return f"Shorten the request, or raise MAX_MODEL_LEN if you have set it ({cls.type}{too_long})."


class Unsupported(InvalidRequest):
    type = "unsupported_parameter"


class TemplateRefusal(InvalidRequest):
    """The model's chat template will not take the conversation as it stands."""


class ToolSchemaRefusal(InvalidRequest):
    """The engine cannot read or compile a tool's schema as it stands."""


class BreaksEngine(InvalidRequest):
    type = "breaks_engine"


class InvalidRoute(InvalidRequest):
    type = "invalid_route"

    def __init__(self, route: str) -> None:
        super().__init__(f"invalid route {route[:100]!r}. {advice_on(route)}", param="route")


class ModelNotFound(InvalidRequest):
    status = 404
    type = "model_not_found"


class TooLarge(InvalidRequest):
    status = 413
    type = "too_large"


class Unauthorized(StokerError):
    status = 401
    type = "authentication_error"


class Overloaded(StokerError):
    status = 429
    type = "overloaded"


class EngineError(StokerError):
    status = 500
    type = "engine_error"


class IncompleteStream(EngineError):
    status = 502
    type = "incomplete_stream"


class EngineUnavailable(EngineError):
    status = 503
    type = "engine_unavailable"


class EngineDied(EngineUnavailable):
    """The server says that the process which runs the model is gone."""


class EngineTimeout(EngineError):
    status = 503
    type = "engine_timeout"


class HandlerError(StokerError):
    status = 500
    type = "handler_error"


class DeliveryError(StokerError):
    status = 502
    type = "delivery_error"


class StartupError(StokerError):
    pass


class ConfigError(StartupError):
    status = 500
    type = "configuration_error"


class OutOfMemory(ConfigError):
    pass


class BadProjector(ConfigError):
    pass


class NoSuchAdapter(ConfigError):
    """There is nothing of that name, or it is not an adapter."""


class HostError(StartupError):
    status = 503
    type = "host_error"


class FaultyHost(HostError):
    pass


def first_mistake(failure: ValidationError) -> tuple[list[str], str]:
    """The path to the first field that pydantic refused, and its reason as part of a sentence."""
    error = failure.errors(include_input=False)[0]
    reason = error["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    return [str(step) for step in error["loc"]], reason
