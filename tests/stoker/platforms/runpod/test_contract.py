"""RunPod cannot be reached from a test, so Stoker is held to what the stock SDK sends."""

import sys

import pytest

from tests.support.contract import assert_same_wire
from tests.support.worker import HANDLER

pytestmark = pytest.mark.processes


@pytest.mark.parametrize(("loop", "slots"), [("stoker", 1), ("stoker", 4), ("sdk", 4)])
async def test_urls_headers_and_bodies_are_the_sdks(fake, loop, slots):
    env = {"ENGINE_URL": fake.url, "MAX_CONCURRENCY": slots, "WORKER_LOOP": loop}
    await assert_same_wire(sys.executable, HANDLER, env)
