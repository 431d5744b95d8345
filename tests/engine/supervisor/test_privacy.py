"""Only the worker can use its engines, and each key goes only to the service that it is for."""

import shutil
from urllib.parse import urlsplit

import psutil
import pytest
from aiohttp import web

from engine.backends.ollama.address import BROWSER_BLOCKED_PORTS
from engine.backends.vllm.guard.stoker_vllm_guard import RequireKey
from engine.models.install import ensure_program
from tests.engine.supervisor.test_recovery import OWN_ENGINE, SHORT, last, running
from tests.support import entry_points, models
from tests.support.fake_engine import FakeEngine
from tests.support.net import serve
from tests.support.serving import calling
from tests.support.tgi import TGI_LAUNCHER
from utils.errors import ConfigError

SIDE = {"EMBEDDING_MODEL": models.EMBEDDING_MODEL, "MAX_MODEL_LEN": "256"}
EMBED = {"route": "/v1/embeddings", "body": {"input": "Hi"}}


def engine_process(supervisor):
    return psutil.Process(supervisor._process.pid)


@pytest.mark.real
async def test_under_stoker_dev_each_llama_cpp_has_a_key_of_its_own_that_only_its_worker_knows(tmp_path):
    env = {**SIDE, "MODEL_NAME": models.demo_gguf(), "LOG_LEVEL": "debug"}
    async with entry_points.listening("dev", env, tmp_path) as (child, url), calling(url) as queue:
        for job in (SHORT, EMBED):
            assert (await queue.call("/runsync", {"input": job})).said["status"] == "COMPLETED"
        engines = [process for process in child.descendants() if "llama-server" in process.name()]
        keys = {engine.environ()["LLAMA_API_KEY"] for engine in engines}
        assert len(keys) == 2
        shown = child.log() + str([process.cmdline() for process in child.descendants()])
        assert not any(key in shown for key in keys)

        page = {"Origin": "http://localhost:3000"}
        for engine in engines:
            port = engine.cmdline()[engine.cmdline().index("--port") + 1]
            async with calling(f"http://127.0.0.1:{port}") as direct:
                for route in ("/v1/completions", "/completion", "/embedding", "/tokenize"):
                    assert (await direct.call(route, SHORT, headers=page)).status in (401, 403)
                for route in ("/slots", "/props"):
                    assert (await direct.call(route)).status == 401


async def test_an_engine_inherits_no_key_of_another_service(monkeypatch):
    names = "API_KEY RUNPOD_API_KEY RUNPOD_WEBHOOK_PING EMBEDDING_API_KEY VAST_API_KEY OPENAI_API_KEY"
    for name in names.split():
        monkeypatch.setenv(name, "not-for-the-engine")
    async with running(OWN_ENGINE) as engines:
        assert "not-for-the-engine" not in engine_process(engines.main).environ().values()


@pytest.mark.real
async def test_ollama_listens_where_browsers_refuse_to_connect_and_ignores_the_users_origins(
    tmp_path, monkeypatch
):
    program = shutil.which("ollama") or ensure_program("ollama", "ollama", models.CACHE, cuda=False)
    monkeypatch.setenv("OLLAMA_ORIGINS", "*")
    monkeypatch.setenv("HOME", str(tmp_path))
    env = {"ENGINE": "ollama", "ENGINE_COMMAND": str(program), "ENGINE_ARGS": "--num-thread 1"}
    env |= {"MODEL_NAME": str(models.demo_gguf()), "STOKER_CACHE": str(tmp_path), "MAX_MODEL_LEN": "256"}
    async with running(env) as engines, calling(engines.link().client.url) as direct:
        assert "choices" in await last(SHORT)
        sockets = engine_process(engines.main).net_connections()
        (address,) = [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]
        assert address.ip.startswith("127.") and address.port in BROWSER_BLOCKED_PORTS
        assert address.port == urlsplit(direct.url).port
        for page in ({"Origin": "https://page.example"}, {"Host": "rebound.example"}):
            assert (await direct.call("/api/tags", headers=page)).status == 403


async def test_tgi_gets_a_key_that_is_not_the_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "the-workers-key")
    env = {"ENGINE": "tgi", "ENGINE_COMMAND": TGI_LAUNCHER, "ENGINE_ARGS": "--model-id o/r"}
    async with running(env) as engines:
        key = engine_process(engines.main).environ()["API_KEY"]
        assert key == engines.link().client.api_key != "the-workers-key"


@pytest.mark.parametrize(
    ("kind", "path", "key", "outcome"),
    [
        ("http", "/invocations", b"Bearer sesame", "passed"),
        ("http", "/invocations", b"Bearer sesam", 401),
        ("http", "/tokenize", None, 401),
        ("http", "/health", None, "passed"),
        ("websocket", "/v1/realtime", None, "websocket.close"),
    ],
)
async def test_vllms_guard_asks_for_the_key_on_every_route(kind, path, key, outcome, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    seen = []

    async def app(*_):
        seen.append("passed")

    async def send(message):
        seen.append(message.get("status", message["type"]))

    headers = [(b"authorization", key)] if key else []
    await RequireKey(app)({"type": kind, "path": path, "headers": headers}, None, send)
    assert seen[0] == outcome


def noting_keys(keys):
    """A fake engine's routes, which add each request's Authorization to `keys`."""

    def noted(handler):
        async def handle(request):
            keys.add(request.headers.get("Authorization"))
            return await handler(request)

        return handle

    return [web.route(route.method, route.path, noted(route.handler)) for route in FakeEngine().routes()]


async def test_each_server_gets_only_its_own_key():
    main, embedding, rerank = set(), set(), set()
    async with (
        serve(noting_keys(main)) as main_url,
        serve(noting_keys(embedding)) as embedding_url,
        serve(noting_keys(rerank)) as rerank_url,
    ):
        env = {"ENGINE_URL": main_url, "ENGINE_API_KEY": "main", "EMBEDDING_URL": embedding_url}
        async with running(env, RERANK_URL=rerank_url, RERANK_API_KEY="rerank"):
            assert "data" in await last(EMBED)
        async with running(env, EMBEDDING_URL=f"{main_url}/v1"):  # one server for both
            assert "data" in await last(EMBED)
    assert (main, embedding, rerank) == ({"Bearer main"}, {None}, {"Bearer rerank"})


async def test_a_side_server_that_wants_a_key_names_its_own_setting():
    async def refuse(request):
        return web.Response(status=200 if request.path == "/health" else 401)

    async with serve([web.get("/{path:.*}", refuse)]) as url:
        with pytest.raises(ConfigError, match="check EMBEDDING_API_KEY"):
            async with running({"EMBEDDING_URL": url, "ENGINE_API_KEY": "main"}):
                pass
