"""Calls that manage an Ollama server: pulling, loading, and asking what a model can do."""

import contextlib
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.backends.ollama import store
from engine.backends.ollama.launch import Origin
from engine.backends.ollama.log import PATTERNS
from engine.backends.ollama.template import ChatTemplate
from engine.calls.client import Client
from engine.calls.errors import error_from
from engine.launch import Launch
from engine.models.progress import Display
from engine.runtime.diagnosis import Cause
from utils import aio, jsonio
from utils.errors import (
    BadProjector,
    ConfigError,
    EngineError,
    EngineUnavailable,
    HostError,
    OutOfMemory,
    StartupError,
    StokerError,
)
from utils.settings import Settings

log = logging.getLogger("stoker.engine")

# Before 0.30 these architectures run on Ollama's own sampler, which has no penalties.
_OWN_SAMPLER = re.compile(
    r"deepseek(2|ocr)|gemma[34]|gpt-?oss|laguna|llama4|mistral3|mllama|nemotron_h|olmo3|qwen(25vl|3)"
    r"|glm(4moelite|ocr)|lfm2"
)
_NO_SUCH_MODEL = re.compile(
    r"file does not exist|invalid model name|manifest unknown|unauthorized|: 40[0134]\b|: 412\b", re.I
)


@dataclass(frozen=True)
class Card:
    """What one stored model can do."""

    capabilities: frozenset[str]
    parameters: frozenset[str]  # the options for which it has defaults of its own
    template: ChatTemplate | None  # if Stoker has to render its prompts
    penalises: bool
    parallel: bool = True


async def lines(client: Client, path: str, body: Any) -> AsyncGenerator[dict[str, Any], None]:
    """The objects in one of Ollama's streams, which has one on each line. An error among them is raised."""
    unfinished = b""
    async with contextlib.aclosing(client.chunks(path, body)) as chunks:
        async for chunk in chunks:
            *whole, unfinished = (unfinished + chunk).split(b"\n")
            for line in filter(None, whole):
                try:
                    data = dict(jsonio.loads(line))
                except (ValueError, TypeError):
                    raise EngineError("Ollama sent a line that is not a JSON object.", status=502) from None
                if data.get("error"):
                    raise error_from(200, data)
                yield data


async def card(client: Client, model: str) -> Card:
    shown = await client.json("/api/show", {"model": model})
    version = (await client.json("/api/version", None)).get("version", "")
    family = (shown.get("details") or {}).get("family", "")
    return Card(
        frozenset(shown.get("capabilities") or ()),
        frozenset(re.findall(r"^\w+", shown.get("parameters", ""), re.MULTILINE)),
        ChatTemplate.carried_by(shown.get("template", "")),
        penalises=not (re.match(r"0\.[12]?\d\.", version) and _OWN_SAMPLER.match(family)),
        parallel=not store.ONE_AT_A_TIME.match(family),
    )


async def loaded(client: Client) -> list[dict[str, Any]]:
    """The models in memory, with `name`, `context_length`, `size` and `size_vram`."""
    return list((await client.facts("/api/ps")).get("models") or ())


async def load(client: Client, origin: Origin, options: dict[str, Any]) -> None:
    """Put the model in memory for good. The embedding route loads a model of any kind."""
    body = {"model": origin.stored_as, "keep_alive": -1, "options": options}
    status, reply = await client.probe("/api/embed", body, client.settings.startup_timeout)
    if status == 0:
        raise EngineUnavailable(f"Ollama went away as it loaded {origin.name}.")
    if status == 200:
        return
    said = error_from(status, reply).message
    opening = f"Ollama could not load {origin.name}: {said}."
    if re.search(r"memory|alloc|signal: killed", said, re.IGNORECASE):
        raise OutOfMemory(f"{opening} Lower MAX_MODEL_LEN or MAX_CONCURRENCY, or use a larger GPU.")
    if re.search(
        r"unable to load model|architecture|invalid|unsupported|compatible|EOF$|tensor|projector", said
    ):
        # With a projector, Ollama falls back on an older runner, which lacks some architectures.
        kind = BadProjector if origin.weights and origin.weights.projector else ConfigError
        raise kind(f"{opening} The file is damaged (check MODEL_NAME), or {Cause.TOO_OLD.value}.")
    raise HostError(opening)


async def pull(client: Client, origin: Origin) -> None:
    async with _locked(origin.store):
        if origin.store and store.has(origin.store, origin.stored_as):
            return
        log.info("Pulling %s", origin.name)
        body = {"model": origin.name, "insecure": origin.name.startswith("http://")}
        status = None
        try:
            with contextlib.closing(Display()) as display:
                async with contextlib.aclosing(lines(client, "/api/pull", body)) as steps:
                    async for step in steps:
                        status = step.get("status")
                        total = step.get("total", 0)
                        if total > 1e6:
                            display.update(f"{origin.name}, {status}", step.get("completed", 0), total)
        except StokerError as error:
            raise _pull_failure(origin, error.message) from None
        if status != "success":
            raise _pull_failure(origin, "the download ended early")


def _pull_failure(origin: Origin, said: str) -> StartupError:
    opening = f"Ollama cannot pull {origin.name!r} (MODEL_NAME): {' '.join(said.split()).rstrip('.')}."
    on_hub = f" It was first tried on the Hub. {origin.hub_refusal}" if origin.hub_refusal else ""
    if _NO_SUCH_MODEL.search(said):
        return ConfigError(f"{opening} No such model is open to this worker. Use {store.FORMS}.{on_hub}")
    if re.search(r"no space left|quota|read-only|permission denied", said):
        return HostError(f"{opening} Free some space, or set STOKER_CACHE to another disk.")
    return HostError(f"{opening} Its registry may be out of this machine's reach.{on_hub}")


@contextlib.asynccontextmanager
async def _locked(folder: Path | None) -> AsyncIterator[None]:
    """Two servers that pulled into one store would write to the same partial files."""
    async with contextlib.AsyncExitStack() as stack:
        if folder:
            from filelock import AsyncFileLock

            try:
                folder.mkdir(parents=True, exist_ok=True)
                await stack.enter_async_context(AsyncFileLock(folder / ".pull.lock", run_in_executor=False))
            except OSError as error:
                raise HostError(f"Cannot write to {folder}: {error}. Check STOKER_CACHE.") from None
        yield


async def pull_alone(launch: Launch, origin: Origin, settings: Settings) -> None:
    """Pull with a server that lives only for that, and never loads the model."""
    process = launch.start()

    async def pulls() -> None:
        found = await aio.until(lambda: re.search(r"Listening on ([\d.:]+)", "\n".join(list(process.output))))
        process.log_line = lambda line: (logging.DEBUG, line)
        client = Client(f"http://{found[1]}", None, settings)
        try:
            await pull(client, origin)
        finally:
            await client.close()

    try:
        await aio.first_of(process.fails("Ollama", PATTERNS), pulls())
    finally:
        await process.stop()
    # Under `stoker fetch`, this also hashes the new files and records them.
    if not store.holding(origin.name, settings, mend=True):
        raise _pull_failure(origin, "its files arrived damaged")
