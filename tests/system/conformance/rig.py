"""A real engine under a real supervisor, and jobs sent to it through the real handler."""

import contextlib
import json
import shlex
from pathlib import Path

import pytest

from engine.engines import Engines
from handler import handler
from stoker.dialects import errors
from tests.support import models, pictures, strict
from utils import deltas, sse
from utils.errors import StokerError
from utils.job import Shape
from utils.routes import CHAT, COMPLETIONS
from utils.settings import DEMO_MODEL, Settings

CONTEXT = 256
SERVED = "demo"
ADAPTER = "tuned"
QUESTION = [{"role": "user", "content": "Name the capital of France."}]
TOOLS_TEMPLATE = Path(models.__file__).with_name("tools_template.jinja")


class JobError(Exception):
    def __init__(self, item):
        super().__init__(item)
        self.message, self.type, self.status = item["error"], item.get("type"), item.get("status")
        self.param = item.get("param")


async def outputs(job_input):
    items = [item async for item in handler({"input": job_input})]
    if isinstance(items[-1], dict) and items[-1].get("error"):
        shape = Shape(job_input)
        strict.error(shape.route, errors.reply(shape.dialect, StokerError.from_item(items[-1]))[1])
        raise JobError(items[-1])
    return items


async def call(route, **body):
    (reply,) = await outputs({"openai_route": route, "openai_input": body})
    return strict.reply(route, reply)


async def events(route, **body):
    """Each event's data. Chat and completions must end with [DONE]; other routes name their events."""
    items = await outputs({"openai_route": route, "openai_input": {**body, "stream": True}})
    if route in (CHAT, COMPLETIONS):
        assert items.pop() == sse.DONE
    parsed = [(name, json.loads(data)) for item in items for name, data in sse.parse(item)]
    assert all(name == data.get("type") for name, data in parsed)
    return strict.stream(route, [data for _, data in parsed])


async def joined(route, **body):
    """A stream, put together as the plain reply."""
    whole = {}
    for chunk in await events(route, **body, stream_options={"include_usage": True}):
        deltas.add(whole, chunk)
    return deltas.as_reply(whole)


async def chat(how=call, **fields):
    return await how(CHAT, **{"messages": QUESTION, "temperature": 0, "max_tokens": 16, **fields})


async def complete(how=call, **fields):
    return await how(COMPLETIONS, **{"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6, **fields})


def text(reply, index=0):
    choice = reply["choices"][index]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def finish(reply, index=0):
    return reply["choices"][index]["finish_reason"]


async def failure(job):
    with pytest.raises(JobError) as caught:
        await job
    return caught.value


def environment(kind, setup, folder):
    """The variables for a setup: `plain`, `adapter`, `vision`, `embeddings`, or the name of a template."""
    env = {"ENGINE": kind, "MODEL_NAME": DEMO_MODEL, "ENGINE_ARGS": ""}
    if kind == "vllm":
        from tests.support.vllm import vllm_env

        env |= vllm_env()
    env |= {"SERVED_MODEL_NAME": SERVED, "MAX_MODEL_LEN": str(CONTEXT), "MAX_CONCURRENCY": "2"}
    flags = ["--num-thread", "1"] if kind == "ollama" else []
    template = TOOLS_TEMPLATE.with_name(f"{'strict' if setup == 'thinking' else setup}_template.jinja")
    if template.exists() and kind == "vllm":
        flags += [
            "--enable-prompt-tokens-details",
            "--enable-auto-tool-choice",
            "--tool-call-parser",
            "hermes",
        ]
        flags += ["--chat-template", str(template)]
        # This parser takes an answer for thought, as its models think unasked. The demo model does not.
        flags += ["--reasoning-parser", "qwen3"] * (setup == "thinking")
    elif template.exists():
        flags += ["--chat-template-file", str(template)]
    elif setup == "adapter":
        write = models.lora_folder if kind == "vllm" else models.lora_gguf
        env["LORA_ADAPTERS"] = f"{ADAPTER}={write(folder)}"
    elif setup == "vision" and kind != "vllm":  # vLLM takes no projector, so its model reads only text
        env["MODEL_NAME"] = pictures.vision_folder(folder)
    elif setup == "embeddings":
        env["MODEL_NAME"] = models.EMBEDDING_MODEL
    if template.exists():
        env["MAX_MODEL_LEN"] = "1024"
    env["ENGINE_ARGS"] = f"{env['ENGINE_ARGS']} {shlex.join(flags)}"
    return env


@contextlib.asynccontextmanager
async def running(env):
    """Yield the supervisor of an engine with these variables. The engine may still fail to start."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, str(value))
        async with Engines(Settings.load()) as engines:
            yield engines.main
