"""vLLM's OpenAI server."""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from engine.backends.base import Backend
from engine.backends.common import fields
from engine.backends.vllm.log import LogFilter
from engine.calls.client import Client, Event
from engine.calls.profile import Profile
from engine.calls.request import RESPONSES, ROUTES, TOKENIZE, Request
from engine.launch import Launch, Planner
from utils.errors import InvalidRequest, Unsupported
from utils.job import CHAT, COMPLETIONS
from utils.settings import Settings

# Fields that vLLM has dropped and now ignores -> their keys in `structured_outputs`.
_GUIDED = {"guided_regex": "regex", "guided_choice": "choice", "guided_grammar": "grammar"}
_NO_PARSER = (
    "`tools` needs a parser on vLLM: set TOOL_CALL_PARSER to the one for this model, such as hermes "
    "(or --tool-call-parser in ENGINE_ARGS), and do not set ENABLE_AUTO_TOOL_CHOICE to false."
)
_TOOLS_TRIAL = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "a", "description": "", "parameters": {}}}],
    "max_tokens": 1,
}


class Vllm(Backend):
    name = "vLLM"
    known = True
    default_slots = 64

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._filter = LogFilter(settings.log_content)

    def plan(self, planner: Planner) -> Launch:
        from engine.backends.vllm import launch as vllm_launch

        return vllm_launch.plan(planner, self.default_slots)

    def cpu_share(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        text = "\n".join([*output, " ".join(launch.command)])
        if "device_config=cpu" in text:
            return "this is a CPU build of vLLM, or VLLM_TARGET_DEVICE is cpu"
        # It prints the options that it was given, among them a config file's.
        if offload := re.search(r"(cpu.offload.gb|offload.group.size)[': =]+[\d.]*[1-9]", text):
            return f"{offload[1].upper().replace('-', '_')} keeps some of the weights in main memory"
        return None

    def log_line(self, line: str) -> tuple[int, str]:
        return self._filter(line)

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        return entry.get("owned_by") == "vllm"

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        profile = await super().inspect(client, listing, launch)
        if launch:  # it was given the public names, and its flags may have changed them
            profile.models = {entry["id"]: entry["id"] for entry in listing}
            profile.slots = launch.slots or profile.slots
        profile.context = (listing[0].get("max_model_len") if listing else None) or profile.context
        # Before 0.11 it read the `guided_` fields itself, and had no `structured_outputs`.
        version = str((await client.probe("/version"))[1])
        profile.details["guided"] = bool(re.search(r"'0\.([2-9]|10)\.", version))
        return profile

    def translate(self, request: Request, profile: Profile) -> None:
        body = request.fields
        if request.path == TOKENIZE:
            fields.rename(body, "content", "prompt")
        if not request.generates:
            return
        fields.normalise(request, penalty="repetition_penalty")
        if request.path == COMPLETIONS:
            body.setdefault("max_tokens", None)  # left out, it would mean 16
        request.default_limit = True  # it refuses a limit past the context, so ask again with what fits
        if body.get("best_of") == body.get("n"):
            body.pop("best_of", None)
        fields.refuse(request, self.name, "best_of", "early_stopping", hint="vLLM has dropped it.")
        fields.refuse(request, self.name, "functions", hint="Use `tools`.")
        if "tools" not in body and body.get("tool_choice") in ("auto", "none"):
            del body["tool_choice"]
        if body.get("temperature") == 0 and "n" in body and "use_beam_search" not in body:
            body.update(temperature=1, top_k=1)  # greedy all the same, but allowed with several choices
        if not profile.details.get("guided"):
            _translate_guided(request)

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        async with _explained(client, request, profile):
            return await super().send(client, request, profile)

    async def stream(self, client: Client, request: Request, profile: Profile) -> AsyncGenerator[Event, None]:
        events = super().stream(client, request, profile)
        async with _explained(client, request, profile), contextlib.aclosing(events):
            async for event in events:
                yield event


def _translate_guided(request: Request) -> None:
    body = request.fields
    fields.refuse(request, Vllm.name, "guided_whitespace_pattern", hint="See STRUCTURED_OUTPUTS_CONFIG.")
    for name, key in _GUIDED.items():
        if name in body:
            if "structured_outputs" in body or fields.json_schema(request):
                raise InvalidRequest(f"`{name}` cannot be joined with another output format.", param=name)
            body["structured_outputs"] = {key: body.pop(name)}


@contextlib.asynccontextmanager
async def _explained(client: Client, request: Request, profile: Profile) -> AsyncIterator[None]:
    """Name the setting in vLLM's refusals. Only it knows if tools need a parser: some models bring one."""
    try:
        if request.path == RESPONSES and request.fields.get("tools") and not profile.details.get("parses"):
            # This route would take the tools and never call one, so chat is asked once in its place.
            await client.json(CHAT, {**_TOOLS_TRIAL, "model": request.fields.get("model")})
            profile.details["parses"] = True
        yield
    except InvalidRequest as error:
        if "--tool-call-parser to be set" in error.message:
            raise Unsupported(_NO_PARSER, param="tools") from None
        if error.status == 404 and error.message.endswith("Not Found") and request.path in ROUTES:
            message = f"vLLM offers no {request.path} for this kind of model: see MODEL_NAME and RUNNER."
            raise Unsupported(message, param="route") from None
        raise
