"""Answers TGI's routes on any engine."""

import asyncio
import contextlib
import importlib.metadata
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls import link
from engine.calls.request import MODELS, TOKENIZE
from stoker.dialects import completions, spoken
from stoker.dialects.tgi import native, parameters
from stoker.dialects.tgi.parameters import Parameters
from stoker.dialects.tgi.sequence import Sequence
from utils import aio, sse
from utils.errors import StokerError, Unsupported

# What the caller named, for a completions field that an engine refuses.
_ASKED_AS = {"guided_regex": "grammar", "response_format": "grammar", "logprobs": "top_n_tokens"}
_ADDED_TOKENS = 2  # a tokenizer may add this many to a text, which has no more tokens than bytes


async def answer(call: spoken.Call, fields: dict[str, Any]) -> AsyncGenerator[Any, None]:
    engine = await completions.engine_name()
    if engine != completions.TGI and spoken.route_of(fields) == spoken.INFO:
        yield await _info(call, fields)
        return
    outputs = native.answer(call, fields) if engine == completions.TGI else _generate(call, fields, engine)
    try:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield output
    except StokerError as error:
        if error.type == Unsupported.type and error.param in _ASKED_AS:
            name = _ASKED_AS[error.param]
            raise Unsupported(f"This `{name}` is not supported by {engine}.", param=name) from None
        raise


async def _generate(
    call: spoken.Call, fields: dict[str, Any], engine: str | None
) -> AsyncGenerator[Any, None]:
    stream, at_root = spoken.asks_for_stream(fields), spoken.route_of(fields) == spoken.ROOT
    inputs, asked = parameters.read(completions.body_of(fields), stream)
    body = parameters.translated(inputs, asked, engine)
    if asked.truncate and len(inputs.encode(errors="replace")) + _ADDED_TOKENS > asked.truncate:
        body |= await _truncated(inputs, asked.truncate, engine)
    job = completions.job(fields, body, engine, stream or asked.details or bool(asked.stop))
    full = at_root if asked.return_full_text is None else asked.return_full_text
    opening = inputs if full else ""
    if not stream:
        reply = await _reply(call, job, asked, opening)
        yield [reply] if at_root else reply
        return

    sequence = Sequence(asked)

    def event(place: int, **ending: Any) -> str:
        token = sequence.tokens[place]
        top = {"top_tokens": sequence.alternatives(token)} if asked.top_n_tokens else {}
        open_ended = {"generated_text": None, "details": None}
        return sse.frame({"index": place + 1, "token": token.shown(), **top, **open_ended, **ending})

    async with contextlib.aclosing(completions.chunks(call(job), until=sequence.stops)) as chunks:
        async for chunk in chunks:
            for place in sequence.add(chunk):
                yield event(place)
    details = {**sequence.summary(), "input_length": sequence.prompt_tokens} if asked.details else None
    yield event(sequence.end(), generated_text=opening + sequence.text, details=details)


async def _reply(call: spoken.Call, job: dict[str, Any], asked: Parameters, opening: str) -> dict[str, Any]:
    async def one() -> Sequence:
        sequence = Sequence(asked)
        outputs = call({**job, "openai_input": dict(job["openai_input"])})
        async with contextlib.aclosing(completions.chunks(outputs, until=sequence.stops)) as chunks:
            async for chunk in chunks:
                sequence.add(chunk)
        return sequence

    tasks = [asyncio.create_task(one()) for _ in range(asked.best_of)]
    try:
        best, *others = sorted(await asyncio.gather(*tasks), key=lambda sequence: -sequence.mean_logprob)
    finally:
        await aio.cancel(*tasks)
    reply: dict[str, Any] = {"generated_text": opening + best.text}
    if asked.details:
        reply["details"] = best.details()
        if others:
            losers = [{"generated_text": opening + other.text, **other.details()} for other in others]
            reply["details"]["best_of_sequences"] = losers
    return reply


async def _truncated(inputs: str, most: int, engine: str | None) -> dict[str, Any]:
    """The fields that keep only the prompt's last `most` tokens."""
    if engine == completions.VLLM:
        return {"truncate_prompt_tokens": most}
    started = link.started()
    if engine != completions.LLAMA_CPP or started is None:
        raise parameters.unsupported("truncate", engine)
    await started.ready()
    tokens = (await started.client.json(TOKENIZE, {"content": inputs}))["tokens"]
    if len(tokens) <= most:
        return {}
    return {"prompt": (await started.client.json("/detokenize", {"tokens": tokens[-most:]}))["content"]}


async def _info(call: spoken.Call, fields: dict[str, Any]) -> dict[str, Any]:
    listings = [listing async for listing in call(completions.rerouted(fields, MODELS, None))]
    names = [model["id"] for listing in listings for model in listing["data"]]
    profile = started.profile if (started := link.started()) else None
    context = profile.context if profile else None
    return {
        "model_id": names[0] if names else "",
        "model_sha": None,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": profile.slots if profile else None,
        "max_best_of": parameters.MAX_BEST_OF,
        "max_stop_sequences": completions.MAX_STOPS,
        "max_input_tokens": context and context - 1,
        "max_total_tokens": context,
        "validation_workers": 1,
        "max_client_batch_size": 1,
        "router": "stoker",
        "version": _version(),
        "sha": None,
        "docker_label": None,
    }


def _version() -> str:
    try:
        return importlib.metadata.version("stoker")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout, as Vast does
        return "0"
