"""Reads the error out of an engine's reply, whichever engine sent it."""

import re
from typing import Any

from utils.errors import ContextOverflow, EngineError, InvalidRequest, Overloaded, StokerError

_MAX_MESSAGE_CHARS = 4000
_OVERFLOWS = (
    # llama.cpp
    r"\((?P<prompt>\d+) tokens\) (exceeds|is larger than) the \w+ context size \((?P<limit>\d+) tokens\)",
    r"input \((?P<prompt>\d+) tokens\) is too large.{0,80}batch size: (?P<limit>\d+)",
    # TGI
    r"must be <= (?P<limit>\d+)\. Given: (?P<prompt>\d+) `inputs` tokens and (?P<output>\d+) `max_new",
    r"`inputs` must have less than (?P<limit>\d+) tokens\. Given: (?P<prompt>\d+)",
    # vLLM and OpenAI. "At least N" is where the engine stopped counting, so it only proves an overflow.
    r"maximum context length is (?P<limit>\d+) tokens.{0,80}"
    r"\((?P<prompt>\d+) in [a-z ]+[,;] (?P<output>\d+) ",
    r"max_\w*tokens=(?P<output>\d+) ?cannot be greater than max_model_len=(max_total_tokens=)?(?P<limit>\d+)",
)


def error_from(status: int, body: Any) -> StokerError:
    """`status` is the HTTP status: 200 for an error inside a stream, which may carry its own."""
    fields = body if isinstance(body, dict) else {"message": body}
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]
    said = fields.get("message") or fields.get("error") or fields.get("detail")
    message = str(said or f"The engine answered with status {status}.").strip()[:_MAX_MESSAGE_CHARS]
    if status < 300:
        own = fields.get("code") or fields.get("status") or fields.get("http_status_code")
        status = own if isinstance(own, int) and 400 <= own <= 599 else 500

    if overflow := _overflow(message):
        return overflow
    if status < 400:
        return EngineError(
            f"The engine answered with a redirect ({status}), which is never followed.", status=502
        )
    if status == 429:
        return Overloaded(message)
    if status < 500:
        param = fields.get("param")
        return InvalidRequest(message, status=status, param=param if isinstance(param, str) else None)
    return EngineError(message, status=status)


def _overflow(message: str) -> ContextOverflow | None:
    for pattern in _OVERFLOWS:
        if found := re.search(pattern, message):
            numbers = {name: int(value) for name, value in found.groupdict().items()}
            return ContextOverflow.of(numbers["limit"], numbers.get("prompt"), numbers.get("output"))
    return ContextOverflow(message) if "maximum context length" in message else None
