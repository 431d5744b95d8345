"""Answers TGI's routes on any engine."""

import contextlib
import importlib.metadata
from collections.abc import AsyncGenerator
from typing import Any

from engine.backends.base import Backend
from stoker.dialects import Call, Job, completions
from stoker.dialects.tgi import parameters
from stoker.dialects.tgi.parameters import Parameters
from stoker.dialects.tgi.sequence import Sequence
from utils import aio, sse
from utils.errors import IncompleteStream, InvalidRequest, StokerError, Unsupported
from utils.routes import COMPLETIONS, INFO, MODELS, ROOT

# TGI's name for each completions field that an engine may refuse.
_TGI_NAMES = {
    "guided_regex": "grammar",
    "response_format": "grammar",
    "logprobs": "top_n_tokens",
    "truncate_prompt_tokens": "truncate",
}


async def translate(job: Job, call: Call) -> AsyncGenerator[Any, None]:
    backend = await completions.backend_of(job)
    is_native = job.shape.route in backend.native_routes
    if job.shape.route == INFO and not is_native:
        yield await _info(job, call)
        return
    outputs = _passed_through(job, call) if is_native else _generate(job, call, backend)
    try:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield output
    except StokerError as error:
        if error.type == Unsupported.type and error.param in _TGI_NAMES:
            name = _TGI_NAMES[error.param]
            raise Unsupported(f"This `{name}` is not supported by {backend.name}.", param=name) from None
        raise


async def _passed_through(job: Job, call: Call) -> AsyncGenerator[Any, None]:
    """With TGI as the engine, bodies and replies stay as they are."""
    route = job.shape.route
    body = None
    if route != INFO:
        body = completions.body_of(job)
        if "inputs" not in body:  # an empty body would become a GET
            raise InvalidRequest("`inputs` is missing.", param="inputs")
        if job.shape.stream or "stream" in body:
            body = {**body, "stream": job.shape.stream}
    last_output = None
    async with contextlib.aclosing(call(completions.rerouted(job, route, body))) as outputs:
        async for output in outputs:
            last_output = output
            yield output
    if isinstance(last_output, str) and _is_unfinished(last_output):
        raise IncompleteStream("The engine's stream ended before its last token.")


def _is_unfinished(output: str) -> bool:
    """Every event of TGI's but the last has a null `generated_text`."""
    match sse.decoded(output):
        case [*_, sse.Event(data={"generated_text": None})]:
            return True
    return False


async def _generate(job: Job, call: Call, backend: Backend) -> AsyncGenerator[Any, None]:
    inputs, params = parameters.read(completions.body_of(job), job.shape.stream)
    if params.adapter_id and backend.normalised and not job.engines.loader:  # a loader checks names itself
        parameters.check_adapter(params.adapter_id, await job.engines.link(COMPLETIONS).ready())
    job_input = _completions_input(job, inputs, params, backend)

    at_root = job.shape.route == ROOT
    repeats_prompt = at_root if params.return_full_text is None else params.return_full_text
    opening = inputs if repeats_prompt else ""
    if job.shape.stream:
        async with contextlib.aclosing(_events(call, job_input, params, opening)) as events:
            async for event in events:
                yield event
    else:
        reply = await _reply(call, job_input, params, opening)
        yield [reply] if at_root else reply


def _completions_input(job: Job, inputs: str, params: Parameters, backend: Backend) -> dict[str, Any]:
    body = parameters.translated(inputs, params, backend)
    needs_each_token = job.shape.stream or params.details or bool(params.stop)
    job_input = completions.job_input(job, body, backend, stream=needs_each_token)
    if job.shape.stream and params.details and params.stop and backend.normalised:
        # A stop string ends the stream before its last chunk, which has the counts.
        job_input["openai_input"]["stream_options"]["continuous_usage_stats"] = True
    return job_input


async def _events(
    call: Call, job_input: dict[str, Any], params: Parameters, opening: str
) -> AsyncGenerator[str, None]:
    """`opening` goes in front of the answer's whole text."""
    sequence = Sequence(params)

    def event(index: int, whole_text: str | None = None, details: dict[str, Any] | None = None) -> str:
        token = sequence.tokens[index]
        data: dict[str, Any] = {"index": index + 1, "token": token.shown()}
        if params.top_n_tokens:
            data["top_tokens"] = sequence.alternatives(token)
        return sse.frame({**data, "generated_text": whole_text, "details": details})

    async with contextlib.aclosing(completions.chunks(call(job_input), until=sequence.stops)) as chunks:
        async for chunk in chunks:
            for index in sequence.add(chunk):
                yield event(index)
    details = {**sequence.summary(), "input_length": sequence.prompt_tokens} if params.details else None
    yield event(sequence.end(), opening + sequence.text, details)


async def _reply(call: Call, job_input: dict[str, Any], params: Parameters, opening: str) -> dict[str, Any]:
    async def generate() -> Sequence:
        sequence = Sequence(params)
        outputs = call({**job_input, "openai_input": dict(job_input["openai_input"])})
        async with contextlib.aclosing(completions.chunks(outputs, until=sequence.stops)) as chunks:
            async for chunk in chunks:
                sequence.add(chunk)
        return sequence

    sequences = await aio.all_of(generate() for _ in range(params.best_of))
    best, *others = sorted(sequences, key=lambda sequence: -sequence.mean_logprob)
    reply: dict[str, Any] = {"generated_text": opening + best.text}
    if params.details:
        reply["details"] = best.details()
        if others:
            reply["details"]["best_of_sequences"] = [
                {"generated_text": opening + other.text, **other.details()} for other in others
            ]
    return reply


async def _info(job: Job, call: Call) -> dict[str, Any]:
    listings = [listing async for listing in call(completions.rerouted(job, MODELS, None))]
    names = [model["id"] for listing in listings for model in listing["data"]]
    profile = job.engines.link(COMPLETIONS).profile
    context = profile.context if profile else None
    return {
        "model_id": names[0] if names else "",
        "model_sha": None,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": profile.slots if profile else None,
        "max_best_of": parameters.MAX_BEST_OF,
        "max_stop_sequences": completions.MAX_STOPS,
        "max_input_tokens": context - 1 if context else None,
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
