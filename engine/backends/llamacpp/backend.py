"""llama.cpp's llama-server."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.backends.base import Ask, Backend, Call
from engine.backends.common import reasoning, repairs, stops
from engine.backends.common.constraints import passes
from engine.backends.common.ggml_log import Redactor
from engine.backends.llamacpp import adapters, continuing, counting, multimodal, replies, requests
from engine.backends.llamacpp.launch import plan
from engine.backends.llamacpp.log import PATTERNS
from engine.backends.llamacpp.options import Options
from engine.backends.llamacpp.prefixes import SharedPrefixes
from engine.backends.llamacpp.retrieval import Retriever
from engine.backends.llamacpp.sizing import NO_GPU
from engine.backends.llamacpp.templates import Templates
from engine.calls.client import Client
from engine.calls.continuing import Continuation, Demand, PoolFull
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch, Planner
from engine.models import gguf_metadata
from engine.models.model_info import ModelInfo
from engine.models.names import adapter_sources
from engine.runtime.diagnosis import first_match
from engine.runtime.machine import has_avx2
from utils.errors import EngineError, Overloaded, Unsupported
from utils.routes import AS_CHAT, COMPLETIONS, EMBEDDINGS, RERANK, TOKENIZE, Task
from utils.sse import Events

_PARTS = {"vision": "image_url", "audio": "input_audio", "video": "input_video"}
_CURRENT_BUILD = 12651  # the oldest that is known to lack the faults of the build that Stoker installs
_DEFAULT_SLOTS = 4  # of a server that was given no -np, and then they share a pool
# Where every token attends over the whole pool, an 8B model spends as long on this many as on its weights.
_CHEAP_POOL = 32768
_FILLS_A_SLOT = re.compile(r"/(completions?|infill|slots)\b")  # among EXTRA_ROUTES


class LlamaCpp(Backend):
    name = "llama.cpp"
    patterns = PATTERNS
    log_filter = Redactor
    normalised = True
    reports_slots = True
    speculates = True
    loads_on_demand = True
    reads_gguf = True
    fans_out = True  # llama-server refuses `n` above its slots, and counts the usage of one choice
    extra_fields = frozenset({"logprobs", "ignore_eos", "typical_p", "truncate_prompt_tokens"})
    unfiltered: Mapping[str, Any] = {"top_k": 0, "min_p": 0}
    handles_stops = False  # Stoker matches them anyway, and a dialect needs to know which was hit
    variable_prefixes = ("LLAMA_ARG_",)
    key_variable = "LLAMA_API_KEY"
    side_tasks = frozenset({Task.EMBEDDING, Task.RERANK})
    _model = requests.Model()
    _context = 0
    _sees_no_gpu = False
    _has_overflowed = False
    _has_advised = False
    _media_marker = "<__media__>"  # newer builds choose one at random
    _prefixes: SharedPrefixes | None = None
    _retriever = Retriever("", {}, is_attached=False)
    _model_path = ""  # of the file that the server last named
    _info = ModelInfo()  # from that file's header

    def plan(self, planner: Planner) -> Launch:
        launch, self._sees_no_gpu = plan(planner)
        return launch

    def names_a_model(self) -> bool:
        return bool(Options(self.settings.engine_args).named_model())

    def exited_silently(self, output: Sequence[str]) -> bool:
        # llama-server does not wait for its logging thread on exit, so its last lines may not arrive.
        text = "\n".join(output)
        has_logged = re.search(r"^\d+\.\d+\.\d+\.\d+ [IWE] ", text, re.MULTILINE)
        return bool(has_logged) and "exiting due to" not in text

    def why_on_cpu(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        """The flags are read too, because a current llama-server logs its devices only at `trace` level."""
        text = "\n".join(output)
        options = Options(launch.command, launch.environment)
        layers = options.number("N_GPU_LAYERS")
        if options.wants_cpu():
            return "ENGINE_ARGS has --device none" if layers != 0 else "ENGINE_ARGS sets the GPU layers to 0"
        if self._sees_no_gpu or re.search(r"no usable GPU|failed to initialize (CUDA|ROCm)", text):
            return NO_GPU
        if options.tensors_on_cpu():
            return "ENGINE_ARGS keeps some tensors on the CPU"
        counts = re.findall(r"offloaded (\d+)/(\d+) layers", text)
        if counts:
            on_gpu, total = map(int, counts[-1])
            return f"only {on_gpu} of {total} layers are on the GPU" if on_gpu < total else None
        if layers is not None and layers < 99:
            return f"ENGINE_ARGS sets the GPU layers to {layers}, which may not be all of them"
        return None

    def advice(self, output: Sequence[str]) -> str | None:
        built_for = next((line for line in output if "system_info" in line and "SSE3 = 1" in line), "")
        on_gpu = any(re.search(r"- (CUDA|ROCm|Vulkan|SYCL)\d", line) for line in output)
        if built_for and "AVX2 = 1" not in built_for and not on_gpu and has_avx2() and not self._has_advised:
            self._has_advised = True  # loading an adapter starts the server again
            return (
                "This llama-server was built without AVX2, which this processor has, so it is about three "
                "times slower than it could be. Put a build from llama.cpp's own releases on PATH, or in "
                "ENGINE_COMMAND."
            )
        return None

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        return entry.get("owned_by") == "llamacpp"

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        profile = await super().inspect(client, listing, launch)
        props = await client.facts("/props")
        slots = props.get("total_slots")
        if slots:
            profile.slots = min(self.settings.max_concurrency or slots, slots)
        profile.context = (props.get("default_generation_settings") or {}).get("n_ctx") or profile.context
        self._context = profile.context or 0
        self._model = await self._inspect_model(client, props, launch)
        if profile.served:
            profile.models.update(
                dict.fromkeys(adapter_sources(self.settings), profile.models[profile.served])
            )
        if len(listing) == 1:
            profile.aliases = tuple(listing[0].get("aliases") or ())
        self._media_marker = props.get("media_marker") or self._media_marker
        modalities = props.get("modalities")
        if isinstance(modalities, dict):
            profile.reads = frozenset(part for name, part in _PARTS.items() if modalities.get(name))

        path = str(props.get("model_path"))
        self._read_header(path)
        profile.lacks = self._lacking(launch)
        meta = (listing[0].get("meta") or {}) if listing else {}
        if self._retriever.model != (path, meta):
            self._retriever = Retriever(path, meta, is_attached=launch is None)
        if slots and profile.context and Task.GENERATION not in profile.lacks:
            profile.pool = self._pool(launch, slots, profile.context)
            if profile.pool and not _reads_own_cells(props):
                profile.cheap_pool = min(profile.pool, _CHEAP_POOL)
        self._prefixes = await self._shared_prefixes(client, launch, slots, profile)
        return profile

    def _pool(self, launch: Launch | None, slots: int, context: int) -> int | None:
        """A server does not say whether its slots share their cache. If they do, each may use all of it."""
        if launch and launch.fit:
            return context if launch.fit.pool == 0 else launch.fit.pool
        return context if slots == _DEFAULT_SLOTS or self._has_overflowed else None

    async def _shared_prefixes(
        self, client: Client, launch: Launch | None, slots: int | None, profile: Profile
    ) -> SharedPrefixes | None:
        """Only for a server that Stoker started, and that shows its slots."""
        if not (launch and launch.scratch and slots and profile.slots > 1):
            return None
        status, _ = await client.probe("/slots")
        return SharedPrefixes(client, slots, launch.scratch, self._info, profile) if status == 200 else None

    async def _inspect_model(
        self, client: Client, props: dict[str, Any], launch: Launch | None
    ) -> requests.Model:
        is_current = _build_number(props) >= _CURRENT_BUILD
        loaded = await adapters.inspect(client, launch, self.settings, is_current=is_current)
        template = props.get("chat_template_caps") or {}
        takes_tools = template.get("supports_tools", True)
        reasons_in_channels = "<|channel|>" in str(props.get("chat_template"))  # as gpt-oss does
        return requests.Model(
            takes_tools=takes_tools,
            adapters=loaded,
            takes_parallel_calls=template.get("supports_parallel_tool_calls", True) or not takes_tools,
            takes_budgets=is_current or not reasons_in_channels,
        )

    def _read_header(self, path: str) -> None:
        if path != self._model_path:
            self._info = ModelInfo(gguf_metadata(Path(path)) if os.path.isfile(path) else {})
            self._model_path = path

    def _lacking(self, launch: Launch | None) -> frozenset[Task]:
        """The tasks to refuse: the server would embed with a reranker, and fail chat on an embedder."""
        options = Options(launch.command, launch.environment) if launch else Options((), {})
        task = options.task(self._info) if self._info.keys else None
        # A server that Stoker did not start may have flags that give its model further tasks.
        is_certain = launch is not None or task is Task.RERANK
        return frozenset(Task) - {task} if task and is_certain else frozenset()

    def runs_as_chat(self, request: Request, profile: Profile) -> bool:
        # The server's own Messages and Responses ignore formats, adapters and parts of a history.
        return request.path in AS_CHAT

    def translate(self, request: Request, profile: Profile) -> None:
        if self.settings.lora_sources and request.fields.get("lora"):
            reason = "adapters on demand have no lasting number. Name one in `model`."
            raise Unsupported(f"`lora` is not supported beside LORA_SOURCES: {reason}", param="lora")
        requests.translate(request, self._model, profile.reads)
        if self._prefixes and not request.generates and _FILLS_A_SLOT.search(request.path):
            self._prefixes.stop()

    def picture_prompt(self, texts: Sequence[str], pictures: Sequence[str]) -> dict[str, Any]:
        return {"prompt": [{"prompt_string": self._media_marker.join(texts), "multimodal_data": pictures}]}

    def needs_slot(self, request: Request) -> bool:
        if request.counts_only:  # only a prefill tells how many tokens an image takes
            return multimodal.media_count(request.fields) > 0
        return super().needs_slot(request)

    def demand(self, request: Request) -> Demand:
        body = request.fields
        adapter = repr(body["lora"]) if body.get("lora") else self._model.adapters.chosen(request)
        if not request.generates:
            # One of EXTRA_ROUTES. It reports no counts and cannot pause, so all its room is set aside now.
            tokens = counting.with_answer(body, self._context) if _FILLS_A_SLOT.search(request.path) else 0
            return Demand(tokens, limit=0, adapter=adapter)
        limit = body.get("max_tokens") or 0
        return Demand(
            prompt_tokens=counting.upper_bound(body),
            limit=limit if limit > 0 else None,
            is_continuable=continuing.is_plain(
                request, self._templates, has_drafts=self.settings.ngram_speculation
            ),
            adapter=adapter,
            finds_histories=self._prefixes is not None and self._prefixes.arrived(body),
        )

    async def count_prompt(self, client: Client, request: Request, profile: Profile) -> int:
        if not request.generates:
            return await super().count_prompt(client, request, profile)
        return await counting.close_bound(client, request, profile.context)

    async def busy_slots(self, client: Client) -> int | None:
        with contextlib.suppress(Overloaded):
            _, slots = await client.probe("/slots")
            if isinstance(slots, list):
                return sum(slot.get("is_processing", True) for slot in slots)
        return None

    def prefers_stream(self, request: Request) -> bool:
        return request.generates  # only a stream frees its slot when the caller leaves

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        request = self._model.adapters.applied(request)
        if request.path in (EMBEDDINGS, TOKENIZE, *RERANK):
            return await self._retriever.send(client, request, profile.context)
        return await super().send(client, request, profile)

    async def prepare(self, client: Client, request: Request, profile: Profile) -> None:
        if request.generates:
            await requests.prepare(client, request)

    def finish(self, ask: Ask, request: Request, profile: Profile) -> Events:
        if request.counts_only or not request.generates:
            return ask(request.fields)
        has_stops = bool(stops.wanted(request))
        body = requests.without_stops(request.fields) if has_stops else request.fields
        events = passes.answer(ask, body, request, has_tool_grammars=True)
        if request.budget:
            events = reasoning.within_budget(events, request.budget)
        if has_stops:
            events = stops.cut(events, request)
        return repairs.repaired(events, request)

    def stream(self, client: Client, request: Request, profile: Profile) -> Events:
        request = self._model.adapters.applied(request)
        body = self.streamed(request)
        if not request.generates:
            # llama-server closes a connection after a stream, though it offers keep-alive: do not reuse it.
            return client.events(request.path, body, reuse=False)
        body = requests.as_sent(request, body)
        if request.counts_only:
            return self._count(client, request, profile, body)
        return self._answer(client, request, profile, body)

    def continuation(self, call: Call, request: Request, profile: Profile) -> Continuation | None:
        if request.counts_only or not request.generates:
            return None
        engine_args = self.settings.engine_args
        return continuing.Continuation(call, request, self._templates, profile.context, engine_args)

    @functools.cached_property
    def _templates(self) -> Templates:
        return Templates()

    async def _answer(
        self, client: Client, request: Request, profile: Profile, body: dict[str, Any]
    ) -> Events:
        await self._templates.learn(client, body, self._model)
        request, body = await continuing.as_sent(client, request, body, self._templates)
        async with contextlib.aclosing(self._generate(client, request, profile, body)) as events:
            async for event in events:
                yield event

    async def _count(
        self, client: Client, request: Request, profile: Profile, body: dict[str, Any]
    ) -> Events:
        if multimodal.media_count(body):
            tokens = await multimodal.prompt_tokens(self._generate(client, request, profile, body))
        else:
            tokens = await counting.prompt_tokens(client, body)
        yield repairs.prompt_count(tokens)

    async def _generate(
        self, client: Client, request: Request, profile: Profile, body: dict[str, Any]
    ) -> Events:
        def send(body: dict[str, Any]) -> Events:
            if request.path == COMPLETIONS and profile.reads and not isinstance(body.get("prompt"), str):
                return multimodal.completion(client, body)
            return client.events(request.path, body, reuse=False)

        events = self._prefixes.events(send, body) if self._prefixes else send(body)
        try:
            async with contextlib.aclosing(replies.counted(events, request)) as counted:
                async for event in counted:
                    yield event
        except EngineError as error:
            if not first_match(PATTERNS.shared_failures, [error.message]):
                raise
            self._has_overflowed = True
            raise PoolFull(error.message, profile.context) from None


def _build_number(props: dict[str, Any]) -> int:
    """0 or 1 for a server that was built from an archive, with no history to count."""
    found = re.match(r"b(\d+)", str(props.get("build_info")))
    return int(found[1]) if found else 0


def _reads_own_cells(props: dict[str, Any]) -> bool:
    """Whether a sequence in a pool attends over its own tokens alone. A wrong guess costs only speed."""
    number = _build_number(props)
    return number >= _CURRENT_BUILD if number > 1 else "model_ftype" in props
