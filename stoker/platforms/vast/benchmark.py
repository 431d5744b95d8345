"""The start-up benchmark, whose score tells Vast how many tokens a second this worker does."""

import contextlib
import dataclasses
import hashlib
import logging
import math
import os
import random
import tempfile
from pathlib import Path
from typing import Any

from engine.backends.base import Backend, Benchmark
from engine.calls.profile import Profile
from engine.engines import Engines
from engine.runtime.machine import Machine, thread_limit
from stoker.platforms.vast.settings import VastSettings
from utils import jsonio
from utils.routes import CHAT, COMPLETIONS, EMBEDDINGS, GENERATE, RERANK
from utils.settings import Settings

log = logging.getLogger("stoker")

_TEMPLATE_TOKENS = 64  # room for a chat template
_MAX_DEFAULT_CONCURRENCY = 256  # more would lengthen the start, and no longer raise the score
_TOKENS_PER_WORD = 1.25
_SCORE_VERSION = 2  # raise it when the score is computed differently, so that saved ones are not used
_WORDS = """
    air animal answer apple autumn bank bird black blue boat book box bread bridge bright build carry chair
    child city clear clock cloud cold corn dance dark deep door dream drive early earth east engine farm fast
    field find fire fish floor follow forest friend garden glass gold grass green grow hand heavy hill horse
    house iron island keep king lake large late learn letter light long map market metal milk moon morning
    mountain music night north ocean old open paper plant quiet rain read red river road rock round salt sand
    school ship silver sing sleep slow small snow song south spring star stone story summer sun table town
    train tree valley village voice walk wall warm water west wheel white wind window winter wood write young
""".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Plan:
    route: str
    words: int
    tokens: int
    concurrency: int
    runs: int
    ignore_eos: bool  # whether the engine can be made to write all of `tokens`
    asks_for_details: bool = False  # TGI counts its tokens only there

    def payload(self) -> dict[str, Any]:
        """A new prompt each time, so that no prefix cache helps."""
        text = " ".join(random.choices(_WORDS, k=self.words))
        if self.route == GENERATE:
            details = {"details": True} if self.asks_for_details else {}
            return {"inputs": text, "parameters": {"max_new_tokens": self.tokens, **details}}
        if self.route == EMBEDDINGS:
            return {"input": text}
        if self.route in RERANK:
            return {"query": random.choice(_WORDS), "documents": [text]}
        prompt = {"messages": [{"role": "user", "content": text}]} if self.route == CHAT else {"prompt": text}
        to_the_limit = {"ignore_eos": True} if self.ignore_eos else {}
        return {**prompt, "max_tokens": self.tokens, **to_the_limit}


def route(settings: VastSettings, engines: Engines) -> str:
    """The one that is set, else the first that is open to callers and has a model."""
    if settings.vast_benchmark_route:
        return settings.vast_benchmark_route
    usual = engines.link().backend.benchmark.route
    allowed = engines.settings.allowed_routes
    for candidate in (usual, COMPLETIONS, CHAT, EMBEDDINGS, *RERANK):
        is_open = not allowed or candidate in allowed
        if is_open and engines.link(candidate).has_model_for(candidate):
            return candidate
    return usual


def plan(settings: VastSettings, backend: Backend, context: int | None, slots: int) -> Plan:
    """A plan that the context cannot hold is scaled down to fit."""
    usual = backend.benchmark
    route = settings.vast_benchmark_route or usual.route
    words = settings.vast_benchmark_words
    tokens = settings.vast_benchmark_tokens or usual.tokens
    needed = words * _TOKENS_PER_WORD + (0 if route in (EMBEDDINGS, *RERANK) else tokens)
    room = max(context - _TEMPLATE_TOKENS, context / 2) if context else math.inf
    if room < needed:
        share = room / needed
        words = max(1, int(words * share))
        tokens = max(1, int(tokens * share))
    # With fewer requests than slots the engine idles, and with more, the last ones run nearly alone.
    has_own_limit = usual.concurrency != Benchmark().concurrency
    most = usual.concurrency if has_own_limit else _MAX_DEFAULT_CONCURRENCY
    return Plan(
        route,
        words,
        tokens,
        concurrency=settings.vast_benchmark_concurrency or min(slots, most),
        runs=settings.vast_benchmark_runs,
        ignore_eos="ignore_eos" in backend.extra_fields,
        asks_for_details=route in backend.native_routes,
    )


def score_file(plan: Plan, settings: Settings, engine: str, profile: Profile, machine: Machine) -> Path:
    """The file for the score of this model, engine, GPU and plan. It exists only if it holds a valid one."""
    own_name = next(iter(profile.models.values()), None)
    entry = next((entry for entry in profile.listing if entry["id"] == own_name), {})
    facts = [
        [settings.model_name, settings.model_revision, profile.served, own_name],
        # What tells two models of one name apart on vLLM, llama.cpp, Ollama and TGI.
        [entry.get("root"), entry.get("meta"), profile.digest, os.environ.get("MODEL_ID")],
        [engine, settings.engine_command, settings.engine_args, profile.slots, profile.context],
        [machine.gpus, machine.usable_gpus or thread_limit() or os.cpu_count()],
        dataclasses.astuple(plan),
        _SCORE_VERSION,
    ]
    folder = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.mkdtemp())
    path = folder / f".has_benchmark.{hashlib.sha256(jsonio.dumps(facts)).hexdigest()[:16]}"
    with contextlib.suppress(OSError, ValueError):
        if 0 < float(path.read_text()) < math.inf:
            return path
    path.unlink(missing_ok=True)  # the SDK would fail at every start on a file that a kill cut short
    return path
