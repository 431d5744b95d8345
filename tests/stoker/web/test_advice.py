"""What the refusal of a route advises can be followed."""

import aiohttp
import pytest

from tests.support.serving import served
from utils.routes import advice_on


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/messages", "/v1/messages"),
        ("/v1/generate", "/generate"),
        ("/V1/Embeddings/", "/v1/embeddings"),
        ("v1/completions", "/v1/completions"),
    ],
)
def test_a_near_miss_is_told_the_route(typed, meant):
    assert advice_on(typed).split()[1].rstrip(":.") == meant


async def test_extra_routes_is_advised_only_where_it_helps(fake):
    async with served(fake.url, EXTRA_ROUTES="/v1/audio/translations") as server:
        assert "EXTRA_ROUTES" in (await server.call("/detokenize", {})).said["error"]["message"]
        for route in ("/v1/audio/speech", "/v1/audio/transcriptions", "/v1/files", "/v1/audio/translations"):
            form = aiohttp.FormData()
            form.add_field("file", b"RIFF\xff", filename="a.wav")
            message = (await server.call(route, data=form)).said["error"]["message"]
            assert "only JSON" in message and "EXTRA_ROUTES" not in message
