"""Trying again: later after a passing failure, and with fewer tokens after a context overflow."""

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
_PROMPT_ALONE = re.compile(r"the prompt is longer|`inputs` must have less than")
_NAMES_THE_CAP = re.compile(r"(?<!\+ )`max_new_tokens` must be <=|supports at most")


async def with_retries(
    attempt: Callable[[], Awaitable[T]], retries: int, patient: Callable[[], bool] = lambda: True
) -> T:
    """Retry passing failures with back-off and jitter. While not `patient()`, retry only twice."""
    tried = 0
    while True:
        try:
            return await attempt()
        except RequestFailed as failure:
            most = retries if patient() else min(retries, 2)
            # A gateway may report an overflow as a 500, and waiting does not cure one.
            if not failure.passing or is_overflow(failure) or tried >= most:
                raise
            delay_s = max(FIRST_DELAY_S * 2**tried * random.uniform(0.75, 1.25), failure.retry_after_s or 0)
        tried += 1
        await asyncio.sleep(min(delay_s, MAX_DELAY_S))


def is_overflow(failure: RequestFailed) -> bool:
    return bool(_OVERFLOW.search(f"{failure.type} {failure.message}"))


def lowered(failure: RequestFailed, max_tokens: int | None) -> int | None:
    """The `max_tokens` to try after this failure, or None if no lower one would help."""
    message = failure.message
    if not is_overflow(failure) or _PROMPT_ALONE.search(message):
        return None
    ceilings = [] if max_tokens is None else [max_tokens - STEP_TOKENS]
    if limit := _LIMIT.search(message):
        prompt = _PROMPT.search(message)
        room = int(limit[1]) - (int(prompt[1] or prompt[2]) if prompt else 0)
        # vLLM stops counting at the first token too many and says "at least": the room may be far less.
        exact = "at least" not in message if prompt else _NAMES_THE_CAP.search(message)
        if exact and (max_tokens is None or room < max_tokens):
            ceilings = [room]
        elif max_tokens is not None:
            ceilings.append(room if prompt or room >= max_tokens else room - STEP_TOKENS)
    return min(ceilings) if ceilings and min(ceilings) > 0 else None
