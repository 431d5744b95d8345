"""`stoker bench`: the shapes of its load, goodput, its advice, and comparing two reports."""

import itertools
import json
from pathlib import Path

import pytest

from stoker.clients import ClientError, arun_bench, compare_reports, format_report, load_report
from stoker.clients.bench import advice, prompts
from stoker.clients.bench.load import Measured
from stoker.clients.bench.metrics import level_record
from stoker.clients.bench.options import BenchOptions
from tests.stoker.clients.servers import run_stoker
from tests.stoker.clients.test_bench import SAMPLE, timed
from tests.support.fake_engine import FakeEngine
from tests.support.net import serve


def made(count, **options):
    settings = BenchOptions.read(options)
    return list(itertools.islice(prompts.bodies(prompts.rows_in_file(settings, count), settings), count))


def test_prompts_share_the_prefixes_and_vary_in_length_as_asked():
    options = {"shared_prefix_tokens": 50, "prefixes": 3, "input_tokens": 20, "length_spread": 0.5}
    bodies = made(300, **options, output_tokens=100)
    words = [body["prompt"].split() for body in bodies]
    assert len({tuple(one[:50]) for one in words}) == 3 and len({tuple(one[50:53]) for one in words}) == 300
    lengths, limits = [len(one) - 50 for one in words], [body["max_tokens"] for body in bodies]
    assert (min(lengths), max(lengths)) == (10, 30) and 50 <= min(limits) < 55 < 145 < max(limits) <= 150
    assert bodies == made(300, **options, output_tokens=100)


def test_goodput_counts_the_requests_within_both_limits():
    quick, late, slow = timed(0, [0.1, 0.2], 2), timed(0, [1, 1.1], 2), timed(0, [0.1, 2], 2)
    measured = Measured([quick, late, slow])
    cases = (None, {"ttft_ms": 500}, {"ttft_ms": 500, "tpot_ms": 200})
    levels = [level_record(measured, None, limits) for limits in cases]
    shares = [level["goodput_per_s"] and level["goodput_per_s"] / level["requests_per_s"] for level in levels]
    assert shares == [None, pytest.approx(2 / 3, 0.01), pytest.approx(1 / 3, 0.01)]


async def test_levels_that_all_leave_slots_free_are_said_to_be_still_rising():
    async with serve(FakeEngine(slots=4, gap=0.05).routes()) as url:
        report = await arun_bench(url, concurrency="1,2", requests=4, output_tokens=4, plot="p.svg")
    text = format_report(report)
    assert "at least 2; throughput was still rising" in text
    assert "recommended: at least 2" in Path("p.svg").read_text()
    assert next(line for line in text.splitlines() if line.startswith("Latency")).endswith(
        " -"
    )  # no p99 of 4


async def test_embeddings_are_measured_in_arrays(server):
    options = {"embed": True, "batch_size": 3, "max_ttft_ms": 60_000, "price_per_hour": 1, "plot": "p.png"}
    report = await arun_bench(server.url, concurrency=2, requests=4, input_tokens=5, **options)
    (level,) = report["levels"]
    assert server.bodies[-1].keys() == {"model", "input"} and len(server.bodies[-1]["input"]) == 3
    assert (level["input_tokens"], level["goodput_per_s"]) == (12, level["requests_per_s"])
    assert "p90 latency" in format_report(report) and "usage" not in format_report(report)


@pytest.mark.parametrize(("latency_s", "is_warned"), [(1.8, False), (0.1, True)])
def test_lateness_is_judged_beside_the_latency(latency_s, is_warned):
    level = level_record(Measured([timed(0, [0.05, latency_s], latency_s)], 1, 0.2, [0.011] * 20), None)
    assert bool(list(advice.warnings_for({"concurrency": 1, "rate": None, **level}, None))) is is_warned


def test_a_wrong_key_in_every_row_takes_a_few_lines(caplog):
    Path("rows.jsonl").write_text('{"question": "a"}\n' * 1319)
    with pytest.raises(ClientError, match="no usable prompt"):
        made(1, prompts="rows.jsonl")
    assert len(caplog.records) == 6 and "1,314 more" in caplog.text


async def test_two_reports_are_compared_at_the_levels_that_both_ran():
    other = load_report(SAMPLE)
    other["levels"] = other["levels"][:1]
    other["levels"][0]["output_tokens_per_s"] *= 2
    other["options"]["shared_prefix_tokens"] = 64
    Path("b.json").write_text(json.dumps(other))
    code, out, _ = await run_stoker("bench", "--compare", str(SAMPLE), "b.json")
    assert code == 0 and next(line for line in out.splitlines() if "Output tokens a" in line).endswith("2.00")
    assert "Only A ran concurrency 2" in out and "--shared-prefix-tokens differs, 0 against 64" in out
    other["levels"][0]["concurrency"] = 9
    with pytest.raises(ClientError, match="share no level"):
        compare_reports(load_report(SAMPLE), other)
    with pytest.raises(ClientError, match="Report B is damaged"):
        compare_reports(load_report(SAMPLE), {"levels": [{}]})
