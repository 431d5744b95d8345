"""The request path: choose the model, translate, take a slot, call, and check what comes back."""

import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls import fanout
from engine.calls.client import END, Event
from engine.calls.link import Link
from engine.calls.profile import Profile
from engine.calls.request import MESSAGES, MODELS, RESPONSES, ROUTES, Request
from utils import deltas, scope
from utils.errors import ContextOverflow, EngineError, IncompleteStream, StokerError

_LAST_EVENTS = {MESSAGES: ("message_stop",), RESPONSES: ("response.completed", "response.incomplete")}


async def reply(link: Link, request: Request) -> Any:
    """The whole reply to a request that is not streamed."""
    profile = await link.ready()
    if request.path == MODELS:
        return profile.models_reply() if profile.models else await link.client.json(MODELS, None)
    parts = _prepare(link, request, profile)
    if len(parts) == 1:
        return await _reply(link, parts[0], profile)
    return await fanout.gather(request, [_reply(link, part, profile) for part in parts])


async def stream(link: Link, request: Request) -> AsyncGenerator[Event, None]:
    """The events of a streamed request. A stream that does not reach its proper end raises."""
    profile = await link.ready()
    options = request.fields.get("stream_options") or {}
    parts = _prepare(link, request, profile)
    streams = [_events(link, part, profile) for part in parts]
    events = streams[0] if len(parts) == 1 else fanout.interleave(request, streams)
    tidy = request.generates and link.backend.known and not options.get("continuous_usage_stats")
    usage = None
    async with contextlib.aclosing(events):
        async for event in events:
            # Engines put usage in different chunks. OpenAI sends it last, alone, and only on request.
            if tidy and "usage" in event.data:
                if event.data["usage"]:
                    usage = {**event.data, "choices": []}
                del event.data["usage"]
                if not event.data.get("choices"):
                    continue
            yield event
    if usage and options.get("include_usage"):
        yield Event(None, usage)
    if request.generates:
        yield END


def _prepare(link: Link, request: Request, profile: Profile) -> list[Request]:
    if request.body is None:
        return [request]
    asked = request.body.get("model")
    if request.path in ROUTES and (name := profile.choose(asked)):
        # A server of unknown kind may serve names that it does not list, so it is asked first.
        as_given = asked and not link.backend.known and asked not in profile.models
        if not as_given:
            request.body["model"] = profile.models[name]
            request.model = name if link.backend.known or name != profile.models[name] else None
    link.backend.translate(request, profile)
    return fanout.split(request) if request.generates and link.backend.fans_out else [request]


def _second_try(request: Request, error: StokerError, profile: Profile) -> Request | None:
    """A changed request, where the engine refused what Stoker chose, or would have chosen otherwise."""
    if (
        isinstance(error, ContextOverflow)
        and request.default_limit
        and (error.room is None or error.room > 0)
    ):
        body = {**request.fields, "max_tokens": error.room}
        return dataclasses.replace(request, body=body, default_limit=False)
    if error.status == 404 and request.path in ROUTES and len(profile.models) == 1:
        (only,) = profile.models.values()
        if request.fields.get("model") != only:
            return dataclasses.replace(request, body={**request.fields, "model": only})
    return None


async def _reply(link: Link, request: Request, profile: Profile) -> Any:
    if link.backend.assembles(request):
        whole: dict[str, Any] = {}
        async with contextlib.aclosing(_events(link, request, profile)) as events:
            async for event in events:
                deltas.add(whole, event.data)
        return deltas.as_reply(whole)
    try:
        async with link.slot():
            data = await link.backend.send(link.client, request, profile)
    except StokerError as error:
        if again := _second_try(request, error, profile):
            return await _reply(link, again, profile)
        raise
    if isinstance(data, dict):
        if request.generates:
            _choices(data)
        _rename(data, request.model)
        _record(data.get("usage"), 0)
    return data


async def _events(link: Link, request: Request, profile: Profile) -> AsyncGenerator[Event, None]:
    job, progress = scope.current.get(), _Progress(request)
    try:
        async with (
            link.slot(),
            contextlib.aclosing(link.backend.stream(link.client, request, profile)) as events,
        ):
            async for event in events:
                if event is END:
                    continue
                if job and job.first_token is None:
                    job.first_token = time.perf_counter()
                progress.see(event)
                _rename(event.data, request.model)
                yield event
        progress.check()
    except StokerError as error:
        if progress.events or not (again := _second_try(request, error, profile)):
            raise
    else:
        return
    finally:
        _record(progress.usage, progress.events)
    async with contextlib.aclosing(_events(link, again, profile)) as events:
        async for event in events:
            yield event


class _Progress:
    """Follows a stream to tell a finished answer from one that merely stopped."""

    def __init__(self, request: Request) -> None:
        self.events = 0
        self.usage: Any = None
        self._request, self._generates = request, request.generates
        self._begun: set[int] = set()
        self._finished: set[int] = set()
        self._last_type: Any = None

    def see(self, event: Event) -> None:
        self.events += 1
        data = event.data
        if not isinstance(data, dict):
            if self._request.path in ROUTES:
                raise EngineError("The engine sent an event that is not a JSON object.", status=502)
            return
        self.usage = data.get("usage") or self.usage
        if self._generates:
            for choice in _choices(data):
                (self._finished if choice.get("finish_reason") else self._begun).add(choice.get("index", 0))
            return
        self._last_type = data.get("type") or event.name
        if isinstance(response := data.get("response"), dict):
            self.usage = response.get("usage") or self.usage
            if self._last_type == "response.failed":
                raise EngineError(str((response.get("error") or {}).get("message") or "The response failed."))

    def check(self) -> None:
        if self._generates:
            complete = bool(self._finished) and self._begun <= self._finished
        else:
            last = _LAST_EVENTS.get(self._request.path)
            complete = self._last_type in last if last else self.events > 0
        if not complete:
            raise IncompleteStream(
                f"The engine's stream ended early, after {self.events} events and with no finish reason."
            )


def _choices(data: dict[str, Any]) -> list[dict[str, Any]]:
    choices = data.get("choices") or []
    for choice in choices if isinstance(choices, list) else [None]:
        if not isinstance(choice, dict):
            raise EngineError("The engine sent `choices` that are not a list of objects.", status=502)
        if choice.get("finish_reason") in ("error", "abort"):
            raise EngineError(f"The engine gave up on the answer (finish reason {choice['finish_reason']}).")
    return choices


def _rename(data: Any, model: str | None) -> None:
    if model and isinstance(data, dict):
        inner = data.get("response") or data.get("message")
        for holder in (data, inner):
            if isinstance(holder, dict) and "model" in holder:
                holder["model"] = model


def _record(usage: Any, events: int) -> None:
    """Add to the job's token counts. With no usage, events are the best estimate there is."""
    if job := scope.current.get():
        counts = usage if isinstance(usage, dict) else {}
        job.prompt_tokens += counts.get("prompt_tokens") or counts.get("input_tokens") or 0
        job.completion_tokens += counts.get("completion_tokens") or counts.get("output_tokens") or events
