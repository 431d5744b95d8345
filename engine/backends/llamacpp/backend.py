"""llama.cpp's llama-server."""

import contextlib
import logging
import os
import re
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any

from engine import apis
from engine.backends.base import Backend
from engine.backends.common import fields
from engine.backends.common.ggml_log import Redactor
from engine.backends.common.repairs import Choice
from engine.backends.llamacpp import replies, requests
from engine.calls.client import END, Client, Event
from engine.calls.profile import Profile
from engine.calls.request import MESSAGES, Request
from engine.launch import LOOPBACK, MAX_DEFAULT_CONTEXT, Flags, Launch, Planner, adapter_sources
from utils.settings import Settings

log = logging.getLogger("stoker.engine")

_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-dr", "--docker-repo")
_LAYERS = "-ngl --gpu-layers --n-gpu-layers"
_RANK_POOLING = 4


class LlamaCpp(Backend):
    name = "llama.cpp"
    known = True
    fans_out = True  # it refuses `n` above its slots, and counts the usage of one choice

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._redact = Redactor(settings.log_content)

    def plan(self, planner: Planner) -> Launch:
        flags = Flags(self.settings.engine_args)
        flags.forbid("--host")
        flags.forbid("--port")
        program = planner.program("llama-server", package="llama.cpp")
        named = flags.value(*_MODEL_FLAGS)
        name = named or planner.model_name()
        weights = None if named else planner.weights(name, gguf=True)
        trained, pooling = _header(weights.path if weights else Path(name))
        context = self.settings.max_model_len or min(trained or MAX_DEFAULT_CONTEXT, MAX_DEFAULT_CONTEXT)
        # Without -np the slots share one context, and when that fills every running request fails.
        slots = flags.number("-np", "--parallel") or planner.slots()

        if flags.has("-c", "--ctx-size") and slots > 1 and not flags.has("-np", "--parallel"):
            log.warning("--ctx-size is divided among %d slots. MAX_MODEL_LEN sets it per request.", slots)

        own = ["-m", str(weights.path)] if weights else []
        if weights and weights.projector and not flags.has("--no-mmproj"):
            own += flags.unless_given("--mmproj -mm", weights.projector)
        own += flags.unless_given("--alias -a", planner.served_name(self.settings.model_name or name))
        own += flags.unless_given("-np --parallel", slots)
        own += flags.unless_given("-c --ctx-size", context * slots)
        own += flags.unless_given(_LAYERS, 999)
        own += flags.unless_given("--jinja --no-jinja")
        if pooling:  # an embedding model reads each input in one batch
            own += flags.unless_given("--reranking --rerank" if pooling == _RANK_POOLING else "--embeddings")
            own += flags.unless_given("-b --batch-size", context) + flags.unless_given(
                "-ub --ubatch-size", context
            )
        for path in planner.adapters(gguf=True).values():
            own += ["--lora", str(path)]

        # Variables, because builds that lack these options ignore a variable but stop at a flag.
        # With layers and context given, "fitting" them is a trial load that can change nothing.
        env = {
            "LLAMA_ARG_WEBUI": "0",
            "LLAMA_ARG_UI": "0",
            "LLAMA_CACHE": str(self.settings.cache_dir / "llama.cpp"),
        }
        if not flags.has(*_LAYERS.split(), "-c", "--ctx-size", "-fit", "--fit"):
            env["LLAMA_ARG_FIT"] = "off"
        if self.settings.lora_adapters:  # that cache does not tell one adapter's prompts from another's
            env["LLAMA_ARG_CACHE_RAM"] = "0"
        env = {name: value for name, value in env.items() if name not in os.environ}
        key = flags.value("--api-key") or os.environ.get("LLAMA_API_KEY")
        command = [*program, *own, *flags.words, "--host", LOOPBACK, "--port", str(planner.port)]
        return Launch(command, env, key and key.split(",")[0], weights, slots)

    def lost_its_last_words(self, output: Sequence[str]) -> bool:
        # It logs from a thread that it does not wait for on exit, so now and then no error line arrives.
        levels = re.findall(r"^\d+\.\d+\.\d+\.\d+ ([IWE]) ", "\n".join(output), re.MULTILINE)
        return bool(levels) and "E" not in levels

    def cpu_share(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        text, flags = "\n".join(output), Flags(launch.command)
        if flags.has("-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe", "-ot", "--override-tensor"):
            return "ENGINE_ARGS keeps some tensors on the CPU"
        if counts := re.findall(r"offloaded (\d+)/(\d+) layers", text):
            on_gpu, total = map(int, counts[-1])
            return f"only {on_gpu} of {total} layers are on the GPU" if on_gpu < total else None
        if "no usable GPU" in text or not re.search(r"\b(CUDA|ROCm|Vulkan|SYCL|MTL)\d", text):
            return "this llama-server found no GPU: it may be a CPU build, or the driver may be too old"
        if flags.value("-dev", "--device") == "none":
            return "ENGINE_ARGS has --device none"
        layers = flags.value(*_LAYERS.split())
        if layers not in ("all", "-1") and (flags.number(*_LAYERS.split()) or 0) < 99:
            return f"ENGINE_ARGS sets the GPU layers to {layers}, which may not be all of them"
        return None

    def log_line(self, line: str) -> tuple[int, str]:
        return self._redact(line)

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        return entry.get("owned_by") == "llamacpp"

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        profile = await super().inspect(client, listing, launch)
        props = (await client.probe("/props"))[1]
        props = props if isinstance(props, dict) else {}
        if slots := props.get("total_slots"):
            profile.slots = min(self.settings.max_concurrency or slots, slots)
        profile.context = (props.get("default_generation_settings") or {}).get("n_ctx") or profile.context
        profile.details["tools"] = (props.get("chat_template_caps") or {}).get("supports_tools", True)
        adapters = profile.details["adapters"] = list(adapter_sources(self.settings))
        if profile.served:
            profile.models.update(dict.fromkeys(adapters, profile.models[profile.served]))
        return profile

    def translate(self, request: Request, profile: Profile) -> None:
        if not requests.needs_bridge(request, profile):
            requests.translate(request, profile)

    def assembles(self, request: Request) -> bool:
        # Only a stream frees its slot when the caller leaves.
        # With `stop` or log-probabilities, though, the chunks do not add up to the reply.
        plain = request.fields.get("stop") or request.fields.get("n_probs")
        return request.generates and not plain and fields.top_logprobs(request) is None

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        if requests.needs_bridge(request, profile):
            over = apis.Bridge(request)
            return await over.reply(self._bridged(client, over, profile))
        if request.path == MESSAGES and not request.fields.get("stop_sequences"):  # as in `assembles`
            return await replies.assemble(self.stream(client, request, profile))
        reply = await client.json(request.path, requests.as_sent(request, request.body))
        return Choice(request).repair(reply) if request.generates else reply

    def stream(self, client: Client, request: Request, profile: Profile) -> AsyncGenerator[Event, None]:
        if requests.needs_bridge(request, profile):
            over = apis.Bridge(request)
            return over.events(self._bridged(client, over, profile))
        # It offers keep-alive after a stream, and then closes the connection.
        events = client.events(request.path, requests.as_sent(request, self.streamed(request)), reuse=False)
        return (
            _repaired(events, choice) if request.generates and (choice := Choice(request)).needed else events
        )

    def _bridged(self, client: Client, over: apis.Bridge, profile: Profile) -> AsyncGenerator[Event, None]:
        requests.translate(over.chat, profile)
        return self.stream(client, over.chat, profile)


async def _repaired(events: AsyncGenerator[Event, None], choice: Choice) -> AsyncGenerator[Event, None]:
    async with contextlib.aclosing(events):
        async for event in events:
            yield event if event is END else Event(event.name, choice.repair(event.data))


def _header(path: Path) -> tuple[int | None, int | None]:
    """The context that the model was trained for, and its pooling if it is an embedding model."""
    from engine import models

    if not os.path.isfile(path):
        return None, None
    header = models.gguf_metadata(path)
    prefix = header.get("general.architecture")
    return header.get(f"{prefix}.context_length"), header.get(f"{prefix}.pooling_type")
