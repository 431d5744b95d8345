"""Unit tests for a handler, with no model, no server and no network."""

import asyncio
import contextlib
import functools
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine import scripted
from engine.calls.client import Client
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.engines import Engines
from stoker import hooks
from stoker.jobs import Handler, Job, encoded
from utils import deltas, jsonio, sse
from utils.errors import StokerError
from utils.routes import EMBEDDINGS, RERANK
from utils.settings import Settings

__all__ = ["Result", "ScriptedEngine"]

Answer = str | Sequence[str] | StokerError

_DIMENSIONS = 256


@dataclass
class Result:
    outputs: list[Any]  # as an entry point would deliver them
    error: StokerError | None
    record: hooks.JobRecord

    @property
    def text(self) -> str:
        """The first choice's text, whatever the route or dialect, streamed or not."""
        text = ""
        for output in self.outputs:
            if isinstance(output, str) and not sse.is_framed(output):  # legacy vLLM repeats the whole text
                is_snapshot = output.startswith('{"text":')
                text = jsonio.loads(output.rstrip("\0"))["text"][0] if is_snapshot else text + output
            elif isinstance(output, str):
                text += "".join(_text_in(event.data) for event in sse.decoded(output))
            else:
                text += _text_in(output)
        return text


class ScriptedEngine:
    """Gives each chat or completion the next of `answers`, and the last one from then on.

    A string is streamed three characters at a time, a list piece by piece, and a StokerError is raised.
    Embeddings and reranking go by the words that texts share. `settings` are variables, by their names.
    """

    def __init__(self, *answers: Answer, settings: Mapping[str, str] | None = None) -> None:
        self.requests: list[dict[str, Any]] = []  # each body that reached the engine, with its `route`
        self._answers = list(answers or ["Hello."])
        self._settings = Settings.load(settings or {})

    def run(self, handler: Handler, job_input: Any, headers: Mapping[str, str] | None = None) -> Result:
        """Run one job, inside the handler's lifespans and with its `on_job_end`."""
        return asyncio.run(self.run_async(handler, job_input, headers))

    async def run_async(
        self, handler: Handler, job_input: Any, headers: Mapping[str, str] | None = None
    ) -> Result:
        def is_its_own(hook: Any) -> bool:  # tests may have imported other handlers, with hooks of theirs
            return getattr(hook, "__globals__", {}).get("handler", handler) is handler

        opening = functools.partial(hooks.running, self._settings.startup_timeout, is_its_own)
        engines = Engines(self._settings, alongside=opening)
        engines.use_only(scripted.linked(_Backend(self._settings, self), "scripted"))
        lowered = {name.lower(): value for name, value in (headers or {}).items()}
        raw = {"id": "test", "input": jsonio.loads(encoded(job_input)), "headers": lowered}
        job = Job(raw, engines)
        outputs = []

        async def answer() -> None:
            with contextlib.suppress(StokerError), job:
                async for output in job.outputs(handler):
                    outputs.append(jsonio.loads(encoded(output)))

        async with engines:
            await asyncio.create_task(answer())  # the job's scope stays out of the caller's context
        return Result(outputs, job.scope.error, job.record())

    def next_answer(self, request: Request) -> Sequence[str]:
        self.requests.append({"route": request.path, **request.fields})
        answer = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
        if isinstance(answer, StokerError):
            raise answer
        return re.findall("(?s).{1,3}", answer) if isinstance(answer, str) else answer


class _Backend(scripted.Scripted):
    def __init__(self, settings: Settings, engine: ScriptedEngine) -> None:
        super().__init__(settings, engine.next_answer)
        self._requests = engine.requests

    def usage(self, request: Request, pieces: Sequence[str]) -> dict[str, int]:
        turns = request.fields.get("messages") or [{"content": request.fields.get("prompt")}]
        return deltas.usage(sum(len(_words(turn.get("content"))) for turn in turns), len(pieces))

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        body = request.fields
        self._requests.append({"route": request.path, **body})
        if request.path not in (EMBEDDINGS, *RERANK):
            return {
                "tokens": [
                    zlib.crc32(word.encode()) for word in _words(body.get("prompt") or body.get("content"))
                ]
            }
        texts = body["input"] if request.path == EMBEDDINGS else body["documents"]
        texts = [texts] if isinstance(texts, str) else texts
        reply = {"object": "list", "model": body.get("model"), "usage": deltas.usage(len(_words(texts)), 0)}
        if request.path == EMBEDDINGS:
            entries = [{"object": "embedding", "embedding": _vector(text)} for text in texts]
            return {**reply, "data": [{"index": index, **entry} for index, entry in enumerate(entries)]}
        query = _vector(body["query"])
        scores = [min(sum(a * b for a, b in zip(query, _vector(text), strict=True)), 1) for text in texts]
        return {
            **reply,
            "results": [{"index": i, "relevance_score": score} for i, score in enumerate(scores)],
        }


def _words(text: Any) -> list[str]:
    return re.findall(r"\w+", str(text or "").lower())


def _vector(text: Any) -> list[float]:
    counts = [0] * _DIMENSIONS
    for word in _words(text):
        counts[zlib.crc32(word.encode()) % _DIMENSIONS] += 1
    length = math.hypot(*counts) or 1
    return [count / length for count in counts]


def _text_in(value: Any) -> str:
    """The text that one reply or event adds."""
    match value:
        case [first, *_] | {"token": {"text": first}} | {"generated_text": first} | {"text": [first, *_]}:
            return first if isinstance(first, str) else _text_in(first)
        case {"choices": [{"tokens": [token, *_]}, *_]}:
            return str(token)
        case {"choices": choices}:
            return "".join(deltas.choice_text(choice) for choice in choices if not choice.get("index"))
        case {"type": "message", "content": parts} | {"object": "response", "output": parts}:
            return "".join(
                part.get("text") or _text_in(part) for part in parts if part["type"] != "reasoning"
            )
        case {"type": "content_block_delta" | "response.output_text.delta"}:
            return deltas.text_of(value)
    return ""
