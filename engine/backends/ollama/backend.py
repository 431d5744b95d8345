"""Ollama as a backend: what to serve, and which of its own routes answers each of Stoker's."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from engine import apis
from engine.backends.base import Backend
from engine.backends.common.ggml_log import Redactor
from engine.backends.common.repairs import Choice
from engine.backends.ollama import launch as launching
from engine.backends.ollama import replies, requests, server, store
from engine.backends.ollama.launch import Source
from engine.calls.client import Client, Event
from engine.calls.profile import Profile
from engine.calls.request import COUNT_TOKENS, EMBEDDINGS, RERANK, TOKENIZE, Request
from engine.launch import Launch, Planner
from engine.models import public_name
from utils.errors import ConfigError, InvalidRequest, StokerError, Unsupported
from utils.settings import Settings

_LOG_LINE = re.compile(r'time=\S+ level=(?P<level>\w+) source=(?P<file>\S+):\d+ msg=("[^":]*|\S+)')


class Ollama(Backend):
    name = requests.NAME
    known = True
    fans_out = True
    health_path = "/api/version"
    _source: Source

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._redact = Redactor(settings.log_content)

    def plan(self, planner: Planner) -> Launch:
        launch, self._source = launching.plan(planner)
        return launch

    def fetch(self, planner: Planner) -> Launch:
        launch = self.plan(dataclasses.replace(planner, port=0))
        source = self._source
        if source.store and not planner.dry_run and not store.has(source.store, source.stored_as):
            asyncio.run(server.pull_alone(launch, source, self.settings))
        return launch

    async def load(self, client: Client, launch: Launch | None) -> bool:
        stored = [entry["name"] for entry in (await client.json("/api/tags", None)).get("models") or ()]
        if launch is None:
            self._source = self._attached(stored, await server.loaded(client))
        missing = not any(store.same(name, self._source.stored_as) for name in stored)
        if missing:
            await server.pull(client, self._source)
        await server.load(client, self._source, launching.load_options(self.settings))
        return missing

    def _attached(self, stored: list[str], loaded: list[dict[str, Any]]) -> Source:
        if not (name := self.settings.model_name):
            if not stored:
                raise ConfigError(
                    "The Ollama at ENGINE_URL has no model. Set MODEL_NAME to one that it can pull."
                )
            first = loaded[0]["name"] if loaded else stored[0]
            return Source(first.removesuffix(":latest"), first)
        if (imported := store.imported_name(name)) in stored:  # by the Stoker that started this server
            return Source(name, imported)
        if os.path.isfile(name) or not store.full_name(name):
            raise ConfigError(
                f"Cannot use {name!r} (MODEL_NAME): with ENGINE_URL it must be an Ollama name, such as "
                "llama3.2:1b or hf.co/owner/repository:QUANT. To import a GGUF, leave ENGINE_URL unset."
            )
        return Source(name, name)

    def cpu_share(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        size, on_gpu = (profile.details["loaded"].get(name, 0) for name in ("size", "size_vram"))
        if not on_gpu:
            return "Ollama put none of it on the GPU: it may be a CPU build, or the driver may be too old"
        if on_gpu < size:
            return f"only {on_gpu * 100 // size}% of it is on the GPU. Lower MAX_MODEL_LEN or MAX_CONCURRENCY"
        return None

    def log_line(self, line: str) -> tuple[int, str]:
        redacted = self._redact(line)
        if line.startswith("[GIN]"):
            return logging.DEBUG, line
        if not (found := _LOG_LINE.match(line)):
            return redacted
        level = {"WARN": logging.WARNING, "ERROR": logging.ERROR}.get(found["level"], logging.INFO)
        # The scheduler's lines tell why a runner died. Details from elsewhere may quote a job.
        if self.settings.log_content or (found["file"] == "sched.go" and found["level"] != "TRACE"):
            return level, line
        return level, found[0] + '"' * ('msg="' in found[0])

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        """Its ids always have a tag, and the owner is the name's user."""
        *owners, model = entry["id"].split("/")
        return ":" in model and entry.get("owned_by") == (owners[-1] if owners else "library")

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        profile, source = await super().inspect(client, listing, launch), self._source
        names = [entry["id"] for entry in listing]
        own = next((name for name in names if store.same(name, source.stored_as)), source.stored_as)
        profile.models = {self.settings.served_model_name or public_name(source.name): own}
        for name in names if launch is None else ():
            if name != own:
                profile.models.setdefault(name.removesuffix(":latest"), name)
        loaded = await _in_memory(client, own)
        profile.context = loaded.get("context_length") or profile.context
        profile.details |= {"loaded": loaded, "options": launching.load_options(self.settings)}
        card = await server.card(client, own)
        profile.details["cards"] = {own: card}
        profile.slots = profile.slots if card.parallel else 1
        return profile

    def translate(self, request: Request, profile: Profile) -> None:
        if request.path in (TOKENIZE, *RERANK):
            raise Unsupported(
                f"{request.path} is not supported by Ollama. Use ENGINE=llama.cpp.", param="route"
            )
        if request.generates:
            requests.check(request)
        elif request.path == EMBEDDINGS:
            given = request.fields.get("input")
            if not given or not all(
                t and isinstance(t, str) for t in (given if isinstance(given, list) else [given])
            ):
                raise InvalidRequest("`input` must be text, or a list of texts, on Ollama.", param="input")

    def assembles(self, request: Request) -> bool:
        return request.generates

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        body = request.fields
        if request.path == EMBEDDINGS:
            own = {"truncate": False, **body, "options": profile.details["options"]}
            async with _explained(client, body["model"], profile):
                return replies.embeddings(await client.json("/api/embed", _kept(own, profile)), body)
        if request.path not in apis.ROUTES:
            return await super().send(client, request, profile)
        if request.path == COUNT_TOKENS:  # Ollama counts a prompt only by reading it
            request = dataclasses.replace(request, body={**body, "max_tokens": 1})
        over = _bridge(request)
        reply = await over.reply(self._generate(client, over.chat, profile))
        return {"input_tokens": reply["usage"]["input_tokens"]} if request.path == COUNT_TOKENS else reply

    def stream(self, client: Client, request: Request, profile: Profile) -> AsyncGenerator[Event, None]:
        if request.generates:
            return self._generate(client, request, profile)
        if request.path in apis.ROUTES:
            over = _bridge(request)
            return over.events(self._generate(client, over.chat, profile))
        return super().stream(client, request, profile)

    async def _generate(
        self, client: Client, request: Request, profile: Profile
    ) -> AsyncGenerator[Event, None]:
        model, cards = request.fields["model"], profile.details["cards"]
        if model not in cards:
            cards[model] = await server.card(client, model)
        path, body = requests.call(request, cards[model], profile.details["options"])
        chunks, choice = replies.Chunks(request), Choice(request)
        async with (
            _explained(client, model, profile),
            contextlib.aclosing(server.lines(client, path, _kept(body, profile))) as lines,
        ):
            async for line in lines:
                yield Event(None, choice.repair(chunks.of(line)))
        chunks.check_end()


def _bridge(request: Request) -> apis.Bridge:
    """Ollama's own /v1/messages and /v1/responses cannot be kept from cutting a prompt."""
    over = apis.Bridge(request)
    requests.check(over.chat)
    return over


def _kept(body: dict[str, Any], profile: Profile) -> dict[str, Any]:
    """Each request resets how long its model stays in memory. The default model stays for good."""
    is_default = body["model"] == next(iter(profile.models.values()))
    return {**body, "keep_alive": -1} if is_default else body


async def _in_memory(client: Client, model: str) -> dict[str, Any]:
    return next((entry for entry in await server.loaded(client) if store.same(entry["name"], model)), {})


@contextlib.asynccontextmanager
async def _explained(client: Client, model: str, profile: Profile) -> AsyncIterator[None]:
    try:
        yield
    except StokerError as error:
        if not replies.overflowed(error):
            raise replies.reclassified(error) from None
        limit = (await _in_memory(client, model)).get("context_length") or profile.context
        raise (replies.overflow(limit) if limit else error) from None
