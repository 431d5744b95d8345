"""A request's stages, in order. The request goes down them once, and its answer comes back up once."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Callable
from typing import Any

from engine.calls.request import Request
from engine.link import Link
from engine.pipeline import answers, attempts, choices, pictures, retrieval, routing, sizing
from engine.pipeline.apis import Bridge
from engine.pipeline.present import Presenter
from engine.scheduler.run import Run
from engine.scheduler.sequence import Part, Sequence
from utils.sse import Events


async def outputs(
    link: Link, request: Request, on_scheduled: Callable[[list[Sequence]], None]
) -> AsyncGenerator[Any, None]:
    """The whole reply, or each event as text. A stream that does not reach its proper end raises."""
    profile = await link.ready()
    backend = link.backend

    # Route: choose the model, or refuse a request for a kind of model that the engine lacks.
    routing.choose_model(link, request, profile)

    # Pictures: fetch and decode them. They count against the worker's memory until the block ends.
    async with pictures.prepared(request, backend, profile):
        # Embeddings and reranking leave here, and reach the scheduler in slices.
        if retrieval.takes(request, backend):
            yield await retrieval.reply(link, request, profile)
            return

        # Bridge: Messages and Responses become chat, with a writer for the way back.
        bridge = Bridge(request, profile.reads) if backend.runs_as_chat(request, profile) else None
        sent = bridge.chat if bridge else request.copy()

        # Translate, and split: the engine's own words, and one request for each choice if it needs that.
        if sent.body is not None:
            backend.translate(sent, profile)
        parts = choices.split(sent) if sent.generates and backend.fans_out else [sent]

        presenter = Presenter(request, bridge, backend)

        def work(part: Request, run: Run) -> Events:
            """Attempts, finish and call: what a part does once it has a slot, in a task of its own."""
            return presenter.into_buffer(attempts.events(link, part, profile, run))

        # Schedule: each part waits for a slot and for room in the pool. Its answer arrives in a buffer.
        demands = await sizing.demands(link, parts, profile)
        entries = [
            Part(part, functools.partial(work, part), demand, backend.needs_slot(part), presenter.streams)
            for part, demand in zip(parts, demands, strict=True)
        ]
        async with link.scheduler.scheduled(entries) as sequences:
            on_scheduled(sequences)

            # Present: one reply, or a stream of frames, in the caller's API.
            answer = presenter.out_of([sequence.buffer for sequence in sequences])
            async with contextlib.aclosing(answer):
                with answers.blaming_the_engine(request):
                    async for output in answer:
                        yield output
