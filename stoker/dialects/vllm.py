"""Legacy vLLM's `/generate`: a flat body in, and `{"text": [...]}` out, with the prompt in front."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls.request import MAX_CHOICES
from stoker.dialects import Call, Job, completions
from stoker.dialects.merging import Snapshot
from utils import deltas, jsonio
from utils.deltas import Stops
from utils.errors import InvalidRequest, Unsupported

# The reply has no place for the first two, and `echo` would put the prompt in twice.
_DROPPED = ("logprobs", "prompt_logprobs", "echo", "stream_options")


async def translate(job: Job, call: Call) -> AsyncGenerator[Any, None]:
    body = _translated(completions.body_of(job))
    stream = job.shape.stream
    backend = await completions.backend_of(job)
    own_stops = [] if backend.handles_stops else _take_stops(body)
    keeps_stop = bool(own_stops and body.pop("include_stop_str_in_output", False))
    answers = _Answers(body["prompt"], body.get("n", 1), Stops(own_stops), keeps_stop)
    job_input = completions.job_input(job, body, backend, stream or bool(own_stops))

    def snapshot(texts: list[str]) -> Snapshot:
        return Snapshot(jsonio.dumps({"text": texts}).decode() + job.engines.settings.delimiter)

    last_sent = None
    async with contextlib.aclosing(completions.chunks(call(job_input), until=answers.stops)) as chunks:
        async for chunk in chunks:
            for choice in chunk["choices"]:
                piece = deltas.choice_text(choice)
                answers.add(choice.get("index") or 0, piece)
                if not (stream and piece):
                    continue
                texts = answers.so_far()
                if texts != last_sent:
                    last_sent = texts
                    yield snapshot(texts)
    texts = answers.finished()
    if texts != last_sent:
        yield snapshot(texts) if stream else {"text": texts}


class _Answers:
    """Each choice's text, after the prompt. `stops` apply to the first, and are empty if there are more."""

    def __init__(self, prompt: str, count: int, stops: Stops, keeps_stop: bool) -> None:
        self.stops = stops
        self._prompt = prompt
        self._keeps_stop = keeps_stop
        self._texts = [prompt] * count
        self._unanswered = set(range(1, count))

    def add(self, index: int, piece: str) -> None:
        self._unanswered.discard(index)
        while len(self._texts) <= index:  # the handler may have raised `n`
            self._texts.append(self._prompt)
        self._texts[index] += self.stops.feed(piece) if index == 0 else piece

    def so_far(self) -> list[str]:
        """Without an ending that may yet become a stop string."""
        return self._without_last(self.stops.doubtful())

    def finished(self) -> list[str]:
        if self._unanswered:  # the bare prompt would pass for an empty answer
            asked = len(self._texts)
            given = asked - len(self._unanswered)
            raise Unsupported(f"`n` is not supported here: {given} of {asked} answers came back.", param="n")
        return self._without_last(len(self.stops.found or ""))

    def _without_last(self, chars: int) -> list[str]:
        if chars == 0 or self._keeps_stop:
            return list(self._texts)
        return [self._texts[0][:-chars], *self._texts[1:]]


def _translated(given: dict[str, Any]) -> dict[str, Any]:
    body = {name: value for name, value in given.items() if value is not None and name not in _DROPPED}
    if not isinstance(body.get("prompt"), str):
        raise InvalidRequest("`prompt` is not accepted: it must be a string.", param="prompt")
    n = body.get("n", 1)
    if type(n) is not int or not 1 <= n <= MAX_CHOICES:
        raise InvalidRequest(f"`n` is not accepted: it must be from 1 to {MAX_CHOICES}.", param="n")
    # Old clients send these on every call, and they ask for nothing.
    neutral = {"use_beam_search": (False,), "top_k": (-1, 0), "best_of": (n,)}
    for name, values in neutral.items():
        if body.get(name) in values:
            del body[name]
    return body


def _take_stops(body: dict[str, Any]) -> list[str]:
    """Remove the stop strings, to match them here. With several choices they stay: the engine ends each."""
    stop = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop")
    if body.get("n", 1) > 1 or not isinstance(stop, list) or len(stop) > completions.MAX_STOPS:
        return []
    if not all(isinstance(s, str) and len(s) <= completions.MAX_STOP_CHARS for s in stop):
        return []
    del body["stop"]
    return stop
