"""HTTP to one engine: JSON and event streams in, Stoker's errors out."""

import contextlib
import errno
import math
import os
import re
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from engine.calls.errors import error_from
from utils import aio, jsonio, sse
from utils.aio import Watchdog
from utils.errors import (
    ConfigError,
    EngineError,
    EngineTimeout,
    EngineUnavailable,
    InvalidRequest,
    Overloaded,
    StokerError,
    TooLarge,
)
from utils.settings import Settings
from utils.sse import Event, Events

if TYPE_CHECKING:
    import aiohttp

NOT_IMPLEMENTED = 501  # how a minimal server says that it has no such route
MAX_REPLY_BYTES = 256_000_000
# llama.cpp and vLLM close an idle connection after 5 s; letting go first avoids racing them.
_KEEP_ALIVE_S = 3
_AT_ONCE_S = 0.2  # if a reused connection fails later than this, the engine may have read the request
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)  # of the worker, not the engine
_WITHOUT_THE_MODEL = re.compile(r"tokeni[sz]e|count_tokens|apply-template|/(models|props|info|version|show)$")
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_COMMENTS = re.compile(rb"(?::[^\r\n]*[\r\n]+)+")


_reused_at: ContextVar[float] = ContextVar("reused_at")  # when this task took a kept connection


def runs_model(path: str) -> bool:
    """A server answers the other routes at once, even while its model is busy or stuck."""
    return not _WITHOUT_THE_MODEL.search(path)


class Client:
    """Belongs to one event loop. It follows no redirect and no proxy, so it reaches one host only."""

    def __init__(self, url: str, api_key: str | None, settings: Settings) -> None:
        self.url = url
        self.api_key = api_key
        self.settings = settings
        self.on_trouble: Callable[[StokerError], object] = lambda error: None
        self.reads = 0  # rises whenever a request makes progress
        self._session: aiohttp.ClientSession | None = None
        self._closer: AsyncGenerator[None, None] | None = None
        self._watchdogs: set[Watchdog] = set()

    async def probe(self, path: str, body: Any = None, timeout_s: float = 10) -> tuple[int, Any]:
        """Status and JSON (or None) of a call of Stoker's own. Status 0 means that nothing answered.

        Raises Overloaded if the worker itself lacks what a connection takes.
        """
        try:
            with self._watch(timeout_s, "", report=False) as watchdog, watchdog:
                async with await self._open(path, body, reuse=False) as response:
                    raw = await response.read()
        except EngineError:
            return 0, None
        try:
            return response.status, jsonio.loads(raw)
        except ValueError:
            return response.status, None

    async def facts(self, path: str) -> dict[str, Any]:
        """What the engine reports about itself at `path`; nothing if it has no such route."""
        status, reply = await self.probe(path)
        self.check_key(status)
        if status in (0, 429, 502, 503, 504):
            raise EngineUnavailable(f"The engine at {self.url} did not answer {path}.")
        return reply if isinstance(reply, dict) else {}

    async def command(self, path: str, body: Any) -> None:
        """A call of Stoker's own that changes the engine, and whose reply matters only if it is an error."""
        with self._watch(self.settings.stall_timeout, "STALL_TIMEOUT") as watchdog, watchdog:
            async with await self._open(path, body, reuse=False) as response:
                raw = await _read(response)
        if response.status >= 300:
            _parsed(raw, response.status, path)

    def check_key(self, status: int) -> None:
        if status in (401, 403):
            raise ConfigError(f"The engine at {self.url} refused the key: check ENGINE_API_KEY.")

    async def json(self, path: str, body: Any) -> Any:
        """The reply to a request that is not streamed. A `body` of None makes it a GET."""
        with (
            self._watch(self.settings.reply_timeout, "REQUEST_TIMEOUT, or else STALL_TIMEOUT") as watchdog,
            watchdog,
        ):
            async with await self._open(path, body, reuse=True) as response:
                raw = await _read(response)
        if response.status < 300 and runs_model(path):
            self.reads += 1
        return _parsed(raw, response.status, path)

    async def chunks(self, path: str, body: Any, *, reuse: bool = True) -> AsyncGenerator[bytes, None]:
        """The bytes of a streamed reply. Closing the generator hangs up, which stops the engine."""
        with self._watch(self.settings.stall_timeout, "STALL_TIMEOUT") as watchdog:
            with watchdog:
                response = await self._open(path, body, reuse)
            async with response:
                if response.status >= 300:
                    with watchdog:
                        raw = await _read(response)
                    _parsed(raw, response.status, path)
                chunk = b"\n\n"
                while True:
                    with watchdog:
                        before = chunk
                        chunk = await response.content.readany()
                        # A keep-alive comment between two events is no progress.
                        while (
                            chunk[:1] == b":" and before.endswith(_EVENT_ENDS) and _COMMENTS.fullmatch(chunk)
                        ):
                            chunk = await response.content.readany()
                    if not chunk:
                        return
                    self.reads += 1
                    yield chunk

    async def events(self, path: str, body: Any, *, reuse: bool = True) -> Events:
        """Parsed server-sent events, up to `[DONE]`. An error event is raised."""
        parser = sse.Parser()
        first_chunk = b""
        async with contextlib.aclosing(self.chunks(path, body, reuse=reuse)) as chunks:
            async for chunk in chunks:
                first_chunk = first_chunk or chunk
                for name, data in parser.feed(chunk):
                    if data == b"[DONE]":
                        # Reading on keeps the connection, but the answer is whole whatever happens now.
                        with contextlib.suppress(TimeoutError, EngineError):
                            await aio.within(0.5, anext(chunks, None))
                        return
                    if data:
                        yield Event(name, _parsed(data))
        if first_chunk.startswith(b"{"):  # JSON in place of a stream: raise its error, if it has one
            _parsed(first_chunk)
        for name, data in parser.close():
            # `[DONE]`, or an event that was cut: the caller notices if the answer's end is missing.
            with contextlib.suppress(_NotJson):
                yield Event(name, _parsed(data))

    def abort(self, error: StokerError) -> None:
        """Fail every request in flight."""
        for watchdog in self._watchdogs:
            watchdog.trip(EngineUnavailable(error.message))

    async def close(self) -> None:
        if self._closer:
            await self._closer.aclose()

    @contextlib.contextmanager
    def _watch(self, seconds: float, setting: str, report: bool = True) -> Iterator[Watchdog]:
        import aiohttp

        silent = f"The engine sent nothing for {seconds:g} s ({setting})."
        watchdog = Watchdog(seconds, lambda: EngineTimeout(silent))
        self._watchdogs.add(watchdog)
        try:
            try:
                yield watchdog
            except (aiohttp.ClientError, OSError) as error:
                number = getattr(error, "errno", None)
                if number in _SHORTAGES:
                    lack = f"The worker cannot open a connection to its engine ({os.strerror(number)})."
                    raise Overloaded(f"{lack} Try again.") from error
                if isinstance(error, aiohttp.ClientConnectorError):
                    raise EngineUnavailable(f"Cannot connect to the engine at {self.url}.") from error
                cut = f"The engine closed the connection before its answer ended ({type(error).__name__})."
                raise EngineUnavailable(cut) from error
        except (EngineUnavailable, EngineTimeout) as error:
            if report:
                self.on_trouble(error)
            raise
        finally:
            self._watchdogs.discard(watchdog)
            watchdog.close()

    async def _open(self, path: str, body: Any, reuse: bool) -> "aiohttp.ClientResponse":
        import aiohttp

        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        if not reuse:
            headers["Connection"] = "close"
        data = None
        if body is not None:
            headers["Content-Type"] = "application/json"
            try:
                data = aiohttp.BytesPayload(jsonio.for_engine(body))
            except TypeError as error:
                raise InvalidRequest(f"The request is not JSON: {error}.") from None
        session = self._session or await self._start_session()
        options: dict[str, Any] = {"data": data, "headers": headers, "allow_redirects": False}
        method = "GET" if body is None else "POST"
        url = self.url + path
        _reused_at.set(-math.inf)
        try:
            return await session.request(method, url, **options)
        except aiohttp.ClientConnectionError:
            if time.monotonic() - _reused_at.get() > _AT_ONCE_S:
                raise
        # The engine closed a kept connection just as it was reused, so it has not seen the request.
        return await session.request(method, url, **options)

    async def _start_session(self) -> "aiohttp.ClientSession":
        import aiohttp

        used: weakref.WeakSet[Any] = weakref.WeakSet()

        class Connector(aiohttp.TCPConnector):
            """Notes when a kept connection is reused. aiohttp's tracing would too, but slows each request."""

            async def connect(self, *arguments: Any, **options: Any) -> Any:
                connection = await super().connect(*arguments, **options)
                if connection.protocol in used:
                    _reused_at.set(time.monotonic())
                used.add(connection.protocol)
                return connection

        session = self._session = aiohttp.ClientSession(
            connector=Connector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )

        async def closer() -> AsyncGenerator[None, None]:
            try:
                yield
            finally:
                self._session = None
                await session.close()

        # A loop closes its suspended generators as it shuts down, so programs need not close an engine.
        self._closer = closer()
        await anext(self._closer)
        return session


class _NotJson(EngineError):
    status = 502


async def _read(response: "aiohttp.ClientResponse") -> bytes:
    parts = []
    size = 0
    async for chunk in response.content.iter_any():
        parts.append(chunk)
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise TooLarge(f"The engine's reply is over the limit of {MAX_REPLY_BYTES:,} bytes.")
    return b"".join(parts)


def _parsed(raw: bytes, status: int = 200, path: str = "") -> Any:
    """The JSON in a reply or an event. Status 200 proves nothing, so the body is checked for an error too."""
    try:
        data = jsonio.loads(raw)
    except ValueError:
        if status < 300:
            raise _NotJson("The engine sent something that is not JSON.") from None
        data = raw[:2000].decode(errors="replace")
    fields = data if isinstance(data, dict) else {}
    if status >= 300 or fields.get("error") or "error" in (fields.get("type"), fields.get("object")):
        error = error_from(status, data)
        if status in (404, 405) and "model" not in error.message.lower():
            raise InvalidRequest(f"The engine does not serve {path}: {error.message}", status=status)
        raise error
    return data
