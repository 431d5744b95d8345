import pytest
from aiohttp import web

from stoker.clients import Client, ClientError
from stoker.clients.target import Target
from tests.support.net import free_port, serve


@pytest.mark.parametrize(
    ("url", "dialect", "base"),
    [
        ("localhost:8000", "openai", "http://localhost:8000/v1"),
        (" http://h/v1/ ", "openai", "http://h/v1"),
        ("api.example.com/v1/chat/completions", "openai", "https://api.example.com/v1"),
        ("http://h/completions?version=1", "openai", "http://h"),
        ("http://h/v1beta/openai", "openai", "http://h/v1beta/openai"),
        ("http://h/v2/completions", "openai", "http://h/v2"),
        ("http://h/v2/abc", "queue", "http://h/v2/abc"),
        ("http://h/v2/abc/runsync", "queue", "http://h/v2/abc"),
        ("http://h/run", "queue", "http://h"),
        ("http://h/v2/abc/openai", "openai", "http://h/v2/abc/openai/v1"),
        ("http://h/v2/abc/openai/v1", "openai", "http://h/v2/abc/openai/v1"),
        ("http://h/generate", "vllm", "http://h"),
        ("http://h/x/generate_stream", "tgi", "http://h/x"),
    ],
)
def test_the_url_picks_the_dialect(url, dialect, base):
    target = Target.parse(url)
    assert (target.dialect, target.base) == (dialect, base)


@pytest.mark.parametrize("url", ["", "ftp://h", "http://h:port", "http://h/v2/<id>", "http://u:secret@h"])
def test_a_wrong_url_is_refused_without_being_repeated(url):
    with pytest.raises(ClientError, match="URL") as refused:
        Target.parse(url)
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.runpod.ai/v2/abc", "rp"),
        ("https://API.RunPod.ai./v2/abc/openai/v1", "rp"),
        ("https://abc.api.runpod.ai/v1", "rp"),
        ("https://abc-8000.proxy.runpod.net/v1", None),
        ("http://api.runpod.ai/v2/abc", None),
        ("https://api.runpod.ai.example.com/v2/abc", None),
        ("https://example.com/run", None),
        ("http://localhost:8000/v2/abc/openai/v1", None),
        ("http://localhost:8000/v1", None),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com/v1", "oa"),
        ("https://api.openai.com/v2/abc", "oa"),
        ("https://notrunpod.ai/v1", None),
    ],
)
def test_each_vendors_variable_stays_with_it(url, key, monkeypatch):
    """Only parsed: nothing is sent to these hosts."""
    monkeypatch.setenv("OPENAI_API_KEY", "oa")
    monkeypatch.setenv("RUNPOD_API_KEY", "rp\n")
    target = Target.parse(url)
    assert target.key(None) == key
    assert target.key("given") == "given"
    monkeypatch.delenv("RUNPOD_API_KEY" if key == "rp" else "OPENAI_API_KEY")
    assert target.key(None) is None


@pytest.mark.parametrize(
    ("named", "url", "key"),
    [
        ("https://Example.com:443/v1/", "example.com/v1/chat/completions", "oa"),
        ("http://localhost:8000/v2/dev/openai/v1", "localhost:8000/v2/dev", "oa"),
        ("https://api.runpod.ai/v2/abc/openai/v1", "https://api.runpod.ai/v2/abc", "oa"),
        ("https://example.com/v1", "http://example.com/v1", None),
        ("http://localhost:8000/v1", "http://localhost:8001/v1", None),
        ("https://example.com/v1", "https://api.openai.com/v1", None),
        ("no address", "https://api.openai.com/v1", None),
    ],
)
def test_openais_key_is_for_the_server_in_its_base_url(named, url, key, monkeypatch):
    """Only parsed: nothing is sent to these hosts."""
    monkeypatch.setenv("OPENAI_API_KEY", "oa")
    monkeypatch.setenv("OPENAI_BASE_URL", named)
    assert Target.parse(url).key(None) == key


async def test_a_server_gets_only_the_variables_that_are_for_it(server, queue, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    names = ("X-Token", "Authorization", "Content-Token", "User-Agent")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: secret" for name in names))
    monkeypatch.setenv("RUNPOD_API_KEY", "secret")

    async def headers_at(url, mock):
        async with Client(url) as client:
            await client.complete({"prompt": "Hi"})
        return mock.headers[-1]

    async with serve([web.post("/v2/abc/openai/v1/completions", server.generate)]) as gateway:
        others = ((f"{gateway}/v2/abc/openai/v1", server), (f"{queue.url}/run", queue), (server.url, server))
        for url, mock in others:
            headers = await headers_at(url, mock)
            assert "secret" not in str(list(headers.items()))
            assert "Authorization" not in headers

    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "its-own")
    headers = await headers_at(server.url, server)
    assert (headers["Authorization"], headers["X-Token"]) == ("Bearer its-own", "secret")
    assert "Authorization" not in await headers_at(queue.url, queue)


def test_a_proxy_is_used_except_for_loopback(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "inside.example")
    proxies = [
        Target.parse(f"http://{host}").proxy() for host in ("out.example", "inside.example", "localhost")
    ]
    assert proxies == ["http://127.0.0.1:3128", None, None]


async def test_loopback_is_reached_past_a_dead_proxy(server, queue, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    for url in (server.url, queue.url):
        async with Client(url) as client:
            assert (await client.complete({"prompt": "Hi"})).texts == ["re: Hi"]
