import pytest

from stoker.clients import retries
from tests.stoker.clients.servers import MockQueue, Scripted
from tests.support.net import serve


@pytest.fixture(autouse=True)
def _short_back_off(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY_S", 0.001)


@pytest.fixture
async def server():
    scripted = Scripted()
    async with serve(scripted.routes()) as scripted.url:
        yield scripted


@pytest.fixture
async def queue():
    mock = MockQueue()
    async with serve(mock.routes()) as base:
        mock.url = f"{base}/v2/abc"
        yield mock
