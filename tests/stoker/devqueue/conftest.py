import pytest

from tests.stoker.devqueue.rig import rigged


@pytest.fixture
async def rig():
    async with rigged() as running:
        yield running
