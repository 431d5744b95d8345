"""What a handler's file may register beside `handler`: things to open once, and a record of each job."""

import asyncio
import contextlib
import dataclasses
import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from utils import aio
from utils.errors import ConfigError, HostError, StartupError

__all__ = ["JobRecord", "lifespan", "on_job_end"]

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("stoker.hooks")

CLOSE_TIMEOUT_S = 10


@dataclasses.dataclass(frozen=True)
class JobRecord:
    id: str
    route: str
    model: str | None  # the last that the job used
    outcome: str  # completed, cancelled or failed
    status: int
    error: str | None  # its type
    prompt_tokens: int
    completion_tokens: int
    tokens_by_model: dict[str, tuple[int, int]]
    estimated: bool  # a stream was cut before the engine counted its tokens, so its events were counted
    wait_s: float | None
    first_token_s: float | None
    total_s: float
    user: str | None
    headers: dict[str, str]  # over HTTP, by names in lower case, without keys and cookies
    caller: str | None = None  # the name of its key in API_KEYS
    request_id: str | None = None  # over HTTP, the reply's x-request-id


# By name, so that a file that is imported twice registers once.
_lifespans: dict[str, Callable[[], AsyncIterator[Any]]] = {}
_recorders: dict[str, Callable[[JobRecord], Any]] = {}
recording: list[Callable[[JobRecord], Any]] = []  # the recorders of the worker that runs now
_pending: set["asyncio.Future[Any]"] = set()


def lifespan(function: F) -> F:
    """Run an async generator up to its `yield` while the engine loads, and the rest when the worker stops."""
    if not inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} must be an `async def` with one `yield`, to be a lifespan")
    _lifespans[f"{function.__module__}.{function.__qualname__}"] = function
    return function


def on_job_end(function: F) -> F:
    """Call a function or coroutine function with each job's `JobRecord`, however the job ended."""
    _recorders[f"{function.__module__}.{getattr(function, '__qualname__', id(function))}"] = function
    return function


@contextlib.asynccontextmanager
async def running(open_timeout_s: float, applies: Callable[[Any], bool] = bool) -> AsyncIterator[None]:
    """Open the lifespans, and record jobs, with the registered functions that `applies` picks."""
    stack = contextlib.AsyncExitStack()
    try:
        for function in filter(applies, list(_lifespans.values())):
            await _open(function, stack, open_timeout_s)
        recording[:] = filter(applies, _recorders.values())
        yield
    finally:
        recording.clear()
        if _pending:
            await asyncio.wait(_pending, timeout=CLOSE_TIMEOUT_S)
        try:
            await aio.within(CLOSE_TIMEOUT_S, stack.aclose())
        except Exception as error:
            log_failure("Closing a lifespan", error)


async def _open(function: Any, stack: contextlib.AsyncExitStack, timeout_s: float) -> None:
    name = f"The handler's lifespan {function.__name__}"
    too_slow = HostError(f"{name} was not open in {timeout_s:g} s (STARTUP_TIMEOUT).")
    try:
        context = contextlib.asynccontextmanager(function)()
        await aio.within(timeout_s, stack.enter_async_context(context), lambda: too_slow)
    except StartupError:
        raise
    except (Exception, SystemExit) as error:
        log_failure(name, error)
        raise ConfigError(f"{name} raised {type(error).__name__}: {error}"[:4000]) from error


def job_ended(record: JobRecord) -> None:
    """A recorder that fails is logged, and fails no job."""

    async def finish(work: Any) -> None:
        try:
            await work
        except Exception as error:
            log_failure(f"job {record.id}: on_job_end", error)

    for recorder in recording:
        try:
            work = recorder(record)
            if inspect.isawaitable(work):
                task = asyncio.ensure_future(finish(work))
                _pending.add(task)
                task.add_done_callback(_pending.discard)
        except Exception as error:
            log_failure(f"job {record.id}: on_job_end", error)


def log_failure(what: str, error: BaseException) -> None:
    """Log the type and the traceback, but not the message, which may quote a job."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("%s raised %s at\n%s", what, type(error).__name__, frames)
