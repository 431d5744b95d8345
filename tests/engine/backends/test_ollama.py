"""Getting a model into a real Ollama, and what only Ollama can get wrong."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import shutil

import psutil
import pytest
from aiohttp import web
from click.testing import CliRunner

from engine.backends.ollama import Ollama, store
from engine.launch import Planner
from engine.models.install import ensure_program
from engine.runtime.machine import Machine
from stoker import cli
from tests.support import models
from tests.support.net import free_port, serve
from tests.support.worker import Child
from tests.system.conformance.constraints import TOOLS, overflows, user
from tests.system.conformance.rig import call, chat, complete, failure, finish, joined, running, text
from utils import volumes
from utils.errors import ConfigError, HostError
from utils.settings import Settings

pytestmark = pytest.mark.real

GO_TEMPLATE = (
    "{{ range .Tools }}{{ .Function.Name }}\n{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n"
    "{{ .Content }}{{ range .ToolCalls }}{{ .Function.Arguments }}{{ end }}{{ .ToolName }}<|im_end|>\n"
    "{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture
def env(tmp_path, monkeypatch):
    """An empty cache and home, and the real program."""
    for name in [name for name in os.environ if name.startswith("OLLAMA_")]:
        monkeypatch.delenv(name)
    program = shutil.which("ollama") or ensure_program("ollama", "ollama", models.CACHE, cuda=False)
    models.demo_gguf()
    monkeypatch.setattr(store, "BAKED", tmp_path / "baked")
    own = {"ENGINE": "ollama", "ENGINE_COMMAND": program, "ENGINE_ARGS": "--num-thread 1"}
    return {**own, "HOME": tmp_path, "STOKER_CACHE": tmp_path / "cache", "MAX_MODEL_LEN": 256}


@contextlib.asynccontextmanager
async def registry(folder):
    """Serve the demo model as team/smol, under any tag. Yields what its names start with."""
    blobs = {}

    def layer(kind, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        blobs[digest] = models.demo_gguf() if kind == "model" else folder / kind
        if kind != "model":
            blobs[digest].write_bytes(content)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest, "size": len(content)}

    layers = [layer("model", models.demo_gguf().read_bytes()), layer("template", GO_TEMPLATE.encode())]
    config = layer("config", json.dumps({"model_format": "gguf", "model_family": "llama"}).encode())

    async def manifest(request):
        return web.json_response({"schemaVersion": 2, "config": config, "layers": layers})

    async def blob(request):
        return web.FileResponse(blobs[request.match_info["digest"]], headers={"Location": str(request.url)})

    routes = [
        web.get("/v2/team/smol/manifests/{tag}", manifest),
        web.get("/v2/team/smol/blobs/{digest}", blob),
    ]
    async with serve(routes) as url:
        yield f"{url}/team"


async def listed():
    return [entry["id"] for entry in (await call("/v1/models"))["data"]]


async def test_a_name_is_pulled_and_loaded_once_and_keeps_its_template(env, tmp_path):
    async with registry(tmp_path) as team, running(env | {"MODEL_NAME": f"{team}/smol:1b"}) as supervisor:
        profile = await supervisor.link.ready()
        assert (list(profile.models), profile.context, profile.slots) == ([f"{team}/smol:1b"], 256, 2)
        (loaded,) = (await supervisor.link.client.json("/api/ps", None))["models"]
        assert int(loaded["expires_at"][:4]) > 2200

    async with running(env | {"MODEL_NAME": f"{team}/smol:1b"}):  # the registry is gone
        reply = await chat(max_tokens=2)
        assert (text(reply), reply["usage"]["prompt_tokens"]) == ("The capital", 15)
        await overflows(
            chat(messages=[*user("word " * 300), {"role": "assistant", "content": "."}, *user("Hi")])
        )

        made = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"city": "Oslo"}'}}
        turns = [*user("Time?"), {"role": "assistant", "tool_calls": [made]}]
        turns.append({"role": "tool", "tool_call_id": "1", "content": "noon"})
        reply = await chat(messages=turns, tools=TOOLS[1:], tool_choice="required", max_tokens=60)
        (forced,) = reply["choices"][0]["message"]["tool_calls"]
        assert (forced["function"]["name"], finish(reply)) == ("time", "tool_calls")


async def test_a_fetched_store_serves_from_the_image_and_is_not_written_to(env, tmp_path, monkeypatch):
    async with registry(tmp_path) as team:
        env["MODEL_NAME"] = f"{team}/smol"
        for name, value in (env | {"STOKER_CACHE": store.BAKED}).items():
            monkeypatch.setenv(name, str(value))
        settings = Settings.load()
        await asyncio.to_thread(Ollama(settings).fetch, Planner(settings, Machine(), 0))

    before = {path: path.stat().st_mtime_ns for path in store.BAKED.rglob("*")}
    async with running(env):
        assert text(await complete(max_tokens=2)) == " 5"
    assert {path: path.stat().st_mtime_ns for path in store.BAKED.rglob("*")} == before
    assert not list(env["STOKER_CACHE"].rglob("sha256*"))


async def test_fetch_puts_a_pulled_model_on_object_storage(env, tmp_path, monkeypatch):
    volume = env["STOKER_CACHE"]
    monkeypatch.setattr(volumes, "is_safe_to_write", lambda folder: folder != volume)
    monkeypatch.setattr("utils.logs.configure", lambda *_, **__: None)
    async with registry(tmp_path) as team:
        env |= {"MODEL_NAME": f"{team}/smol", "XDG_CACHE_HOME": tmp_path / "pod"}
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        fetched = await asyncio.to_thread(CliRunner().invoke, cli.main, ["fetch"])
    assert fetched.exit_code == 0, fetched.output

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "worker"))
    settings = Settings.load()
    launch = Ollama(settings).plan(Planner(settings, Machine(), 0))
    assert launch.env["OLLAMA_MODELS"].startswith(str(volume))


async def test_a_name_that_does_not_exist_shows_the_accepted_forms(env, tmp_path):
    async with registry(tmp_path) as team, running(env | {"MODEL_NAME": f"{team}/nothing"}) as supervisor:
        with pytest.raises(ConfigError, match=r"team/nothing.*llama3\.2:1b.*owner/repository:QUANT"):
            await supervisor.link.ready()


async def test_an_unreachable_registry_is_the_hosts_fault(env, tmp_path):
    async with registry(tmp_path) as team:
        env["MODEL_NAME"] = f"{team}/smol"
    async with running(env) as supervisor:
        with pytest.raises(HostError, match="connection refused"):
            await supervisor.link.ready()


async def test_a_damaged_file_and_an_unknown_flag_are_wrong_settings(env, tmp_path):
    with models.demo_gguf().open("rb") as whole:
        (tmp_path / "cut.gguf").write_bytes(whole.read(3_000_000))
    env["MODEL_NAME"] = tmp_path / "cut.gguf"
    for more, cause in (
        ({}, "could not load.*MODEL_NAME"),
        ({"ENGINE_ARGS": "--no-such-flag"}, "unknown flag"),
    ):
        async with running(env | more) as supervisor:
            with pytest.raises(ConfigError, match=cause):
                await supervisor.link.ready()


async def test_attached_it_pulls_too_and_model_name_is_the_default(env, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    own = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": tmp_path}
    env["ENGINE_URL"] = f"http://{address}"
    with Child([str(env["ENGINE_COMMAND"]), "serve"], own):
        async with running(env) as supervisor:
            with pytest.raises(ConfigError, match="has no model"):
                await supervisor.link.ready()
        async with registry(tmp_path) as team:
            for tag in ("a", "b"):
                async with running(env | {"MODEL_NAME": f"{team}/smol:{tag}"}) as supervisor:
                    await supervisor.link.ready()

        first, second = (f"{team.removeprefix('http://')}/smol:{tag}" for tag in "ab")
        del env["ENGINE"]  # its list gives it away
        async with running(env | {"MODEL_NAME": first}):
            assert await listed() == [first, second]
            assert (await complete(max_tokens=1))["model"] == first
            assert (await complete(max_tokens=1, model=second))["model"] == second
            assert (await failure(complete(model="other"))).status == 404


async def test_an_import_links_the_weights_once_and_other_workers_can_attach(env):
    env["MODEL_NAME"] = models.demo_gguf()
    async with running(env | {"MAX_CONCURRENCY": 3}) as supervisor:
        assert (await supervisor.link.ready()).slots == 3
        files = {path: path.lstat() for path in env["STOKER_CACHE"].rglob("*")}
        assert sum(status.st_size for status in files.values()) < 100_000

        attached = {"ENGINE_URL": supervisor.link.client.url, "SERVED_MODEL_NAME": models.demo_gguf().stem}
        async with running(env | attached):
            assert await listed() == [models.demo_gguf().stem]
            assert (await chat(max_tokens=1))["usage"]["prompt_tokens"] == 36

        settings = supervisor.settings
        Ollama(settings).plan(Planner(settings, Machine(), 0))
        again = {path: path.lstat().st_mtime_ns for path in env["STOKER_CACHE"].rglob("*")}
        assert again == {path: status.st_mtime_ns for path, status in files.items()}


async def test_thoughts_and_tool_calls_are_picked_out_of_an_imported_models_answer(env, tmp_path):
    # The demo model knows neither, so the template opens a thought for it, or shows it the call to copy.
    (tmp_path / "chat.jinja").write_text(
        "{{ tools | map(attribute='function.description') | join if tools }}{# </think> #}"
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
        "{% if enable_thinking %}<think>{% endif %}"
    )
    flags = f"--num-thread 1 --chat-template-file {tmp_path / 'chat.jinja'}"
    async with running(env | {"MODEL_NAME": models.demo_gguf(), "ENGINE_ARGS": flags}):
        message = (await chat(reasoning_effort="low", max_tokens=4))["choices"][0]["message"]
        assert message["reasoning"] and not message["content"]

        shown = user('\n<tool_call>{"name": "time", "arguments": {"city": "Oslo"}}</tool_call>;' * 4)
        reply = await chat(
            joined, messages=shown, tools=TOOLS, stop=";", reasoning_effort="none", max_tokens=40
        )
        (made,) = reply["choices"][0]["message"]["tool_calls"]
        assert made["function"] == {"name": "time", "arguments": '{"city":"Oslo"}'}
        assert finish(reply) == "tool_calls"


async def test_failures_in_a_job_are_named_and_no_prompt_reaches_the_log(env, caplog):
    caplog.set_level(logging.DEBUG)
    env |= {"MODEL_NAME": models.demo_gguf(), "OLLAMA_DEBUG": 2, "MAX_CONCURRENCY": 1}
    async with running(env) as supervisor:
        error = await failure(complete(prompt="aubergine " + "0" * 40, max_tokens=40))
        assert (error.status, error.type) == (502, "incomplete_stream") and "30 times" in error.message
        assert (await failure(complete(options={"num_ctx": 64}))).param == "options"
        assert (await failure(complete(typical_p="aubergine"))).param == "typical_p"
        assert (await failure(chat(guided_json={"type": "aubergine"}))).status == 400
        assert (await failure(chat(messages=[{"content": "no role"}]))).param == "messages"

        reads = supervisor.link.client.reads
        job = asyncio.create_task(complete(max_tokens=40))
        while supervisor.link.client.reads == reads:
            await asyncio.sleep(0.01)
        (runner,) = psutil.Process(supervisor._process.pid).children()
        runner.kill()
        assert (text(await job)[:5], supervisor.restarts) == (" 5, 6", 1)
        assert text(await complete(max_tokens=2)) == " 5"
    assert "completion request" in caplog.text and "aubergine" not in caplog.text


XML_CALLS = """{% for tool in tools or [] %}{{ tool | tojson }} <function=f><parameter=a>{% endfor %}
{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
<|im_start|>assistant\n"""


async def test_a_template_with_xml_calls_takes_tools_and_a_stop_string_spares_a_forced_call(env, tmp_path):
    (tmp_path / "xml.jinja").write_text(XML_CALLS)
    flags = f"--num-thread 1 --chat-template-file {tmp_path}/xml.jinja"
    async with running(env | {"MODEL_NAME": models.demo_gguf(), "ENGINE_ARGS": flags}):
        assert finish(await chat(tools=TOOLS[1:], max_tokens=1)) == "length"
        reply = await chat(tools=TOOLS[1:], tool_choice="required", stop=['"', "\n"], max_tokens=60)
        assert "city" in json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
