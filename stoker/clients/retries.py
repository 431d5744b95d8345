"""Trying again: later after a transient failure, and with fewer tokens after a context overflow."""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from stoker.clients.errors import RequestFailed

T = TypeVar("T")

FIRST_DELAY_S = 0.5
MAX_DELAY_S = 60.0
STEP_TOKENS = 100
MAX_LOWERINGS = 10

# The words of llama.cpp, vLLM, TGI and OpenAI for a request that does not fit.
_OVERFLOW = re.compile(
    r"maximum context length|context_length_exceeded|exceed_context_size|available context size"
    r"|max_new_tokens` must be <=|`inputs` must have less than|greater than max_model_len"
    r"|max_(completion_)?tokens'? is too large"
)
_LIMIT = re.compile(
    r"(?:maximum context length is |context size \(|must be <= |max_model_len=(?:max_total_tokens=)?"
    r"|supports at most )(\d+)"
)
_PROMPT = re.compile(
    r"(\d+) (?:in the (?:prompt|messages)|in your prompt|input tokens|`inputs` tokens)"
    r"|(?:prompt has |resulted in |request \()(\d+) tokens"
)
_PROMPT_TOO_LONG = re.compile(r"the prompt is longer|`inputs` must have less than")
_CAPS_THE_ANSWER = re.compile(r"(?<!\+ )`max_new_tokens` must be <=|supports at most")


async def with_retries(
    attempt: Callable[[], Awaitable[T]], retries: int, was_reached: Callable[[], bool] = lambda: True
) -> T:
    """Retry transient failures with back-off and jitter.

    A server that has never answered is more likely a wrong URL than a restart, so it gets only two retries.
    """
    tried = 0
    while True:
        try:
            return await attempt()
        except RequestFailed as failure:
            most = retries if was_reached() else min(retries, 2)
            # A gateway may report an overflow as a 500, but it would overflow again.
            if not failure.is_transient or is_overflow(failure) or tried >= most:
                raise
            back_off_s = FIRST_DELAY_S * 2**tried * random.uniform(0.75, 1.25)
            delay_s = max(back_off_s, failure.retry_after_s or 0)
        tried += 1
        await asyncio.sleep(min(delay_s, MAX_DELAY_S))


def is_overflow(failure: RequestFailed) -> bool:
    return bool(_OVERFLOW.search(f"{failure.type} {failure.message}"))


def lowered(failure: RequestFailed, max_tokens: int | None) -> int | None:
    """The `max_tokens` to try after this failure, or None if no lower one would help."""
    if not is_overflow(failure) or _PROMPT_TOO_LONG.search(failure.message):
        return None
    lower = _next_limit(failure.message, max_tokens)
    return lower if lower is not None and lower > 0 else None


def _next_limit(message: str, max_tokens: int | None) -> int | None:
    """What the error says fits; if it does not say exactly, at least a step less than before."""
    limit = _LIMIT.search(message)
    if not limit:
        return None if max_tokens is None else max_tokens - STEP_TOKENS
    room = int(limit[1])
    prompt = _PROMPT.search(message)
    if prompt:
        room -= int(prompt[1] or prompt[2])
        # vLLM stops counting at the first token too many and says "at least": the room may be far less.
        is_exact = "at least" not in message
    else:
        is_exact = bool(_CAPS_THE_ANSWER.search(message))
    if max_tokens is None:
        return room if is_exact else None
    if is_exact and room < max_tokens:
        return room
    if not prompt:
        room -= STEP_TOKENS  # for the prompt, whose length the error does not give
    return min(room, max_tokens - STEP_TOKENS)
