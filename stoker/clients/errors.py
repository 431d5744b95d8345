"""What the clients raise, and how the many shapes of a server's error become one.

ClientError           a wrong option or file
    RequestFailed     one request did not get its answer
        Unanswered    the server replied, but with no answer (in answered.py)
"""

import ast
import re
from typing import Any

from stoker.clients import codec

MAX_MESSAGE_CHARS = 2000

UNREACHABLE = "unreachable"
CONNECTION_LOST = "connection_lost"
INCOMPLETE = "incomplete_stream"
INVALID_RESPONSE = "invalid_response"
TIMEOUT = "timeout"
JOB_LOST = "job_lost"
EMPTY_ANSWER = "empty_answer"

_TGI_STATUSES = {"validation": 422, "overloaded": 429, "generation": 424, "incomplete_generation": 500}


class ClientError(Exception):
    """The text is one sentence that names the cause."""


class BadRow(ValueError):
    """One row of an input cannot be used. The text finishes the sentence "Line 7 is skipped: ..."."""


class RequestFailed(ClientError):
    """`type` is the server's name for the failure, or one of this module's; `status` is HTTP's, if any."""

    def __init__(self, message: str, type: str = "error", status: int | None = None) -> None:
        # The message may be a server's, and is printed, so it must hold no control characters.
        self.message = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", message[:MAX_MESSAGE_CHARS]).strip()
        super().__init__(self.message)
        self.type = type
        self.status = status
        self.retry_after_s: float | None = None

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed a little later."""
        if self.status is None:
            return self.type in (UNREACHABLE, CONNECTION_LOST, INCOMPLETE, JOB_LOST)
        return self.status in (408, 429) or (self.status >= 500 and self.status != 501)

    @property
    def stops_everything(self) -> bool:
        """Whether no other request would fare better."""
        return self.type == UNREACHABLE or self.status in (401, 402)

    def details(self) -> dict[str, Any]:
        return {"message": self.message, "type": self.type, "status": self.status}


def is_error(event: Any) -> bool:
    return isinstance(event, dict) and (bool(event.get("error")) or event.get("object") == "error")


def from_server(error: Any, status: int | None = None) -> RequestFailed:
    """Read an error body, an error event or a failed job's `error`. A status inside it beats `status`."""
    fields: dict[str, Any] = {}
    for _ in range(4):  # a gateway wraps a job's error, which is text that holds the engine's
        error = _structured(error)
        if not isinstance(error, dict):
            break
        fields.update((key, value) for key, value in error.items() if value is not None)
        error = error.get("error") or error.get("message") or error.get("detail") or str(error)

    status = _status_in(fields) or status
    message = str(error).strip() or f"The server answered {status} with no reason."
    default_type = f"http_{status}" if status else "server_error"
    return RequestFailed(message, _type_in(fields) or default_type, status)


def _status_in(fields: dict[str, Any]) -> int | None:
    for key in ("status", "code", "http_status_code"):
        value = fields.get(key)
        if isinstance(value, int) and 400 <= value <= 599:
            return value
    return _TGI_STATUSES.get(str(fields.get("error_type")))


def _type_in(fields: dict[str, Any]) -> str | None:
    for key in ("code", "type", "error_type"):
        value = fields.get(key)
        if isinstance(value, str) and re.fullmatch(r"[\w.-]{1,80}", value):
            return value
    return None


def _structured(error: Any) -> Any:
    """The object that a text holds, if it holds one."""
    if not isinstance(error, str):
        return error
    # A gateway may put words of its own before a job's error.
    start = 0 if error.lstrip().startswith("{") else error.find('{"message"')
    if start < 0:
        return error
    try:
        return codec.loads(error[start:])
    except ValueError:
        try:  # RunPod's SDK reports a yielded error as its Python repr
            return ast.literal_eval(error[: 10 * MAX_MESSAGE_CHARS])
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return error
