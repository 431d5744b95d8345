"""A failure in the form that each dialect's clients read."""

from collections.abc import Sequence
from typing import Any

from engine.pipeline.apis.responses_reply import blank
from utils import errors, jsonio, sse
from utils.errors import StokerError
from utils.job import Shape
from utils.routes import RESPONSES, Dialect
from utils.settings import Settings

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def reply(dialect: Dialect, error: StokerError) -> tuple[int, dict[str, Any]]:
    """The HTTP status and body."""
    status = 404 if error.type == errors.InvalidRoute.type else error.status
    if dialect is Dialect.TGI:
        status, kind = _in_tgi(status, error.type)
        return status, {"error": error.message, "error_type": kind}
    if dialect is Dialect.ANTHROPIC:
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return status, {"type": "error", "error": {"type": kind, "message": error.message}}
    return status, {"error": {"param": None, **error.details(), "status": status, "code": error.type}}


def event(
    shape: Shape, error: StokerError, settings: Settings, sent: Sequence[Any] = ()
) -> str | dict[str, Any]:
    """The last output of a stream that broke. `sent` are its first and last outputs so far."""
    dialect = shape.dialect
    if dialect is Dialect.TGI:
        return sse.frame(reply(dialect, error)[1])
    if dialect is Dialect.VLLM:
        return jsonio.dumps({"error": error.details()}).decode() + settings.delimiter
    if dialect is Dialect.TOKENS:
        # Clients of this format always read `choices`. RunPod's SDK fails the job when it sees `error`.
        return {"choices": [{"tokens": []}], "error": jsonio.dumps(error.details()).decode()}
    if dialect is Dialect.ANTHROPIC:
        _, body = reply(dialect, error)
        return sse.frame({"type": "error", "error": error.details() | body["error"]}, "error")
    if shape.route == RESPONSES:
        return sse.frame(_failed_response(error, sent), "response.failed")
    return sse.frame({"error": error.details()})


def _failed_response(error: StokerError, sent: Sequence[Any]) -> dict[str, Any]:
    events = [event.data for output in sent if isinstance(output, str) for event in sse.decoded(output)]
    if not events or not all(isinstance(event, dict) for event in events):
        events = [{}]
    response = {
        **(events[0].get("response") or blank({})),
        "status": "failed",
        "error": {"code": _response_code(error), **error.details()},
    }
    return {
        "type": "response.failed",
        "sequence_number": events[-1].get("sequence_number", -1) + 1,
        "response": response,
    }


def _response_code(error: StokerError) -> str:
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status < 500 else "server_error"


def _in_tgi(status: int, kind: str) -> tuple[int, str]:
    """TGI's status and `error_type` for Stoker's."""
    if kind == errors.IncompleteStream.type:
        return 500, "incomplete_generation"
    if status == 424 or (status == 500 and kind == errors.EngineError.type):
        return 424, "generation"
    if status == 429:
        return status, "overloaded"
    if status in (401, 403):
        return status, kind
    if status == 400:
        return 422, "validation"
    if status < 500:
        return status, "validation"
    return status, "generation"
