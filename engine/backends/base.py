"""What Stoker asks of a kind of engine. On its own, this class is a plain OpenAI server."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine.calls import retrieval, scores
from engine.calls.client import Client, runs_model
from engine.calls.continuing import Continuation, Demand
from engine.calls.errors import no_model, overflow_in, refusal_in
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch, Planner
from engine.models import public_name
from engine.runtime.diagnosis import Patterns, first_match
from utils.errors import EngineDied, EngineError, InvalidRequest, StokerError
from utils.routes import COMPLETIONS, EMBEDDINGS, ENGINE_ROUTES, RERANK, Task
from utils.settings import Settings
from utils.sse import Events

Ask = Callable[[dict[str, Any]], Events]  # one streamed call to the engine, with this body
Call = Callable[[Request], Events]  # `stream`, with the client and the profile given


class Benchmark(NamedTuple):
    """The load that measures an engine, where a platform wants a score."""

    route: str = COMPLETIONS
    tokens: int = 500
    concurrency: int = 10


class Backend:
    name = "OpenAI-compatible server"
    health_path = "/health"
    default_slots = 8
    benchmark = Benchmark()
    normalised = False  # Stoker gives the replies their model name, and asks streams for usage
    fans_out = False  # the engine needs one request per choice
    reports_slots = False  # `inspect` is cheap and reads the slots from the server, so it is repeated
    native_routes: tuple[str, ...] = ()  # routes of another dialect that the engine serves itself
    extra_fields: frozenset[str] = frozenset()  # optional completions fields that the engine honours
    unfiltered: Mapping[str, Any] = {}  # fields that turn off the sampling filters that it applies unasked
    handles_stops = True  # False has a dialect match stop strings itself, where it can
    needs_pictures = True  # False leaves a request's pictures as they came, and fetches none
    reads_markdown_pictures = False  # the engine takes `![](link)` in any text for a picture, and fetches it
    media_domains: tuple[str, ...] = ()  # if the engine's flags name any, pictures come only from these
    variable_prefixes: tuple[str, ...] = ()  # of the variables that configure the engine, as far as known
    key_variable: str | None = None  # makes the server ask for a key
    key_flags: tuple[str, ...] = ()  # make it ask on the routes that `key_variable` leaves open
    speculates = False  # `plan` honours NGRAM_SPECULATION
    loads_on_demand = False  # `plan` honours `planner.on_demand`, and calls `planner.reserve`
    loads_adapters_live = False  # by `load_adapter`. If not, the engine is restarted with them
    reads_gguf = False
    side_tasks: frozenset[Task] = frozenset()  # what `plan` can start it for, as `planner.task`
    patterns = Patterns()  # what its errors and log lines mean. With none, those of every known engine apply
    log_filter: type | None = None  # built from LOG_CONTENT, then called as `log_line`

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._log_filter = self.log_filter(settings.log_content) if self.log_filter else None
        self._scale = scores.Scale()

    # Starting the engine

    def plan(self, planner: Planner) -> Launch:
        """The command to run. It may block: this is where weights and programs are fetched."""
        raise NotImplementedError

    def names_a_model(self) -> bool:
        """Whether the engine's own flags or variables name a model, in place of MODEL_NAME."""
        return False

    def fetch(self, planner: Planner) -> Launch:
        """Put everything that a start needs on disk, so that it needs no network. It blocks."""
        return self.plan(dataclasses.replace(planner, fetching=True))

    async def load(self, client: Client, launch: Launch | None) -> bool:
        """Make a server that answers ready for its first job. True if that changed its list of models.

        Here and in `inspect`, `launch` is None if Stoker did not start the server.
        """
        return False

    async def load_adapter(self, client: Client, name: str, path: Path) -> None:
        raise NotImplementedError

    async def unload_adapter(self, client: Client, name: str) -> None:
        raise NotImplementedError

    def exited_silently(self, output: Sequence[str]) -> bool:
        """Whether an engine that exited while starting dropped the lines that say why."""
        return False

    def why_on_cpu(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        """Why some or all of the model runs on the CPU, or None. A `NoGpu` ends the start on a platform."""
        return None

    def advice(self, output: Sequence[str]) -> str | None:
        """A warning that follows from the output of an engine that has started."""
        return None

    def log_line(self, line: str) -> tuple[int, str]:
        """The level and text under which to log a line that the engine prints while it serves."""
        return self._log_filter(line) if self._log_filter else (logging.INFO, line)

    # Knowing the engine

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        """Whether this entry of /v1/models comes from this kind of engine."""
        return False

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        """Learn the models, slots and context. `listing` is the `data` of /v1/models."""
        settings = self.settings
        names = [entry["id"] for entry in listing]
        public = settings.served_model_name
        if settings.model_name and not public:
            public = public_name(settings.model_name)
        # The engine's own name for the default model: the one that the settings give, or else its first.
        own = next((name for name in (public, settings.model_name, *names) if name in names), public)
        models = {public or own: own} if own else {}
        models.update({name: name for name in names if name != own})
        slots = settings.max_concurrency or (launch.slots if launch else None) or self.default_slots
        return Profile(models, slots, settings.max_model_len, listing)

    # Calling the engine

    def runs_as_chat(self, request: Request, profile: Profile) -> bool:
        """Whether Stoker must answer this Messages or Responses request by way of chat."""
        return False

    def translate(self, request: Request, profile: Profile) -> None:
        """Rewrite the body for this engine, or raise. Replace nested values; they are the caller's."""

    def picture_prompt(self, texts: Sequence[str], pictures: Sequence[str]) -> dict[str, Any] | None:
        """A completion's fields, with a base64 picture between each two texts. None if it can hold none."""
        return None

    def needs_slot(self, request: Request) -> bool:
        """False if the engine answers without running its model, and so even while every slot is busy."""
        return request.body is not None and runs_model(request.path)

    def demand(self, request: Request) -> Demand:
        """Its `prompt_tokens` is a quick upper bound, which only a pool needs."""
        return Demand()

    async def count_prompt(self, client: Client, request: Request, profile: Profile) -> int:
        """A closer bound than `demand` gives. It takes no slot, and raises nothing."""
        return self.demand(request).prompt_tokens

    async def busy_slots(self, client: Client) -> int | None:
        """How many slots the engine is working on, if it says."""
        return None

    def prefers_stream(self, request: Request) -> bool:
        """Whether to stream this plain request from the engine and join the chunks."""
        return False

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        if request.path in RERANK:
            return await self._scale.rerank(client, request.path, request.fields)
        if request.path == EMBEDDINGS and not self.normalised:  # else it has been checked already
            retrieval.check_token_ids(request.fields)
        return await client.json(request.path, request.body)

    async def prepare(self, client: Client, request: Request, profile: Profile) -> None:
        """Complete a streamed request with what only the engine can tell. Called before each `finish`."""

    def finish(self, ask: Ask, request: Request, profile: Profile) -> Events:
        """The whole answer, from one or more calls: stop strings, schema checks, forced calls and echo."""
        return ask(request.fields)

    def stream(self, client: Client, request: Request, profile: Profile) -> Events:
        """One call, as OpenAI's chunks. What spans the answer belongs in `finish`."""
        return client.events(request.path, self.streamed(request))

    def continuation(self, call: Call, request: Request, profile: Profile) -> Continuation | None:
        """What lets the answer to `call(request)` pause and go on. None if the engine cannot do that."""
        return None

    def streamed(self, request: Request) -> dict[str, Any]:
        """The body as a streaming one, which asks for usage if replies are normalised."""
        body = {**request.fields, "stream": True}
        if self.normalised and request.generates:
            body["stream_options"] = {**(body.get("stream_options") or {}), "include_usage": True}
        return body

    async def explain(self, error: StokerError, client: Client, request: Request) -> StokerError:
        """The error to report for a failure of `send` or `stream`."""
        if first_match(self.patterns.wrong_model, [error.message]):
            return no_model(request.path) or error
        overflow = overflow_in(error.message, self.patterns.overflows)
        if overflow:
            if request.prompt_index is not None:
                overflow.message += f" This is about `prompt[{request.prompt_index}]`."
            return overflow
        quotes_the_engine = type(error) in (EngineError, InvalidRequest) and request.path in ENGINE_ROUTES
        if quotes_the_engine and self.normalised:  # a server of unknown kind words its errors in other ways
            return refusal_in(error.message, self.patterns) or error
        return error

    def hits_every_request(self, error: StokerError) -> bool:
        """Whether this failure hits all that the engine holds, so that a request may not be to blame."""
        signs = ("out of memory|CUDA error", *self.patterns.shared_failures, *self.patterns.deaths)
        return isinstance(error, EngineDied) or bool(first_match(signs, [error.message]))
