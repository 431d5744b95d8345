"""What a sequence does in its slot: one loop that sends the request, and restates it if it is refused."""

import contextlib
import dataclasses
import functools
from typing import Any

from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.link import Link
from engine.pipeline import answers
from engine.pipeline.restatements import Restatements
from engine.scheduler.run import Run
from utils.errors import StokerError
from utils.sse import Event, Events


async def events(link: Link, request: Request, profile: Profile, run: Run) -> Events:
    """The answer's events. A reply that the engine gives in one piece is a stream of one."""
    restatements = Restatements(profile)
    while True:
        attempt = request.copy()  # the backend may change it
        stream = answers.StreamCheck(attempt)
        try:
            with answers.blaming_the_engine(attempt):
                if not (attempt.stream or link.backend.prefers_stream(attempt)):
                    yield Event(None, await _reply(link, attempt, profile, run))
                    return
                async with contextlib.aclosing(await _finished(link, attempt, profile, run)) as answer:
                    async for event in answer:
                        stream.see(event)
                        run.usage = stream.usage
                        yield event
                stream.require_end()
                return
        except StokerError as failure:
            error = await link.explain(failure, attempt)
            restated = None if stream.events else restatements.after(error, request)
            if restated is None:
                raise error from None
            request = restated


async def _finished(link: Link, request: Request, profile: Profile, run: Run) -> Events:
    """Stop strings, schema checks and forced calls, on top of one or more calls that the run follows."""
    backend = link.backend

    def call(one: Request) -> Events:
        return backend.stream(link.client, one, profile)

    def ask(body: dict[str, Any]) -> Events:
        one = dataclasses.replace(request, body=body)
        return run.follow(
            functools.partial(call, one), backend.continuation(call, one, profile), link.as_loss
        )

    await backend.prepare(link.client, request, profile)
    return backend.finish(ask, request, profile)


async def _reply(link: Link, request: Request, profile: Profile, run: Run) -> Any:
    reply = await run.wait_for(link.backend.send(link.client, request, profile))
    answers.check_reply(request, reply)
    if isinstance(reply, dict):
        run.usage = reply.get("usage")
    return reply
