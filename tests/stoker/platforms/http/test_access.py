"""Who may call: the key, web pages, and where the server listens."""

import pytest
from aiohttp import web

from handler import handler
from stoker.lifecycle import Lifecycle
from stoker.platforms.http.server import serving, where
from stoker.platforms.http.settings import HttpSettings
from tests.support.serving import served
from utils.errors import ConfigError
from utils.settings import ServerSettings, Settings

COMPLETIONS = "/v1/completions"
HI = {"prompt": "Hi", "max_tokens": 2}
APP = "https://app.example"
ON_RUNPOD = {"ENDPOINT_TYPE": "lb", "RUNPOD_POD_ID": "w1", "RUNPOD_ENDPOINT_ID": "abc"}
ALLOW = "Access-Control-Allow-Origin"


async def test_the_key_guards_everything_but_health(fake):
    async with served(fake.url, API_KEY="secret") as server:
        for headers in ({}, {"Authorization": "Bearer secre"}, {"x-api-key": ""}):
            assert (await server.call(COMPLETIONS, HI, headers=headers)).status == 401
        for route in ("/metrics", "/v1/models", "/info", "/nothing"):
            assert (await server.call(route)).status == 401
        assert (await server.call("/", {"inputs": "Hi"})).status == 401
        assert fake.calls == []
        for route in ("/ping", "/health", "/"):
            assert (await server.call(route)).status == 200
        # Behind RunPod, Authorization holds the platform's key.
        for headers in (
            {"Authorization": "Bearer secret"},
            {"Authorization": "Bearer rp", "x-api-key": "secret"},
        ):
            assert (await server.call(COMPLETIONS, HI, headers=headers)).status == 200


async def test_with_no_key_a_web_page_cannot_drive_the_server(fake):
    async with served(fake.url) as server:
        for headers in ({"Origin": APP}, {"Origin": "null"}, {"Host": "rebound.example"}):
            form = {**headers, "Content-Type": "text/plain"}  # which a page may send without asking
            response = await server.call(COMPLETIONS, data=b'{"prompt": "Hi"}', headers=form)
            assert response.status == 403 and ALLOW not in response.headers
            assert (await server.call("/v1/models", headers=headers)).status == 403
        assert fake.calls == []
        for host in ("localhost:8000", "[::1]:8000", "app.localhost"):
            assert (await server.call(COMPLETIONS, HI, headers={"Host": host})).status == 200


@pytest.mark.parametrize("env", [{"API_KEY": "k"}, {"ALLOW_NO_KEY": "true"}])
async def test_behind_a_proxy_any_name_is_answered_and_cors_stays_off(fake, env):
    async with served(fake.url, **env) as server:
        assert (
            await server.call(COMPLETIONS, HI, headers={"Host": "llm.example", "x-api-key": "k"})
        ).status == 200
        asked = await server.call(COMPLETIONS, method="OPTIONS", headers={"Origin": APP})
        assert asked.status == 403 and ALLOW not in asked.headers


async def test_cors_opens_the_server_to_the_listed_origins_only(fake):
    async with served(
        fake.url, API_KEY="k", CORS_ORIGINS="https://App.example/, http://localhost:3000"
    ) as server:
        headers = {"Origin": APP, "Access-Control-Request-Headers": "authorization"}
        asked = await server.call(COMPLETIONS, method="OPTIONS", headers=headers)
        assert (asked.status, asked.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
        stream = await server.call(
            COMPLETIONS, {**HI, "stream": True}, headers={"Origin": APP, "x-api-key": "k"}
        )
        refused = await server.call(COMPLETIONS, HI, headers={"Origin": APP})
        assert asked.headers[ALLOW] == stream.headers[ALLOW] == refused.headers[ALLOW] == APP
        other = await server.call(
            COMPLETIONS, HI, headers={"Origin": f"{APP}.other.example", "x-api-key": "k"}
        )
        assert ALLOW not in other.headers
    async with served(fake.url, CORS_ORIGINS="*") as server:
        response = await server.call(COMPLETIONS, HI, headers={"Origin": APP})
        assert (response.status, response.headers[ALLOW]) == (200, "*")


@pytest.mark.parametrize(
    ("env", "flags", "expected"),
    [
        ({}, (None, None), ("127.0.0.1", 8000, False)),
        ({"HOST": "::1", "PORT": "81"}, ("0.0.0.0", 0), ("0.0.0.0", 0, False)),
        (ON_RUNPOD, (None, None), ("0.0.0.0", 80, True)),
        ({**ON_RUNPOD, "HOST": "::1", "PORT": "8000"}, (None, None), ("::1", 8000, True)),
        ({"ENDPOINT_TYPE": "lb"}, (None, None), ("0.0.0.0", 80, False)),
        ({"ENDPOINT_TYPE": "lb", "RUNPOD_POD_ID": "a Pod"}, (None, None), ("0.0.0.0", 80, False)),
    ],
)
def test_where_it_listens(env, flags, expected, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    found = where(ServerSettings.load(env), HttpSettings.load(env), *flags)
    assert (found.host, found.port, found.allow_no_key) == expected


@pytest.mark.parametrize(
    "typed", ["load-balancer", "LB", " 'Load Balancer' ", "load_balancing", "loadbalancer"]
)
def test_spellings_of_the_load_balancer(typed):
    assert HttpSettings.load({"ENDPOINT_TYPE": typed}).load_balanced


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ENDPOINT_TYPE", "http"),
        ("CORS_ORIGINS", "app.example"),
        ("HEALTH_CHECK_PATH", "up"),
        ("MAX_WAITING", "-1"),
    ],
)
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(ConfigError, match=f"{name}='{value}' is not accepted"):
        HttpSettings.load({name: value})


async def test_listening_beyond_loopback_takes_a_key_or_a_choice(fake, monkeypatch):
    monkeypatch.delattr(web, "TCPSite")  # so that nothing is bound even if the guard fails
    http = HttpSettings()
    everywhere = where(ServerSettings(), http, "0.0.0.0", 0)
    with pytest.raises(ConfigError, match="Set API_KEY, or ALLOW_NO_KEY"):
        async with serving(handler, Lifecycle(Settings(engine_url=fake.url)), http, everywhere):
            pass
