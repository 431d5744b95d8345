"""What Stoker asks of a kind of engine. On its own, this class is a plain OpenAI server."""

import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from engine.calls.client import Client, Event
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch, Planner
from utils.settings import Settings


class Backend:
    name = "OpenAI-compatible server"
    known = False  # its habits are known, so requests and replies are brought to one form
    fans_out = False  # it needs one request per choice
    health_path = "/health"
    default_slots = 8

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    # Starting it

    def plan(self, planner: Planner) -> Launch:
        """The command to run. It may block: this is where weights and programs are fetched."""
        raise NotImplementedError

    def fetch(self, planner: Planner) -> Launch:
        """Put everything that a start needs on disk, so that it needs no network. It blocks."""
        return self.plan(planner)

    async def load(self, client: Client, launch: Launch | None) -> bool:
        """Make a server that answers ready for its first job. True if that changed its list of models.

        Here and in `inspect`, `launch` is None if Stoker did not start the server.
        """
        return False

    def lost_its_last_words(self, output: Sequence[str]) -> bool:
        """Whether an engine that exited while starting dropped the lines that say why."""
        return False

    def cpu_share(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        """Why some or all of the model runs on the CPU, or None if all of it is on the GPU."""
        return None

    def log_line(self, line: str) -> tuple[int, str]:
        """The level and text under which to log a line that the engine prints while it serves."""
        return logging.INFO, line

    # Knowing it

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        """Whether this entry of /v1/models comes from this kind of engine."""
        return False

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        """Learn the models, slots and context. `listing` is the `data` of /v1/models."""
        settings, names = self.settings, [entry["id"] for entry in listing]
        public = settings.served_model_name
        if settings.model_name and not public:
            from engine.models import public_name

            public = public_name(settings.model_name)
        own = next((name for name in (public, settings.model_name, *names) if name in names), public)
        models = {public or own: own} if own else {}
        models.update({name: name for name in names if name != own})
        slots = settings.max_concurrency or (launch and launch.slots) or self.default_slots
        return Profile(models, slots, settings.max_model_len, listing)

    # Calling it

    def translate(self, request: Request, profile: Profile) -> None:
        """Rewrite the body for this engine, or raise. Replace nested values; they are the caller's."""

    def assembles(self, request: Request) -> bool:
        """Whether to stream this plain request from the engine and join the chunks."""
        return False

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        return await client.json(request.path, request.body)

    def stream(self, client: Client, request: Request, profile: Profile) -> AsyncGenerator[Event, None]:
        return client.events(request.path, self.streamed(request))

    def streamed(self, request: Request) -> dict[str, Any]:
        """The body as a streaming one, which asks a known engine for usage."""
        body = {**request.fields, "stream": True}
        if self.known and request.generates:
            body["stream_options"] = {**(body.get("stream_options") or {}), "include_usage": True}
        return body
