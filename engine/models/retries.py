"""Tells the Hub's refusals from failures that may pass, and asks again after those. Runs in the child."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from engine.models.task_runner import log
from utils.errors import StartupError

MAX_RATE_LIMIT_WAIT_S = 900

_MAX_PAUSE_S = 60

T = TypeVar("T")


def is_ranged(response: Any, position: int) -> bool:
    """Whether the server has honoured a range that begins at `position`. An error status is raised."""
    if response.status_code >= 400:
        response.read()
        hf_raise_for_status(response)
    ranged: bool = response.status_code == 206
    if ranged and not response.headers.get("Content-Range", "").startswith(f"bytes {position}-"):
        raise ValueError("the server sent another range than was asked for")
    return ranged


def status_of(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def is_from_cdn(error: Exception) -> bool:
    """Whether the Hub had granted the request, and sent it on to a signed link."""
    response = getattr(error, "response", None)
    return bool(getattr(response, "history", None)) and "X-Error-Code" not in getattr(response, "headers", ())


def retrying(call: Callable[[], T], attempts: int, progress: Callable[[], int] = lambda: 0) -> T:
    """Call again after a failure of the network or the server; not after a refusal or a disk's error.

    `attempts` counts failures in a row with no `progress`. A rate limit that names its end is waited out.
    """
    failures = 0
    waited_s = 0
    while True:
        before = progress()
        try:
            return call()
        except Exception as error:
            if not _may_pass(error):
                raise
            asked_s = _asked_pause_s(error)
            if status_of(error) == 429 and asked_s and waited_s + asked_s <= MAX_RATE_LIMIT_WAIT_S:
                log.warning(
                    "The Hub limits the rate of requests; waiting %d s. HF_TOKEN raises the limit.", asked_s
                )
                waited_s += asked_s
                time.sleep(asked_s)
                continue
            failures = 0 if progress() > before else failures + 1
            if failures >= attempts or asked_s > MAX_RATE_LIMIT_WAIT_S - waited_s:
                raise
            time.sleep(min(asked_s, _MAX_PAUSE_S) or 0.125 * 2**failures)


def _may_pass(error: Exception) -> bool:
    is_local = isinstance(error, StartupError) or (isinstance(error, OSError) and error.errno)
    if is_local:
        return False
    status = status_of(error)
    if status == 403:  # from the CDN, this means that a signed link has expired
        return is_from_cdn(error)
    return not status or status >= 500 or status in (408, 429)


def _asked_pause_s(error: Exception) -> int:
    """By `Retry-After`, or after a 429 by the Hub's `RateLimit: "api";r=0;t=55`. 0 if there is neither."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    seconds = headers.get("Retry-After", "")
    if seconds.isdecimal():
        return int(seconds)
    resets = re.findall(r"\bt=(\d+)", headers.get("RateLimit", "")) if status_of(error) == 429 else []
    return min(map(int, resets)) + 1 if resets else 0
