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
    body, stream = _translated(completions.body_of(job)), job.shape.stream
    backend, delimiter = await completions.backend_of(job), job.pool.settings.delimiter
    own_stops = [] if backend.handles_stops else _take_stops(body)
    stops, keeps_stop = Stops(own_stops), bool(own_stops and body.pop("include_stop_str_in_output", False))
    texts, shown = [body["prompt"]] * body.get("n", 1), None
    unanswered = set(range(1, len(texts)))
    job_input = completions.job_input(job, body, backend, stream or bool(own_stops))

    def without(count: int) -> list[str]:
        return [texts[0][:-count], *texts[1:]] if count and not keeps_stop else list(texts)

    def snapshot(of: list[str]) -> Snapshot:
        return Snapshot(jsonio.dumps({"text": of}).decode() + delimiter)

    async with contextlib.aclosing(completions.chunks(call(job_input), until=stops)) as chunks:
        async for chunk in chunks:
            for choice in chunk["choices"]:
                index, piece = choice.get("index") or 0, deltas.choice_text(choice)
                unanswered.discard(index)
                texts += [body["prompt"]] * (index + 1 - len(texts))  # the handler may have raised `n`
                texts[index] += piece if index else stops.feed(piece)
                if stream and piece and (now := without(stops.doubtful())) != shown:
                    yield snapshot(shown := now)
    if unanswered:  # the bare prompt would pass for an empty answer
        given = len(texts) - len(unanswered)
        raise Unsupported(f"`n` is not supported here: {given} of {len(texts)} answers came back.", param="n")
    last = without(len(stops.found or ""))
    if last != shown:
        yield snapshot(last) if stream else {"text": last}


def _translated(given: dict[str, Any]) -> dict[str, Any]:
    body = {name: value for name, value in given.items() if value is not None and name not in _DROPPED}
    if not isinstance(body.get("prompt"), str):
        raise InvalidRequest("`prompt` is not accepted: it must be a string.", param="prompt")
    if type(n := body.get("n", 1)) is not int or not 1 <= n <= MAX_CHOICES:
        raise InvalidRequest(f"`n` is not accepted: it must be from 1 to {MAX_CHOICES}.", param="n")
    # Old clients send these on every call, and they ask for nothing.
    for name, off in (("use_beam_search", (False,)), ("top_k", (-1, 0)), ("best_of", (n,))):
        if body.get(name) in off:
            del body[name]
    return body


def _take_stops(body: dict[str, Any]) -> list[str]:
    """The stop strings to match here. With several choices none, as only the engine can end each."""
    stop = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop")
    if body.get("n", 1) > 1 or not isinstance(stop, list) or len(stop) > completions.MAX_STOPS:
        return []
    if not all(isinstance(s, str) and len(s) <= completions.MAX_STOP_CHARS for s in stop):
        return []
    del body["stop"]
    return stop
