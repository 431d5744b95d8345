"""vLLM's OpenAI server."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.backends.base import Ask, Backend, Call
from engine.backends.common.repairs import prompt_count
from engine.backends.vllm import continuing, replies, requests
from engine.backends.vllm.log import PATTERNS, LogFilter
from engine.backends.vllm.media import allowed_media_domains
from engine.calls.client import Client
from engine.calls.continuing import Continuation
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch, Planner
from engine.runtime.diagnosis import NoGpu
from utils.errors import StokerError
from utils.routes import AS_CHAT, CHAT, RERANK, RESPONSES, TOKENIZE, Task
from utils.settings.environ import environment
from utils.sse import Event, Events

_KEEPS_RESPONSES = "VLLM_ENABLE_RESPONSES_API_STORE"
# Any of vLLM's flags may be a variable, and only an installed vLLM knows them all.
_VARIABLE_PREFIXES = (
    *("VLLM_", "TOOL_CALL_PARSER", "REASONING_PARSER", "ENABLE_AUTO_TOOL", "ENABLE_PREFIX_CACHING"),
    *("DTYPE", "QUANTIZATION", "KV_CACHE_", "GPU_MEMORY_UTIL", "ENFORCE_EAGER", "MAX_NUM_", "LOAD_FORMAT"),
    *("TENSOR_PARALLEL_", "PIPELINE_PARALLEL_", "SPECULATIVE_", "CHAT_TEMPLATE", "CUSTOM_CHAT_TEMPLATE"),
)
_IN_A_PROMPT = (
    "model",
    "messages",
    "tools",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)
_PICTURE_TRIAL = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
]
_TOOLS_TRIAL = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "a", "description": "", "parameters": {}}}],
    "max_tokens": 1,
}


class Vllm(Backend):
    name = "vLLM"
    patterns = PATTERNS
    log_filter = LogFilter
    variable_prefixes = _VARIABLE_PREFIXES
    key_variable = "VLLM_API_KEY"
    key_flags = ("--middleware", "stoker_vllm_guard.RequireKey")
    normalised = True
    speculates = True
    loads_on_demand = True
    loads_adapters_live = True
    default_slots = 64
    extra_fields = frozenset({"logprobs", "ignore_eos", "truncate_prompt_tokens"})
    side_tasks = frozenset({Task.EMBEDDING, Task.RERANK})
    _reads_guided = False
    _has_parser = False

    def plan(self, planner: Planner) -> Launch:
        from engine.backends.vllm.launch import plan

        return plan(planner, self.default_slots)

    def names_a_model(self) -> bool:
        from engine.backends.vllm import options, variables

        return options.Options(self.settings.engine_args, variables.as_flags(environment(), {})).has("model")

    async def load_adapter(self, client: Client, name: str, path: Path) -> None:
        await client.command("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})

    async def unload_adapter(self, client: Client, name: str) -> None:
        await client.command("/v1/unload_lora_adapter", {"lora_name": name})

    def why_on_cpu(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        text = "\n".join([*output, " ".join(launch.command)])
        if "device_config=cpu" in text:
            return NoGpu("this is a CPU build of vLLM, or VLLM_TARGET_DEVICE is cpu")
        # vLLM prints the options that it was given, among them a config file's.
        offload = re.search(r"(cpu.offload.gb|offload.group.size)[': =]+[\d.]*[1-9]", text)
        if offload:
            return f"{offload[1].upper().replace('-', '_')} keeps some of the weights in main memory"
        return None

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        return entry.get("owned_by") == "vllm"

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        profile = await super().inspect(client, listing, launch)
        if launch:  # vLLM was given the public names, and its flags may have changed them
            # Beside a fine-tune in MODEL_NAME, which is the first adapter, the base is not served.
            names = launch.adapters if launch.default_adapter else [entry["id"] for entry in listing]
            profile.models = {name: name for name in names}
            profile.slots = launch.slots or profile.slots
            self.media_domains = allowed_media_domains(launch.command)
        profile.context = (listing[0].get("max_model_len") if listing else None) or profile.context
        trial = {"model": next(iter(profile.models.values()), None), "messages": _PICTURE_TRIAL}
        _, reply = await client.probe(TOKENIZE, trial)
        if re.search("not a multimodal|At most 0 image", str(reply)):
            profile.reads = frozenset()
        # Before 0.11 vLLM read the `guided_` fields itself, and had no `structured_outputs`.
        _, version = await client.probe("/version")
        self._reads_guided = bool(re.search(r"'0\.([2-9]|10)\.", str(version)))
        return profile

    def runs_as_chat(self, request: Request, profile: Profile) -> bool:
        """vLLM answers Responses itself if they may use its stored responses or its own tools."""
        if request.path != RESPONSES:
            return request.path in AS_CHAT
        is_configured = _KEEPS_RESPONSES in os.environ or "--tool-server" in " ".join(
            self.settings.engine_args
        )
        is_asked_for = any(map(request.fields.get, ("previous_response_id", "background", "store")))
        return not (is_configured or is_asked_for)

    def translate(self, request: Request, profile: Profile) -> None:
        requests.translate(request, self._reads_guided, profile.reads)

    def needs_slot(self, request: Request) -> bool:
        return not request.counts_only and super().needs_slot(request)

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        await self._check_parser(client, request)
        if request.path in RERANK:  # else it depends on the model's configuration whether scores are logits
            request.fields["use_activation"] = False
        if not _may_call(request):
            return await super().send(client, request, profile)
        # Usage is the sum over the choices, so only their token ids tell how long each is.
        needs_ids = "n" in request.fields and not request.fields.get("return_token_ids")
        body = {**request.fields, "return_token_ids": True} if needs_ids else request.fields
        reply = await client.json(CHAT, body)
        replies.mark_cut_calls(reply, request, profile.context)
        if needs_ids:
            reply["prompt_token_ids"] = None
            reply["choices"] = [{**choice, "token_ids": None} for choice in reply["choices"]]
        return reply

    def streamed(self, request: Request) -> dict[str, Any]:
        body = super().streamed(request)
        if _may_call(request):
            body["stream_options"]["continuous_usage_stats"] = True
        if continuing.is_continuable(request):
            body["return_token_ids"] = True
        return body

    async def prepare(self, client: Client, request: Request, profile: Profile) -> None:
        await self._check_parser(client, request)

    def finish(self, ask: Ask, request: Request, profile: Profile) -> Events:
        events = ask(request.fields)
        if _may_call(request):
            events = replies.with_cut_calls_marked(events, request, profile.context)
        return events

    def stream(self, client: Client, request: Request, profile: Profile) -> Events:
        if request.counts_only:
            return _count(client, request)
        if isinstance(request, continuing.Detokenize):
            return _in_one_piece(client, request)
        return super().stream(client, request, profile)

    def continuation(self, call: Call, request: Request, profile: Profile) -> Continuation | None:
        return continuing.Continuation(call, request) if continuing.is_continuable(request) else None

    async def _check_parser(self, client: Client, request: Request) -> None:
        """With no parser, Responses would ignore the tools. Chat refuses them, so try that once."""
        if request.path == RESPONSES and request.fields.get("tools") and not self._has_parser:
            await client.json(CHAT, {**_TOOLS_TRIAL, "model": request.fields.get("model")})
            self._has_parser = True

    async def explain(self, error: StokerError, client: Client, request: Request) -> StokerError:
        return await super().explain(replies.reworded(error, request), client, request)


def _may_call(request: Request) -> bool:
    return request.path == CHAT and bool(request.fields.get("tools"))


async def _in_one_piece(client: Client, request: Request) -> Events:
    yield Event(None, await client.json(request.path, request.body))


async def _count(client: Client, request: Request) -> Events:
    body = {name: request.fields[name] for name in _IN_A_PROMPT if name in request.fields}
    yield prompt_count((await client.json(TOKENIZE, body))["count"])
