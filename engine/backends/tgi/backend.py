"""Hugging Face's Text Generation Inference, through its launcher and its OpenAI routes."""

import contextlib
import logging
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from engine.backends.base import Backend
from engine.backends.common import fields
from engine.backends.tgi import replies
from engine.calls.client import END, Client, Event
from engine.calls.profile import Profile
from engine.calls.request import ROUTES, TOKENIZE, Request
from engine.launch import LOOPBACK, Flags, Launch, Planner, adapter_sources
from utils.errors import InvalidRequest, Unsupported
from utils.job import CHAT, COMPLETIONS
from utils.settings import environ

_BASE_MODEL = "tgi"  # any other `model` is read as an adapter
_OWN_QUEUE = 128
_CHANGES_NOTHING = {
    "top_p": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "seed": (-1,),
    "response_format": ({"type": "text"},),
}
_IGNORED = (
    "top_k min_p presence_penalty logit_bias ignore_eos echo suffix functions guided_choice guided_grammar "
    "structured_outputs"
)


class Tgi(Backend):
    name = "TGI"
    known = True
    fans_out = True  # it ignores `n`, and takes only four prompts at once
    default_slots = 64

    def plan(self, planner: Planner) -> Launch:
        settings, env, flags = self.settings, environ.environment(), Flags(self.settings.engine_args)
        flags.forbid("--hostname")
        flags.forbid("--port", "-p")
        program = planner.program("text-generation-launcher")
        # The launcher reads each flag from a variable too, and stops at one that is given twice.
        named = flags.value("--model-id") or (None if settings.model_name else env.get("MODEL_ID"))
        weights = None if named else planner.weights(planner.model_name(), gguf=False)
        slots = planner.slots(self.default_slots, self.default_slots)

        own = ["--model-id", str(weights.path)] if weights else []
        if named and settings.model_revision:
            own += flags.unless_given("--revision", settings.model_revision)
        if settings.max_model_len:
            own += flags.unless_given("--max-total-tokens", settings.max_model_len)
        if "MAX_CONCURRENT_REQUESTS" not in env:  # past this it refuses requests instead of queueing them
            own += flags.unless_given("--max-concurrent-requests", max(_OWN_QUEUE, 2 * slots))
        if planner.machine.usable_gpus > 1 and not {"NUM_SHARD", "SHARDED"} & env.keys():
            own += flags.unless_given("--num-shard --sharded", planner.machine.usable_gpus)
        if adapters := planner.adapters(gguf=False):
            own += flags.unless_given("--lora-adapters", ",".join(f"{n}={p}" for n, p in adapters.items()))

        told = {
            "USAGE_STATS": env.get("USAGE_STATS", "off"),
            "TRUST_REMOTE_CODE": str(settings.trust_remote_code).lower(),  # it takes no 1 or 0
            "LOG_LEVEL": "debug" if settings.log_content and settings.log_level == "debug" else "info",
            **({"HF_TOKEN": settings.hf_token} if settings.hf_token else {}),
        }
        command = [*program, *own, *flags.words, "--hostname", LOOPBACK, "--port", str(planner.port)]
        return Launch(command, told, flags.value("--api-key"), weights, slots)

    def cpu_share(self, launch: Launch, output: Sequence[str], profile: Profile) -> str | None:
        found = any(re.search(r"Detected system (cpu|ipex)", line) for line in output)
        return "TGI found no GPU: it may be a CPU build, or the driver may be too old" if found else None

    def log_line(self, line: str) -> tuple[int, str]:
        """A request's lines carry its parameters, and errors and tool calls carry its text."""
        level = logging.WARNING if re.search(r"\b(ERROR|WARN)\b", line[:80]) else logging.INFO
        if not (span := re.search(r"\b(chat_completions|completions|(compat_)?generate\w*)[{:]", line)):
            return level, line
        level = logging.DEBUG if level == logging.INFO else level
        if self.settings.log_content:
            return level, line
        return level, f"{line[: span.end(1)]} (the rest may quote a job: see LOG_CONTENT)"

    @staticmethod
    def recognises(entry: dict[str, Any]) -> bool:
        return entry.get("created") == 0 and entry.get("owned_by") == entry.get("id")

    async def inspect(self, client: Client, listing: list[dict[str, Any]], launch: Launch | None) -> Profile:
        from engine.models import public_name

        settings, info = self.settings, (await client.probe("/info"))[1]
        info = info if isinstance(info, dict) else {}
        # It has no served name of its own, and reports the path that it loaded.
        named = launch is not None and launch.weights is not None and settings.model_name
        name = settings.served_model_name or public_name(named or info.get("model_id") or _BASE_MODEL)
        models = {name: _BASE_MODEL} | {adapter: adapter for adapter in adapter_sources(settings)}
        most = info.get("max_concurrent_requests") or _OWN_QUEUE
        slots = min(settings.max_concurrency or (launch and launch.slots) or most, most)
        context = info.get("max_total_tokens") or settings.max_model_len
        return Profile(models, slots, context, details={"stops": info.get("max_stop_sequences", 4)})

    def translate(self, request: Request, profile: Profile) -> None:
        body = request.fields
        if request.path == TOKENIZE:
            fields.rename(body, "prompt", "inputs")
            fields.rename(body, "content", "inputs")
        elif request.generates:
            fields.normalise(request, penalty="repetition_penalty")
            _translate_sampling(request)
            (_translate_chat if request.path == CHAT else _translate_completion)(request)
            request.default_limit = True  # it refuses a limit past the context, so ask again with what fits
        elif request.path in ROUTES:
            raise Unsupported(f"TGI has no {request.path}.", param="route")

    def assembles(self, request: Request) -> bool:
        return request.generates and "stop" in request.fields and "tools" not in request.fields

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        reply = await client.json(request.path, request.body)
        if request.path == TOKENIZE:
            return {"tokens": [token["id"] for token in reply], "count": len(reply)}
        if request.generates:
            replies.Answer(request.fields.get("stop", ()), streamed=False).tidy(reply)
        return reply

    def stream(self, client: Client, request: Request, profile: Profile) -> AsyncGenerator[Event, None]:
        if not request.generates:
            return super().stream(client, request, profile)
        if "tools" in request.fields:
            return self._replayed(client, request, profile)
        return self._tidied(client, request, profile)

    async def _replayed(
        self, client: Client, request: Request, profile: Profile
    ) -> AsyncGenerator[Event, None]:
        """Its streamed tool calls end with no finish reason, so the whole reply is sent as one chunk."""
        plain = Request(request.path, {**request.fields, "stream": False})
        yield Event(None, replies.as_chunk(await self.send(client, plain, profile)))

    async def _tidied(
        self, client: Client, request: Request, profile: Profile
    ) -> AsyncGenerator[Event, None]:
        body = self.streamed(request)
        answer = replies.Answer(body.get("stop", ()), streamed=True)
        if "stop" in body:
            body["stop"] = body["stop"][: profile.details["stops"]]
        async with contextlib.aclosing(client.events(request.path, body)) as events:
            async for event in events:
                if event is not END:
                    yield Event(None, answer.tidy(event.data))
                if answer.overran:
                    break
        if answer.overran:  # hanging up has stopped it, before it gave its usage
            yield Event(None, answer.usage(await _prompt_tokens(client, request)))


async def _prompt_tokens(client: Client, request: Request) -> int:
    if request.path == CHAT:
        return len((await client.json("/chat_tokenize", request.body))["tokenize_response"])
    return len(await client.json(TOKENIZE, {"inputs": request.fields["prompt"]}))


def _translate_sampling(request: Request) -> None:
    body = request.fields
    if body.get("temperature") == 0:  # greedy, where these change nothing; yet `top_p` would turn sampling on
        for name in ("top_p", "top_k", "min_p"):
            body.pop(name, None)
    for name, values in _CHANGES_NOTHING.items():
        if name in body and body[name] in values:
            del body[name]
    if "seed" in body:
        body["seed"] = int(body["seed"]) % 2**63  # it takes no negative one
    if "stop" in body:
        body["stop"] = [text for text in body["stop"] if text]
    fields.refuse(request, Tgi.name, *_IGNORED.split(), *fields.VLLM_ONLY)


def _translate_chat(request: Request) -> None:
    body = request.fields
    if "repetition_penalty" in body:  # chat has no such field, but reads `presence_penalty` + 2 as one
        if type(penalty := body.pop("repetition_penalty")) not in (int, float):
            raise InvalidRequest("`repetition_penalty` must be a number.", param="repetition_penalty")
        body["presence_penalty"] = penalty - 2
    if body.get("tool_choice") == "none":
        body.pop("tools", None)
    wanted = body.get("response_format")
    if isinstance(wanted, dict) and "value" in wanted:  # already in TGI's own form
        return
    if schema := fields.json_schema(request):
        if not isinstance(schema, dict) or "properties" not in schema:
            raise Unsupported(
                "`response_format` needs a schema with `properties` on TGI.", param="response_format"
            )
        body["response_format"] = {"type": "json", "value": schema}
    if "guided_regex" in body:
        if schema:
            raise InvalidRequest("Give `guided_regex` or a schema, not both.", param="guided_regex")
        body["response_format"] = {"type": "regex", "value": body.pop("guided_regex")}


def _translate_completion(request: Request) -> None:
    body = request.fields
    if body.get("logprobs") is False:
        del body["logprobs"]
    fields.refuse(request, Tgi.name, "logprobs", "response_format", "guided_regex", hint=f"Use {CHAT}.")
    prompt = body.get("prompt")
    if not all(isinstance(part, str) for part in (prompt if isinstance(prompt, list) else [prompt])):
        raise Unsupported(f"`prompt` must be text for TGI: {COMPLETIONS} takes no token ids.", param="prompt")
