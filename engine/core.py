"""The engine classes that a handler calls. Each serves every kind of engine."""

import contextlib
import copy
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple, overload

from engine import engines
from engine.pipeline import routing, stages, validation
from engine.rewriting.requests import note_request
from engine.scripted import canned
from utils import deltas, scope
from utils.errors import InvalidRequest, StokerError
from utils.job import JobInput
from utils.routes import CHAT, COMPLETIONS, EMBEDDINGS, MODELS, RERANK_V2
from utils.settings import Settings

Output = dict[str, Any] | str


class Ranked(NamedTuple):
    text: str
    score: float  # from 0 to 1
    position: int  # among the documents that were given


class _Engine:
    def __init__(self) -> None:
        self._settings: Settings | None = None
        if engines.started() is None:
            with contextlib.suppress(StokerError):  # `generate` reports it; on import it would be a traceback
                self._settings = Settings.load()

    def generate(self, job_input: JobInput) -> AsyncGenerator[Output, None]:
        """Yield a response dict, or an SSE string per event and `data: [DONE]`, or last an error dict."""
        return self._outputs(job_input)

    async def _outputs(
        self, job_input: JobInput, own_answer: str | None = None
    ) -> AsyncGenerator[Output, None]:
        try:
            job_input = self._routed(job_input)
            links = engines.started() or self._attached()
            link = links.link(job_input.openai_route, (job_input.openai_input or {}).get("model"))
            checked = validation.build(job_input, link.settings, link.backend.native_routes)
            note_request(checked.path, checked.fields)
            job = scope.current.get()
            if job and not job.ended:
                checked.scope = job
            if checked.path == MODELS:
                yield await routing.listing(links.links, links.loaded_adapters, checked.model)
                return
            if own_answer is not None:
                link = canned(own_answer, link, checked)
            async with (
                links.loaded(link, checked) as need,
                contextlib.aclosing(stages.outputs(link, checked, need.sequences.extend)) as outputs,
            ):
                async for output in outputs:
                    yield output
        except StokerError as error:
            yield error.as_item()

    def _attached(self) -> engines.Links:
        self._settings = self._settings or Settings.load()
        return engines.attached(self._settings)

    def _routed(self, job_input: JobInput) -> JobInput:
        return job_input


class Engine(_Engine):
    """Answers any job: one that names a route, a `prompt` by completions, and `messages` by chat.

    It calls the engines that Stoker has started, else ENGINE_URL, else http://localhost:3098/v1.
    Building one makes no network call. `chat`, `embed` and `rerank` raise a StokerError, which fails the
    job with its cause unless the handler catches it.
    """

    def reply(self, job_input: JobInput, text: str) -> AsyncGenerator[Output, None]:
        """As `generate`, with `text` for the answer and no model. A route that writes none is refused."""
        return self._outputs(job_input, text)

    async def chat(self, messages: str | Sequence[dict[str, Any]], **params: Any) -> str:
        """The text of the model's answer. A string is one turn of the user's."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return deltas.text_of(await self._call(CHAT, {**params, "messages": turns}))

    @overload
    async def embed(self, texts: str, **params: Any) -> list[float]: ...
    @overload
    async def embed(self, texts: list[str], **params: Any) -> list[list[float]]: ...

    async def embed(self, texts: str | list[str], **params: Any) -> Any:
        """The vector of a text, or one for each of several."""
        given = [texts] if isinstance(texts, str) else list(texts)
        entries = (await self._call(EMBEDDINGS, {**params, "input": given}))["data"] if given else []
        vectors = [entry["embedding"] for entry in sorted(entries, key=lambda entry: entry["index"])]
        return vectors[0] if isinstance(texts, str) else vectors

    async def rerank(self, query: str, documents: Sequence[str], top_n: int | None = None) -> list[Ranked]:
        """The documents, best first."""
        body = {"query": query, "documents": list(documents), "top_n": top_n}
        results = (await self._call(RERANK_V2, body))["results"] if documents else []
        return [Ranked(documents[one["index"]], one["relevance_score"], one["index"]) for one in results]

    async def _call(self, route: str, body: dict[str, Any]) -> Any:
        job_input = JobInput({"route": route, "body": {**body, "stream": False} if route == CHAT else body})
        (reply,) = [output async for output in self._outputs(job_input)]
        if isinstance(reply, dict) and reply.get("error"):
            raise StokerError.from_item(reply)
        return reply

    def _routed(self, job_input: JobInput) -> JobInput:
        if job_input.openai_route:
            return job_input
        if job_input.llm_input is None:
            raise InvalidRequest(_without_input(job_input.params), param="prompt")
        job = copy.copy(job_input)
        key = "messages" if job.messages else "prompt"
        job.openai_route = CHAT if job.messages else COMPLETIONS
        job.openai_input = {**job.params, key: job.llm_input, "stream": job.stream}
        return job


def _without_input(params: dict[str, Any]) -> str:
    """RunPod's embedding worker takes `query` with `docs`, or `input`, with no route."""
    if "query" in params:
        example = '{"openai_route": "/v1/rerank", "openai_input": {"query": "...", "documents": ["..."]}}'
        return f"The job has a `query` and no route. To rerank, send {example}."
    if "input" in params and not isinstance(params["input"], dict):
        example = '{"openai_route": "/v1/embeddings", "openai_input": {"input": ["..."]}}'
        return f"The job has an `input` and no route. To embed it, send {example}."
    return "The job has no input: give `prompt`, `messages` or `openai_route`."


class LlamaCPPEngine(Engine):
    """Another name for `Engine`."""


class LlamaCPPOpenAIEngine(_Engine):
    """Has only `generate`, and only for jobs that name a route."""
