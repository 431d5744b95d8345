"""Ollama as a backend: what to serve, and which of its own routes answers each of Stoker's."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from engine.backends.base import Ask, Backend
from engine.backends.common import repairs, stops
from engine.backends.common.constraints import passes
from engine.backends.ollama import embedding, replies, requests, server, sizing, store
from engine.backends.ollama.launch import Origin, load_options, plan
from engine.backends.ollama.log import PATTERNS, LogFilter
from engine.calls.client import Client
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import LOOPBACK, Launch, Planner
from engine.models import public_name
from engine.runtime.diagnosis import NoGpu
from utils.errors import ConfigError, StokerError
from utils.routes import AS_CHAT, EMBEDDINGS, Task
from utils.sse import Event, Events


class Ollama(Backend):
    name = requests.NAME
    patterns = PATTERNS
    log_filter = LogFilter
    normalised = True
    fans_out = True
    extra_fields = frozenset({"logprobs"})
    variable_prefixes = ("OLLAMA_",)
    side_tasks = frozenset({Task.EMBEDDING})
    health_path = "/api/version"
    _origin: Origin
    _must_embed = False
    _cards: dict[str, server.Card]
    _embedders: dict[str, embedding.Embedder]
    _options: dict[str, Any]  # that the model was loaded with. A request with others would load it again
    _loaded: dict[str, Any]  # the default model's entry in /api/ps

    def plan(self, planner: Planner) -> Launch:
        launch, origin = plan(planner)
        self._must_embed = planner.task is Task.EMBEDDING
        is_missing = bool(origin.store and not store.has(origin.store, origin.stored_as))
        # An embedding model is pulled ahead of its server's start, because a BERT runs from a copy.
        if is_missing and (planner.fetching or self._must_embed) and not planner.dry_run:
            any_port = dataclasses.replace(launch, env=launch.env | {"OLLAMA_HOST": f"{LOOPBACK}:0"})
            asyncio.run(server.pull_alone(any_port, origin, self.settings))
        self._origin = embedding.prepared(origin, planner)
        launch.env["OLLAMA_MODELS"] = str(self._origin.store)
        return launch

    async def load(self, client: Client, launch: Launch | None) -> bool:
        stored = [entry["name"] for entry in (await client.json("/api/tags", None)).get("models") or ()]
        if launch is None:
            self._origin = self._attached(stored, await server.loaded(client))
        missing = not any(store.same(name, self._origin.stored_as) for name in stored)
        if missing:
            await server.pull(client, self._origin)
        defaults = sizing.default_options(launch.fit) if launch else {}
        self._options = defaults | load_options(self.settings)
        await server.load(client, self._origin, self._options)
        return missing

    def _attached(self, stored: list[str], loaded: list[dict[str, Any]]) -> Origin:
        name = self.settings.model_name
        if not name:
            if not stored:
                raise ConfigError(
                    "The Ollama at ENGINE_URL has no model. Set MODEL_NAME to one that it can pull."
                )
            first = loaded[0]["name"] if loaded else stored[0]
            return Origin(first.removesuffix(":latest"), first)
        imported = store.imported_name(name)
        if imported in stored:  # by the Stoker that started this server
            return Origin(name, imported)
        if os.path.isfile(name) or not store.full_name(name):
            raise ConfigError(
                f"Cannot use {name!r} (MODEL_NAME): with ENGINE_URL it must be an Ollama name, such as "
                "llama3.2:1b or hf.co/owner/repository:QUANT. To import a GGUF, leave ENGINE_URL unset."
            )
        return Origin(name, name)

    def why_on_cpu(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        size = self._loaded.get("size", 0)
        on_gpu = self._loaded.get("size_vram", 0)
        if not on_gpu:
            reason = "Ollama put none of it on the GPU: it may be a CPU build, or the driver may be too old"
            return reason if load_options(self.settings).get("num_gpu") == 0 else NoGpu(reason)
        if on_gpu < size:
            return f"only {on_gpu * 100 // size}% of it is on the GPU. Lower MAX_MODEL_LEN or MAX_CONCURRENCY"
        return None

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        """Ollama's ids always have a tag, and the owner is the name's user."""
        *owners, model = entry["id"].split("/")
        return ":" in model and entry.get("owned_by") == (owners[-1] if owners else "library")

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        profile = await super().inspect(client, listing, launch)
        origin = self._origin
        names = [entry["id"] for entry in listing]
        default = next((name for name in names if store.same(name, origin.stored_as)), origin.stored_as)
        profile.models = {self.settings.served_model_name or public_name(origin.name): default}
        if launch is None:  # a job may choose any model that this server has
            for name in names:
                if name != default:
                    profile.models.setdefault(name.removesuffix(":latest"), name)

        self._loaded = await _in_memory(client, default)
        profile.context = self._loaded.get("context_length") or profile.context
        profile.digest = self._loaded.get("digest")

        card = await server.card(client, default)
        self._cards = {default: card}
        self._embedders = {}
        if not card.parallel:
            profile.slots = 1
        if self._must_embed and "embedding" not in card.capabilities:
            raise ConfigError(f"Cannot use {origin.name!r} (MODEL_NAME): it is no embedding model.")
        if len(profile.models) == 1:
            profile.reads = frozenset({"image_url"} if "vision" in card.capabilities else ())
            if "embedding" in card.capabilities:
                profile.lacks = frozenset({Task.GENERATION})
        return profile

    def translate(self, request: Request, profile: Profile) -> None:
        requests.translate(request, profile.reads)

    def runs_as_chat(self, request: Request, profile: Profile) -> bool:
        return request.path in AS_CHAT  # Ollama's own Messages and Responses always cut a long prompt

    def picture_prompt(self, texts: Sequence[str], pictures: Sequence[str]) -> dict[str, Any]:
        tagged = [f"{text}[img-{number}]" for number, text in enumerate(texts[:-1])]
        return {"prompt": "".join(tagged) + texts[-1], "images": pictures}

    def prefers_stream(self, request: Request) -> bool:
        return request.generates

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        if request.path != EMBEDDINGS:
            return await super().send(client, request, profile)
        model = request.fields["model"]
        if model not in self._embedders:
            self._embedders[model] = await embedding.Embedder.of(client, model)
        context = profile.context if model == next(iter(profile.models.values())) else None
        body = _with_keep_alive({**request.fields, "options": self._options}, profile)
        return replies.embeddings(await self._embedders[model].send(client, body, context), request.fields)

    def finish(self, ask: Ask, request: Request, profile: Profile) -> Events:
        def answer(body: dict[str, Any]) -> Events:
            return passes.answer(ask, body, request, has_tool_grammars=False)

        if not request.generates:
            return ask(request.fields)
        if request.names_stop and stops.wanted(request):  # Ollama does not say which stop string it hit
            events = stops.cut_and_count(answer, {**request.fields, "stop": []}, request)
        else:
            events = answer(request.fields)
        return repairs.repaired(events, request)

    def stream(self, client: Client, request: Request, profile: Profile) -> Events:
        if request.generates:
            return self._generate(client, request, profile)
        return super().stream(client, request, profile)

    async def _generate(self, client: Client, request: Request, profile: Profile) -> Events:
        model = request.fields["model"]
        if model not in self._cards:
            self._cards[model] = await server.card(client, model)
        path, body = requests.call(request, self._cards[model], self._options)
        chunks = replies.Chunks(request)
        async with contextlib.aclosing(server.lines(client, path, _with_keep_alive(body, profile))) as lines:
            async for line in lines:
                yield Event(None, chunks.of(line))
        chunks.check_end()

    async def explain(self, error: StokerError, client: Client, request: Request) -> StokerError:
        if "input length exceeds" in error.message:
            loaded = await _in_memory(client, request.fields.get("model", ""))
            limit = loaded.get("context_length") or self._loaded.get("context_length")
            if limit:
                return replies.overflow(limit)
        return await super().explain(replies.reclassified(error), client, request)


def _with_keep_alive(body: dict[str, Any], profile: Profile) -> dict[str, Any]:
    """Each request resets how long its model stays in memory. The default model stays for good."""
    is_default = body["model"] == next(iter(profile.models.values()))
    return {**body, "keep_alive": -1} if is_default else body


async def _in_memory(client: Client, model: str) -> dict[str, Any]:
    return next((entry for entry in await server.loaded(client) if store.same(entry["name"], model)), {})
