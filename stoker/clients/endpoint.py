"""Where a run's requests go: to a URL, or to the project in the working folder, started for the run."""

import contextlib
import functools
from collections.abc import AsyncIterator

from stoker.clients import project
from stoker.clients.client import Client
from stoker.clients.dialects.generate import NO_CHAT
from stoker.clients.errors import ClientError
from stoker.clients.options import Options
from stoker.clients.target import Target

_MAIN_MODEL = "stoker"  # a worker takes this name, and does not list it


class Endpoint:
    """Building one checks the options, and starts nothing. A URL's route may turn `chat` or `embed` on."""

    def __init__(self, url: str | None, options: Options, *, keep_jobs: bool = False) -> None:
        self.model: str | None = options.model or options.extra_body.get("model")
        self.base = ""  # the URL as it may be shown and stored. A project has none that lasts
        self.slots: int | None = None  # of a project, once it has started
        self._options = options
        self._keep_jobs = keep_jobs
        self._given: Client | None = None
        if url is not None:
            target = Target.parse(url, options.dialect)
            self.base = target.base
            self._given = self._client_for(url, self._key_for(target))
            options.chat = options.chat or target.chat
            options.embed = options.embed or target.embeds
        elif options.api_key or options.dialect:
            raise ClientError("--api-key and --dialect are for a running endpoint: give its URL too.")
        takes_chat = self._given is None or self._given.takes_chat
        if options.chat and not takes_chat:
            raise ClientError(NO_CHAT)
        if options.embed and (options.chat or not takes_chat):
            raise ClientError(
                "--embed goes with neither chat nor a /generate endpoint: use the server's /v1 URL."
            )

    @property
    def is_project(self) -> bool:
        return self._given is None

    @property
    def weights(self) -> str | None:
        """What a project would load for this run. Of a URL it is not known."""
        return self._models.weights(self.model, self._options.embed) if self.is_project else None

    @functools.cached_property
    def _models(self) -> project.Models:
        return project.read_models()

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Client]:
        if self._given:
            async with self._given as client:
                yield client
            return
        async with project.serving() as server, self._client_for(server.url, server.key) as client:
            self.slots = server.slots
            await self._check_served(client)
            yield client

    async def _check_served(self, client: Client) -> None:
        """Stoker answers an unknown name with its main model, whose answers would pass for the other's."""
        if not self.model or self._models.loads_on_demand:
            return
        listed = await client.list_models()
        if listed and self.model not in (*listed, _MAIN_MODEL):
            raise ClientError(
                f"The project serves {', '.join(listed)}, and not --model {self.model}. "
                "To start another model, set MODEL_NAME, or `model` in stoker.toml."
            )

    def _key_for(self, target: Target) -> str | None:
        """The flag wins over the environment, and that over .env."""
        given = self._options.api_key
        if given is not None or target.key(None):
            return given
        return target.key_in_file(project.keys_in_dotenv())

    def _client_for(self, url: str, key: str | None) -> Client:
        return Client(
            url,
            api_key=key,
            model=self.model,
            dialect=self._options.dialect,
            timeout=self._options.timeout,
            retries=self._options.retries,
            keep_jobs=self._keep_jobs,
        )
