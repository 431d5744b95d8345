"""What every entry point calls: a job goes in, the handler's outputs come out, and one line is logged."""

import contextlib
import importlib
import inspect
import logging
import os
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from engine.engines import Engines
from stoker import hooks
from stoker.dialects import errors as dialect_errors
from stoker.lifecycle import LOCAL_CALLER_FIELD, LOCAL_QUEUE_VARIABLE
from utils import errors, jsonio, scope, sse
from utils.errors import HandlerError, InvalidRequest, InvalidRoute, StokerError
from utils.job import Shape
from utils.routes import Dialect
from utils.scope import HUNG_UP, Scope

log = logging.getLogger("stoker.jobs")

Handler = Callable[[dict[str, Any]], Any]

_TRANSLATORS = {Dialect.TGI: "tgi.routes", Dialect.VLLM: "vllm", Dialect.TOKENS: "tokens"}

_NOT_LOGGED = ("user", "headers")
_SSE_DIALECTS = (Dialect.OPENAI, Dialect.ANTHROPIC)

# Stoker words these itself. Any other message comes from an engine or a handler, and may quote the prompt.
_SAFE_TO_LOG = (
    errors.EngineUnavailable,
    errors.EngineTimeout,
    errors.IncompleteStream,
    errors.TooLarge,
    errors.Unsupported,
    errors.DeliveryError,
)


class Job:
    """`raw` is what the handler gets: `id`, `input`, perhaps `headers`. Deliver it inside `with job`."""

    def __init__(self, raw: dict[str, Any], engines: Engines, job_scope: Scope | None = None) -> None:
        self.raw = raw
        self.engines = engines
        self.scope = job_scope or Scope()
        if LOCAL_CALLER_FIELD in raw and LOCAL_QUEUE_VARIABLE in os.environ:  # no other queue vouches for it
            self.scope.caller = raw.pop(LOCAL_CALLER_FIELD)
        self.id = str(raw.get("id"))
        self.shape = Shape(raw.get("input"), engines.settings)
        self._log_content = engines.settings.log_content
        self._first_output = None
        self._last_output = None

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        self.end(error)

    def end(self, cause: BaseException | None) -> None:
        """Record and log the outcome, once. `cause` is what kept the answer from its caller."""
        if self.scope.status:
            return
        if isinstance(cause, Exception) and not isinstance(cause, StokerError | ConnectionError):
            cause = StokerError(f"Stoker raised {type(cause).__name__}.")
        if isinstance(cause, StokerError):
            self.scope.status = cause.status
            self.scope.error = cause
        else:
            self.scope.status = HUNG_UP if cause else 200
        record = self.record() if hooks.recording or self.engines.settings.log_format == "json" else None
        self._log_outcome(record)
        if record:
            hooks.job_ended(record)

    @property
    def _outcome(self) -> str:
        if self.scope.error:
            return "failed"
        return "cancelled" if self.scope.status == HUNG_UP else "completed"

    def _log_outcome(self, record: hooks.JobRecord | None) -> None:
        outcome = self._outcome
        error = self.scope.error
        if error:
            may_quote = self._log_content or isinstance(error, _SAFE_TO_LOG)
            detail = error.message if may_quote else error.param
            outcome += (
                f" ({error.status} {error.type}: {detail})" if detail else f" ({error.status} {error.type})"
            )
        fields = (
            {name: value for name, value in vars(record).items() if name not in _NOT_LOGGED} if record else {}
        )
        level = logging.WARNING if error else logging.INFO
        log.log(level, "job %s %s: %s", self.id, outcome, self.scope.summary(), extra={"fields": fields})

    def record(self) -> hooks.JobRecord:
        scope = self.scope

        def since_received(moment: float | None) -> float | None:
            return None if moment is None else round(moment - scope.received, 4)

        return hooks.JobRecord(
            id=self.id,
            route=self.shape.counts_as[:100],
            model=next(reversed(scope.by_model), None),
            outcome=self._outcome,
            status=scope.status or 0,
            error=scope.error.type if scope.error else None,
            prompt_tokens=scope.prompt_tokens,
            completion_tokens=scope.completion_tokens,
            tokens_by_model=dict(scope.by_model),
            estimated=scope.estimated,
            wait_s=since_received(scope.sent),
            first_token_s=since_received(scope.first_token),
            total_s=since_received(time.perf_counter()) or 0,
            user=self.shape.user,
            headers=self.raw.get("headers") or {},
            caller=scope.caller,
            request_id=scope.request_id,
        )

    def abandon(self) -> None:
        """Stop the handler if it still runs. A job that has not ended counts as cancelled."""
        self.scope.tripwire.trip(errors.EngineUnavailable("The job was stopped."))
        self.end(ConnectionResetError())

    async def outputs(self, handler: Handler) -> AsyncGenerator[Any, None]:
        """The outputs in the job's own dialect, or a StokerError. Afterwards the job holds no slot."""
        scope.current.set(self.scope)
        if self._log_content:
            log.info("job %s input: %r", self.id, self.raw.get("input"))
        shape = self.shape
        needs_frames = shape.stream and shape.route and shape.dialect in _SSE_DIALECTS
        try:
            if isinstance(self.raw.get("input"), StokerError):  # the entry point has refused the input
                raise self.raw["input"]
            self._check_route()
            await self.engines.prepared()
            async with contextlib.aclosing(self._in_dialect(handler)) as outputs:
                async for output in outputs:
                    if needs_frames and not isinstance(output, str):
                        output = self._as_event(output)
                    if self._log_content:
                        log.info("job %s output: %r", self.id, output)
                    self._first_output = self._first_output or output
                    self._last_output = output
                    yield output
        finally:
            await self.scope.stop_calls()

    def _check_route(self) -> None:
        allowed = self.engines.settings.allowed_routes
        route = self.shape.counts_as if allowed else None
        if route and route not in allowed:
            message = f"The route {route[:100]!r} is closed. ALLOWED_ROUTES has {', '.join(allowed)}."
            raise InvalidRequest(message, param="route", type=InvalidRoute.type)

    def _as_event(self, output: Any) -> str:
        """RunPod's gateway joins a stream's outputs as they are, so a value must be framed here."""
        name = output.get("type") if isinstance(output, dict) and self.shape.traits.last_events else None
        head = f"event: {name}\n" if isinstance(name, str) and name.isprintable() else ""
        return f"{head}data: {encoded(output).decode()}\n\n"

    def error_event(self, error: StokerError) -> Any:
        """The output that tells a stream's reader of a failure, in the stream's own form."""
        outputs = (self._first_output, self._last_output)
        return dialect_errors.event(self.shape, error, self.engines.settings, outputs)

    def _in_dialect(self, handler: Handler) -> AsyncGenerator[Any, None]:
        """The handler itself only ever speaks the engine's dialect."""
        module = _TRANSLATORS.get(self.shape.dialect)
        if module is None or not isinstance(self.raw.get("input"), dict):
            return self._run(handler, self.raw)
        translate = importlib.import_module(f"stoker.dialects.{module}").translate

        def call(fields: dict[str, Any]) -> AsyncGenerator[Any, None]:
            return self._run(handler, {**self.raw, "input": fields})

        return self._run(lambda _: translate(self, call), self.raw)

    async def _run(self, handler: Handler, raw: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Run the handler. An error that it yields is raised, and the end marker gets its blank line."""
        try:
            called = handler({"input": None, **raw})
            items = called if inspect.isasyncgen(called) else _adapted(called)
            async with contextlib.aclosing(items):
                async for item in items:
                    if isinstance(item, dict) and item.get("error"):
                        is_route = item == errors.INVALID_ROUTE
                        raise InvalidRoute(self.shape.route) if is_route else StokerError.from_item(item)
                    yield f"{item}\n\n" if item == sse.DONE else item
        except StokerError:
            raise
        except (Exception, SystemExit) as error:
            hooks.log_failure(f"job {self.id}: the handler", error)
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


def error_text(error: StokerError) -> str:
    """A failed job's `error`. RunPod drops one that is not a string."""
    return jsonio.dumps(error.details()).decode()
