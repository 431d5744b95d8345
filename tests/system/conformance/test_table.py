"""The same jobs on every real engine. What each must do with them is read from docs/engines.md."""

import contextlib

import pytest
import pytest_asyncio

from engine.backends import KINDS
from tests.system.conformance import (
    agents,  # noqa: F401 - they fill FEATURES
    choices,  # noqa: F401 - they fill FEATURES
    constraints,  # noqa: F401 - they fill FEATURES
    pictures,  # noqa: F401 - they fill FEATURES
    routes,  # noqa: F401 - they fill FEATURES
)
from tests.system.conformance.rig import JobError, environment, running
from tests.system.conformance.table import FEATURES, documented
from utils.errors import ConfigError

TABLE = documented()
ENGINES = {
    "llama.cpp": pytest.mark.real,
    "ollama": (pytest.mark.real, pytest.mark.slow),
    "vllm": (pytest.mark.vllm, pytest.mark.timeout(900)),
}
CASES = [
    pytest.param(kind, row, marks=marks, id=f"{kind}-{feature.check.__name__}")
    for kind, marks in ENGINES.items()
    for row, feature in sorted(FEATURES.items(), key=lambda item: item[1].setup)
    if TABLE.get(row, {}).get(kind) != "untried"
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def start(tmp_path_factory):
    """Starts an engine, or keeps the one that runs if it is the one asked for."""
    current = {}
    async with contextlib.AsyncExitStack() as stack:

        async def switch(kind, setup):
            if (kind, setup) not in current:
                current.clear()
                await stack.aclose()
                env = environment(kind, setup, tmp_path_factory.mktemp(setup))
                current[kind, setup] = await stack.enter_async_context(running(env))
            await current[kind, setup].link.ready()

        yield switch


def test_each_row_has_a_check_and_each_engine_a_column():
    assert set(TABLE) == set(FEATURES)
    for cells in TABLE.values():
        assert set(cells) == set(KINDS)
        assert {cells[kind] for kind in ENGINES} <= {"yes", "refused", "uncounted", "untried"}


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize(("kind", "row"), CASES)
async def test_an_engine_does_what_the_table_says(start, kind, row):
    feature = FEATURES[row]

    async def run():
        await start(kind, feature.setup)
        await feature.check()

    if TABLE[row][kind] == "yes":
        await run()
        return
    if TABLE[row][kind] == "uncounted":
        with pytest.raises(AssertionError, match=r"assert 0 >= "):
            await run()
        return
    with pytest.raises((JobError, ConfigError)) as caught:
        await run()
    assert feature.name and feature.name in caught.value.message
    assert isinstance(caught.value, ConfigError) or caught.value.status == 400
