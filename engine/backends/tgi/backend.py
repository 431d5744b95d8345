"""Hugging Face's Text Generation Inference, through its launcher and its OpenAI routes."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from engine.backends.base import Ask, Backend, Benchmark
from engine.backends.common import stops
from engine.backends.tgi import log, replies, requests
from engine.backends.tgi.launch import OWN_QUEUE, plan
from engine.calls.client import Client
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch, Planner
from engine.models import public_name
from engine.models.names import adapter_sources
from engine.runtime.diagnosis import NoGpu
from utils.errors import EngineError, InvalidRequest, Overloaded, StokerError
from utils.routes import GENERATE, INFO, TGI_ROUTES, TOKENIZE
from utils.sse import Event, Events

_BASE_MODEL = "tgi"  # any other `model` is read as an adapter
# TGI refuses a stream inside a reply of status 200, so only its words tell the kind.
_REFUSALS = {"Input validation error": InvalidRequest, "Model is overloaded": Overloaded}


class Tgi(Backend):
    name = "TGI"
    patterns = log.PATTERNS
    log_filter = log.LogFilter
    benchmark = Benchmark(GENERATE, tokens=128, concurrency=50)
    native_routes = TGI_ROUTES
    key_variable = "API_KEY"
    normalised = True
    reports_slots = True
    fans_out = True  # TGI ignores `n`, and takes only four prompts at once
    reads_markdown_pictures = True
    default_slots = 64
    _most_stops = 4

    def plan(self, planner: Planner) -> Launch:
        return plan(planner, self.default_slots)

    def why_on_cpu(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        if any(re.search(r"Detected system (cpu|ipex)", line) for line in output):
            return NoGpu("TGI found no GPU: it may be a CPU build, or the driver may be too old")
        return None

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        return entry.get("created") == 0 and entry.get("owned_by") == entry.get("id")

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        settings = self.settings
        info = await client.facts(INFO)
        # TGI has no served name of its own, and reports the path that it loaded.
        source = info.get("model_id") or _BASE_MODEL
        if launch and launch.weights and settings.model_name:
            source = settings.model_name
        name = settings.served_model_name or public_name(source)
        models = {name: _BASE_MODEL} | {adapter: adapter for adapter in adapter_sources(settings)}
        most = info.get("max_concurrent_requests") or OWN_QUEUE
        planned = launch.slots if launch else None
        slots = min(settings.max_concurrency or planned or most, most)
        context = info.get("max_total_tokens") or settings.max_model_len
        self._most_stops = info.get("max_stop_sequences", self._most_stops)
        return Profile(models, slots, context, reads=await self._parts_read(client))

    async def _parts_read(self, client: Client) -> frozenset[str]:
        """TGI refuses a broken picture if the model has vision, and else reads the link as text."""
        status, _ = await client.probe(TOKENIZE, {"inputs": "![](none)"})
        return frozenset() if status == 200 else frozenset({"image_url"})

    def translate(self, request: Request, profile: Profile) -> None:
        requests.translate(request)

    def prefers_stream(self, request: Request) -> bool:
        return request.generates and "stop" in request.fields  # `finish` cuts the stop string off

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        reply = await client.json(request.path, request.body)
        if request.path == TOKENIZE:
            return {"tokens": [token["id"] for token in reply], "count": len(reply)}
        if request.generates:
            replies.tidy(reply, replies.new_id(), is_streamed=False)
        return reply

    def finish(self, ask: Ask, request: Request, profile: Profile) -> Events:
        if not (request.generates and stops.wanted(request)):
            return ask(request.fields)
        # TGI takes few stop strings, leaves one in the text, and notices one only at the end of a token.
        body = {**request.fields, "stop": request.fields["stop"][: self._most_stops]}
        return stops.cut_and_count(ask, body, request)

    def stream(self, client: Client, request: Request, profile: Profile) -> Events:
        if request.generates:
            return self._generate(client, request, profile)
        return super().stream(client, request, profile)

    async def explain(self, error: StokerError, client: Client, request: Request) -> StokerError:
        for words, kind in _REFUSALS.items():
            if type(error) is EngineError and error.message.startswith(words):
                error = kind(error.message)
        return await super().explain(error, client, request)

    async def _generate(self, client: Client, request: Request, profile: Profile) -> Events:
        if "tools" in request.fields:  # TGI's streamed calls have no finish reason, so ask for a whole reply
            plain = Request(request.path, {**request.fields, "stream": False})
            yield Event(None, replies.as_chunk(await self.send(client, plain, profile)))
            return
        answer_id = replies.new_id()
        async with contextlib.aclosing(client.events(request.path, self.streamed(request))) as events:
            async for event in events:
                replies.tidy(event.data, answer_id, is_streamed=True)
                yield Event(None, event.data)
