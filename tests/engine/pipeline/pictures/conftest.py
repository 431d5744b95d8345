import pytest
from aiohttp import web

from engine.pipeline.pictures import loading
from engine.pipeline.pictures.memory import Cache
from tests.support.net import serve


class Site:
    """A web server on loopback. `pages` holds bytes or handlers by path, and any other path is a 404."""

    def __init__(self):
        self.pages = {}
        self.requests = []

    async def answer(self, request):
        self.requests.append(request)
        page = self.pages.get(request.path)
        if page is None:
            raise web.HTTPNotFound
        return web.Response(body=page) if isinstance(page, bytes) else await page(request)


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(loading, "_cache", Cache(10_000_000))


@pytest.fixture
async def site():
    site = Site()
    async with serve([web.get("/{path:.*}", site.answer)]) as site.url:
        site.port = int(site.url.rpartition(":")[2])
        yield site
