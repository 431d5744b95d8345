"""The engine classes that a handler calls. Both serve every kind of engine."""

import contextlib
import copy
from collections.abc import AsyncGenerator
from typing import Any

from engine import pool
from engine.calls import exchange, request
from engine.calls.call import Call
from utils import scope
from utils.errors import InvalidRequest, StokerError
from utils.job import JobInput
from utils.routes import CHAT, COMPLETIONS
from utils.settings import Settings

Output = dict[str, Any] | str


class _Engine:
    def __init__(self) -> None:
        self._settings: Settings | None = None
        if pool.started() is None:
            with contextlib.suppress(StokerError):  # `generate` reports it; on import it would be a traceback
                self._settings = Settings.load()

    async def generate(self, job_input: JobInput) -> AsyncGenerator[Output, None]:
        """Yield a response dict, or an SSE string per event and `data: [DONE]`, or last an error dict."""
        try:
            job_input = self._routed(job_input)
            if engines := pool.started():
                link = engines.link(job_input.openai_route)
            else:
                self._settings = self._settings or Settings.load()
                link = pool.attached(self._settings)
            checked = request.build(job_input, link.settings, link.backend.native_routes)
            if (job := scope.current.get()) and not job.ended:
                checked.scope = job
            call = Call(exchange.outputs(link, checked), checked.scope, link.calls)
            try:
                async for output in call:
                    yield output
            finally:
                await call.stop()
        except StokerError as error:
            yield error.as_item()

    def _routed(self, job_input: JobInput) -> JobInput:
        return job_input


class LlamaCPPOpenAIEngine(_Engine):
    """Answers jobs that name a route.

    It calls the engine that Stoker has started, else ENGINE_URL, else http://localhost:3098/v1.
    Building one makes no network call.
    """


class LlamaCPPEngine(_Engine):
    """Also answers `prompt` and `messages` jobs: text goes to completions, a list of messages to chat."""

    def _routed(self, job_input: JobInput) -> JobInput:
        if job_input.openai_route:
            return job_input
        if job_input.llm_input is None:
            message = "The job has no input: give `prompt`, `messages` or `openai_route`."
            raise InvalidRequest(message, param="prompt")
        job = copy.copy(job_input)
        job.openai_route, key = (CHAT, "messages") if job.messages else (COMPLETIONS, "prompt")
        job.openai_input = {**job.params, key: job.llm_input, "stream": job.stream}
        return job
