"""The engine classes that a handler calls. Both serve every kind of engine."""

import contextlib
import copy
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls import exchange, link, request
from engine.calls.client import END
from utils import sse
from utils.errors import InvalidRequest, StokerError
from utils.job import CHAT, COMPLETIONS, JobInput
from utils.settings import Settings

Output = dict[str, Any] | str


class LlamaCPPOpenAIEngine:
    """Answers jobs that name a route.

    It calls the engine that Stoker has started, else ENGINE_URL, else http://localhost:3098/v1.
    Building one makes no network call.
    """

    def __init__(self) -> None:
        self._settings: Settings | None = None
        if link.started() is None:
            with contextlib.suppress(StokerError):  # `generate` reports it; on import it would be a traceback
                self._settings = Settings.load()

    async def generate(self, job_input: JobInput) -> AsyncGenerator[Output, None]:
        """Yield a response dict, or an SSE string per event and `data: [DONE]`, or last an error dict."""
        try:
            engine = link.started() or self._attach()
            asked = request.build(job_input, engine.settings, engine.backend.name)
            if not asked.stream:
                yield await exchange.reply(engine, asked)
                return
            async with contextlib.aclosing(exchange.stream(engine, asked)) as events:
                async for event in events:
                    yield sse.DONE if event is END else sse.frame(event.data, event.name)
        except StokerError as error:
            yield error.as_item()

    def _attach(self) -> link.Link:
        self._settings = self._settings or Settings.load()
        return link.attached(self._settings)


class LlamaCPPEngine:
    """Answers `prompt` and `messages` jobs: text goes to completions, a list of messages to chat."""

    def __init__(self) -> None:
        self._routed = LlamaCPPOpenAIEngine()

    async def generate(self, job_input: JobInput) -> AsyncGenerator[Output, None]:
        """Yields as `LlamaCPPOpenAIEngine.generate` does."""
        job = copy.copy(job_input)
        if not job.openai_route:
            if job.llm_input is None:
                message = "The job has no input: give `prompt`, `messages` or `openai_route`."
                yield InvalidRequest(message, param="prompt").as_item()
                return
            route, key = (CHAT, "messages") if job.messages else (COMPLETIONS, "prompt")
            job.openai_route, job.openai_input = (
                route,
                {**job.params, key: job.llm_input, "stream": job.stream},
            )
        async with contextlib.aclosing(self._routed.generate(job)) as outputs:
            async for output in outputs:
                yield output
