"""The request path: choose the model, translate, take a slot, call, and check what comes back."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from engine.calls import answers, retrieval
from engine.calls.client import END
from engine.calls.errors import no_model
from engine.calls.profile import Profile
from engine.calls.recovery import Rerun, Run
from engine.calls.request import Request
from engine.link import Link
from engine.pipeline import fanout
from engine.pipeline.apis import Bridge
from engine.pipeline.retries import second_try
from utils import aio, deltas, sse
from utils.errors import EngineError, EngineTimeout, EngineUnavailable, StokerError
from utils.routes import CHAT, COUNT_TOKENS, EMBEDDINGS, ENGINE_ROUTES, MODELS, OTHER, Task
from utils.sse import Event, Events


async def outputs(link: Link, request: Request) -> AsyncGenerator[Any, None]:
    """The whole reply, or each event as text. A stream that does not reach its proper end raises."""
    profile = await link.ready()
    task = ENGINE_ROUTES.get(request.path, OTHER).task
    if not link.has_model_for(request.path) and (refusal := no_model(request.path)):
        raise refusal
    _choose_model(link, request, profile)
    bridge = Bridge(request, profile.reads) if link.backend.runs_as_chat(request, profile) else None
    sent = bridge.chat if bridge else request
    options = request.fields.get("stream_options") or {}
    retrieves = task in (Task.EMBEDDING, Task.RERANK) and link.backend.normalised
    parts = [] if retrieves else _translated(link, sent, profile)
    try:
        if retrieves:
            yield await _retrieved(link, request, profile)
            return
        if not (request.stream or bridge):
            calls = [_reply(link, part, profile) for part in parts]
            reply = await calls[0] if len(parts) == 1 else fanout.joined(request, await aio.all_of(calls))
            yield answers.completed(reply) if request.path == CHAT and link.backend.normalised else reply
            return
        if bridge and not request.stream:
            yield await _bridged_reply(link, request, bridge, parts[0], profile)
            return
        streams = [_events(link, part, profile) for part in parts]
        events = streams[0] if len(parts) == 1 else fanout.interleave(sent, streams)
        tidy = request.generates and link.backend.normalised and not options.get("continuous_usage_stats")
        usage, is_chat = None, request.path == CHAT and link.backend.normalised
        async with contextlib.aclosing(bridge.events(events) if bridge else events) as events:
            async for event in events:
                # Engines put usage in different chunks. OpenAI sends it last, alone, and only on request.
                if tidy and "usage" in event.data:
                    usage = {**event.data, "choices": []} if event.data["usage"] else usage
                    del event.data["usage"]
                    if not event.data["choices"]:
                        continue
                if is_chat:
                    for choice in event.data["choices"]:
                        answers.name_thoughts_twice(choice.get("delta") or {})
                yield sse.typed_frame(event)
        if usage and options.get("include_usage"):
            yield sse.typed_frame(Event(None, usage))
        if request.generates:
            yield sse.DONE
    except StokerError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:  # which may quote the answer
        message = f"The engine's answer on {request.path} has the wrong form ({type(error).__name__})."
        raise EngineError(message, status=502) from error


async def listing(links: Sequence[Link], name: str | None = None) -> AsyncGenerator[Any, None]:
    """The reply to /v1/models, over all of a worker's engines; or the entry of the model that is named."""
    replies = []
    for link in links:
        profile = await link.ready()
        replies.append(profile.models_reply() if profile.models else await link.client.json(MODELS, None))
    if len(replies) > 1:
        replies[0] = {"object": "list", "data": [model for reply in replies for model in reply["data"]]}
    if name is None:
        yield replies[0]
        return
    entries = {entry["id"]: entry for entry in replies[0]["data"]}
    yield entries[Profile({known: known for known in entries}, 0).named(name)]


async def _retrieved(link: Link, request: Request, profile: Profile) -> Any:
    async def send(request: Request) -> Any:
        (translated,) = _translated(link, dataclasses.replace(request, body=dict(request.fields)), profile)
        return await _reply(link, translated, profile)

    if request.path == EMBEDDINGS:
        return await retrieval.embed(request, send)
    return await retrieval.rerank(request, send)


def _choose_model(link: Link, request: Request, profile: Profile) -> None:
    wanted = request.fields.get("model")
    if request.path in ENGINE_ROUTES and (name := profile.choose(wanted)):
        # A server of unknown kind may serve names that it does not list, so it is asked first.
        as_given = wanted and not link.backend.normalised and wanted not in profile.models
        if not as_given:
            request.fields["model"] = profile.models[name]
            request.model = name if link.backend.normalised or name != profile.models[name] else None


def _translated(link: Link, request: Request, profile: Profile) -> list[Request]:
    """The request in the engine's terms: one for each choice, if the engine needs that."""
    if request.body is not None:
        link.backend.translate(request, profile)
    return fanout.split(request) if request.generates and link.backend.fans_out else [request]


@contextlib.asynccontextmanager
async def _in_slot(link: Link, request: Request, *, streamed: bool) -> AsyncIterator[Run]:
    """Raises Rerun if the engine was lost and is back, and the caller has had nothing yet."""
    recovery = link.recovery
    recovery.check(request)
    async with link.slot(request.scope, first=request.reruns > 0):
        recovery.check(request)  # its twin may have been found out meanwhile
        run, abandoned = recovery.begin(request, streamed=streamed), False
        try:
            yield run
            recovery.answered += 1
        except StokerError as error:
            if not isinstance(lost := link.as_loss(error) or error, EngineUnavailable | EngineTimeout):
                raise await link.backend.explain(error, link.client, request) from None
            verdict = await recovery.verdict(run, lost, is_settled=link.is_open or bool(link.failure))
            abandoned = not link.is_open  # it remains a suspect
            raise verdict from None
        except (asyncio.CancelledError, GeneratorExit):
            abandoned = True
            raise
        finally:
            recovery.end(run, abandoned=abandoned)


async def _bridged_reply(link: Link, asked: Request, bridge: Bridge, chat: Request, profile: Profile) -> Any:
    try:
        reply = await bridge.reply(_events(link, chat, profile, gathered=True))
    except Rerun:
        return await _bridged_reply(link, asked, Bridge(asked, profile.reads), chat, profile)
    return {"input_tokens": bridge.prompt_tokens} if asked.path == COUNT_TOKENS else reply


async def _reply(link: Link, request: Request, profile: Profile) -> Any:
    try:
        if link.backend.prefers_stream(request):
            whole: dict[str, Any] = {}
            async with contextlib.aclosing(_events(link, request, profile, gathered=True)) as events:
                async for event in events:
                    deltas.add(whole, event.data)
            return deltas.as_reply(whole)
        return await _in_one_piece(link, request, profile)
    except Rerun:
        return await _reply(link, request, profile)


async def _in_one_piece(link: Link, request: Request, profile: Profile) -> Any:
    try:
        async with _in_slot(link, request, streamed=False):
            data = await link.backend.send(link.client, request, profile)
    except StokerError as error:
        if again := second_try(request, error, profile):
            return await _reply(link, again, profile)
        raise
    if request.generates:
        for choice in answers.checked_choices(data["choices"]):
            deltas.choice_text(choice)  # raises if the text cannot be read
    if isinstance(data, dict):
        answers.rename_model(data, request.model)
        answers.count_tokens(request, profile, data.get("usage"), 0)
    return data


async def _events(link: Link, request: Request, profile: Profile, *, gathered: bool = False) -> Events:
    """If they are `gathered` into a reply, Rerun may follow some of them: start that reply again."""
    scope, progress = request.scope, answers.Progress(request)
    try:
        async with (
            _in_slot(link, request, streamed=True) as run,
            contextlib.aclosing(link.answer(request, profile)) as events,
        ):
            async for event in events:
                if event is END:
                    continue
                if scope.first_token is None:
                    scope.first_token = time.perf_counter()
                progress.see(event)
                run.progressed(delivered=not gathered)
                if request.model:
                    answers.rename_model(event.data, request.model)
                yield event
        progress.check()
    except Rerun:
        progress.events, progress.usage = 0, None  # the job is not charged for what was lost
        if gathered:
            raise
        again: Request | None = request
    except StokerError as error:
        if progress.events or not (again := second_try(request, error, profile)):
            raise
    else:
        return
    finally:
        answers.count_tokens(request, profile, progress.usage, progress.events)
    assert again
    async with contextlib.aclosing(_events(link, again, profile, gathered=gathered)) as events:
        async for event in events:
            yield event
