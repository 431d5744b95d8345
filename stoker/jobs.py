"""Calls the handler for any platform: outputs come out framed, and every failure as a StokerError."""

import contextlib
import importlib
import inspect
import logging
import traceback
from collections.abc import AsyncGenerator, Callable
from typing import Any

from engine.calls.request import MESSAGES, RESPONSES
from stoker.dialects import errors as dialect_errors
from stoker.dialects import spoken
from utils import errors, jsonio, scope, sse
from utils.errors import HandlerError, InvalidRoute, StokerError

log = logging.getLogger("stoker.jobs")

Job = dict[str, Any]
Handler = Callable[[Job], Any]

_TRANSLATORS = {spoken.Dialect.TGI: "tgi", spoken.Dialect.VLLM: "vllm", spoken.Dialect.TOKENS: "tokens"}

# Stoker words these itself. Any other message comes from an engine or a handler, and may quote the prompt.
_SAFE_TO_LOG = {
    kind.type
    for kind in (
        errors.EngineUnavailable,
        errors.EngineTimeout,
        errors.IncompleteStream,
        errors.TooLarge,
        errors.Unsupported,
        errors.DeliveryError,
    )
}


async def answer(
    handler: Handler, job: Job, *, log_content: bool = False, job_trace: scope.Trace | None = None
) -> AsyncGenerator[Any, None]:
    """What the handler yields for the job, which gets one line in the log however it ends."""
    job_trace = job_trace or scope.Trace()
    scope.current.set(job_trace)
    name, outcome, level = job.get("id"), "cancelled", logging.INFO
    if log_content:
        log.info("job %s input: %r", name, job.get("input"))
    try:
        async with contextlib.aclosing(outputs(handler, job)) as items:
            async for item in items:
                if log_content:
                    log.info("job %s output: %r", name, item)
                yield item
        outcome = "completed"
    except StokerError as error:
        cause = error.message if log_content or error.type in _SAFE_TO_LOG else error.param
        outcome = f"failed ({error.status} {error.type}{f': {cause}' if cause else ''})"
        level = logging.WARNING
        raise
    finally:
        log.log(level, "job %s %s: %s", name, outcome, job_trace.summary())


def outputs(handler: Handler, job: Job) -> AsyncGenerator[Any, None]:
    """The job's outputs in its own dialect. The handler itself only ever speaks the engine's."""
    module = _TRANSLATORS.get(spoken.dialect_of(_fields(job)))
    if module is None or not isinstance(job.get("input"), dict):
        return _run(handler, job)
    translate = importlib.import_module(f"stoker.dialects.{module}").answer

    def call(fields: dict[str, Any]) -> AsyncGenerator[Any, None]:
        return _run(handler, {**job, "input": fields})

    return _run(lambda _: translate(call, job["input"]), job)


async def _run(handler: Handler, job: Job) -> AsyncGenerator[Any, None]:
    """Run the handler. An error that it yields is raised, and the end marker gets its blank line."""
    try:
        called = handler({"input": None, **job})
        async with contextlib.aclosing(called if inspect.isasyncgen(called) else _adapted(called)) as items:
            async for item in items:
                if isinstance(item, dict) and item.get("error"):
                    raise (
                        InvalidRoute(route_of(job))
                        if item == errors.INVALID_ROUTE
                        else StokerError.from_item(item)
                    )
                yield f"{item}\n\n" if item == sse.DONE else item
    except BaseException as error:
        # The handler's frames may hold an unfinished `generate()`, and with it a slot.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, StokerError) or not isinstance(error, Exception | SystemExit):
            raise
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.error("job %s: the handler raised %s at\n%s", job.get("id"), type(error).__name__, frames)
        raise HandlerError(f"The handler raised {type(error).__name__}: {error}"[:4000]) from error


async def _adapted(called: Any) -> AsyncGenerator[Any, None]:
    """The outputs of a handler that is not an async generator."""
    if inspect.isawaitable(called):
        called = await called
    for item in called if inspect.isgenerator(called) else [called]:
        yield item


def encoded(output: Any) -> bytes:
    try:
        return jsonio.dumps(output)
    except TypeError as error:
        raise HandlerError(f"The handler yielded a value that JSON cannot hold: {error}.") from None


def _fields(job: Job) -> dict[str, Any]:
    return job["input"] if isinstance(job.get("input"), dict) else {}


def route_of(job: Job) -> str:
    return spoken.route_of(_fields(job))


def asks_for_stream(job: Job) -> bool:
    return spoken.asks_for_stream(_fields(job))


def is_sse(output: Any) -> bool:
    return isinstance(output, str) and output.startswith(("data:", "event:")) and output.endswith("\n\n")


def max_batch_size(job: Job) -> int | None:
    """The job's cap on events per post. JobInput is what refuses a wrong one."""
    try:
        return int(_fields(job).get("max_batch_size") or 0) or None
    except (TypeError, ValueError, OverflowError):
        return None


def error_event(job: Job, error: StokerError) -> Any:
    """The output that tells a stream's reader of a failure, in the stream's own form."""
    named = route_of(job) in (MESSAGES, RESPONSES)
    return dialect_errors.event(spoken.dialect_of(_fields(job)), error, named=named)


def error_text(error: StokerError) -> str:
    """A failed job's `error`. RunPod drops one that is not a string."""
    return jsonio.dumps(error.details()).decode()
