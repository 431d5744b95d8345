"""Oversize, deep and wide input is refused at every entry point, in a real process under a memory cap."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.entry_points import ENTRY_POINTS, MESSAGE, OK, WRONG, chat, nested
from utils import jsonio

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("name", ENTRY_POINTS)
@pytest.mark.slow
async def test_an_entry_point_refuses_with_the_cause_and_goes_on_serving(name, fake, tmp_path):
    async with ENTRY_POINTS[name]({"ENGINE_URL": fake.url}, tmp_path) as entry_point:
        calls = len(fake.calls)
        # At 30 MB, a regular expression that steps over these escapes outgrows the cap.
        deep = WRONG["deep, after escapes"](entry_point.limit_bytes - 10_000)
        assert "more than 100 levels" in await entry_point.send(deep)
        if entry_point.has_own_limit:
            assert f"{entry_point.limit_bytes:,} bytes" in await entry_point.send(
                b" " * (entry_point.limit_bytes + 1)
            )
        if name in ("serve", "dev", "vast"):
            assert "2,000,000 JSON values" in await entry_point.send(WRONG["tiny arrays"](4_000_000))
        assert len(fake.calls) == calls
        assert await entry_point.send(chat(MESSAGE)) == OK


@pytest.mark.parametrize(("extra", "refused"), [(0, False), (1, True)])
def test_values_are_counted_outside_strings_only(extra, refused):
    strings = ['\\"[,{' * 30_000, "\\", "é,"]
    assert jsonio.too_wide(json.dumps(strings + [0] * (jsonio.MAX_VALUES - len(strings) + extra))) is refused


@given(st.lists(st.text('[]{}"\\,é', max_size=200), max_size=8), st.integers(0, 2000))
def test_cutting_off_a_deep_job_leaves_its_neighbours_as_they_were(strings, levels):
    neighbour = json.dumps(strings).encode()
    deep = (
        b'{"a":' * 150 + b"[" * levels + b"[%b,%b]" % (neighbour, nested(2200)) + b"]" * levels + b"}" * 150
    )
    before, cut, after = jsonio.loads(b"[%b,%b,%b]" % (neighbour, deep, neighbour))
    assert before == after == strings
    assert jsonio.too_deep(cut)


@pytest.mark.parametrize(("levels", "refused"), [(100, False), (101, True)])
def test_the_limit_on_depth_is_exact(levels, refused):
    assert jsonio.too_deep(jsonio.loads(nested(2 * levels))) is refused
