import asyncio
import itertools
import json
import statistics
import time
from pathlib import Path

import pytest
from aiohttp import web

from stoker.clients import Client, ClientError, Reply, RequestFailed, arun_bench, format_report, load_report
from stoker.clients.bench import advice
from stoker.clients.bench.load import Load, Measured, Sample, arrivals
from stoker.clients.bench.metrics import distribution, level_record
from stoker.clients.bench.prompts import WORDS, synthetic
from tests.stoker.clients.servers import MockGenerate, refusal, run_stoker, sse
from tests.support.fake_engine import words
from tests.support.net import free_port, serve, until

SAMPLE = Path(__file__).with_name("samples") / "bench-v1.json"
USAGE = {"prompt_tokens": 7, "completion_tokens": 10}


def streamed(*deltas):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": USAGE, "metric": {"gpu": 0.5}}
    return sse(*events, last, "[DONE]")


def timed(due, text_times, ended, tokens=5, failure=None):
    reply = Reply(usage={"prompt_tokens": 15, "completion_tokens": tokens})
    for at in text_times:
        reply.record_tokens(reply.choice(0), at)
    return Sample(due, due, ended, reply, failure)


def test_figures_follow_from_known_timings():
    samples = [
        timed(10.0, [10.1, 10.3, 10.5], 10.6),
        timed(10.5, [10.8, 11.6], 11.7),
        timed(11.0, [11.001], 12.0, failure=RequestFailed("busy", "overloaded", 429)),
    ]
    level = level_record(Measured(samples), price_per_hour=3.6)
    assert (level["completed"], level["failures"]) == (2, {"overloaded (429)": 1})
    assert level["ttft_ms"] == {"mean": 200, "p50": 200, "p90": 280, "p99": 298}
    assert (level["itl_ms"]["mean"], level["itl_ms"]["p50"]) == (400, 200)
    assert (level["tpot_ms"]["mean"], level["latency_ms"]["mean"]) == (150, 900)
    assert (level["requests_per_s"], level["output_tokens_per_s"], level["total_tokens_per_s"]) == (1, 5, 20)
    assert level["cost_per_million_output_tokens"] == pytest.approx(200)
    assert level["cost_per_million_total_tokens"] == pytest.approx(50)
    assert level["queue_delay_ms"] is None


def test_percentiles_agree_with_the_standard_library():
    values = [(i * 37) % 101 for i in range(57)]
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    assert [distribution(values)[f"p{p}"] for p in (50, 90, 99)] == pytest.approx(
        [cuts[49], cuts[89], cuts[98]]
    )


def test_the_lightest_level_that_is_nearly_the_fastest_is_recommended():
    levels = [
        {"most_in_flight": n, "output_tokens_per_s": speed, "ttft_ms": {"p90": ttft}, "failed": failed}
        for n, speed, ttft, failed in [
            (1, 50, 40, 0),
            (8, 390, 90, 0),
            (16, 400, 200, 0),
            (32, 600, 300, 1),
            (64, 700, 900, 0),
        ]
    ]
    chosen = [advice.recommend(levels, {"ttft_ms": limit}) for limit in (10, 50, 500, 1000)]
    assert [c and c["concurrency"] for c in chosen] == [None, 1, 8, 64]
    assert [c["still_rising"] for c in chosen[1:]] == [False, False, True]


@pytest.mark.parametrize(("most", "warned"), [(8, False), (5, True)])
def test_a_level_that_never_reached_its_concurrency_says_so(most, warned):
    level = load_report(Path(__file__).with_name("samples") / "bench-v1.json")["levels"][0]
    level.update(concurrency=8, most_in_flight=most, requests=level["requests"] * 8)
    assert (
        any(f"at most {most} requests were in" in said for said in advice.warnings_for(level, None)) == warned
    )


def test_synthetic_prompts_are_seeded_and_share_no_prefix():
    prompts = list(itertools.islice(synthetic(20, seed=1), 5000))
    assert prompts[:3] == list(itertools.islice(synthetic(20, seed=1), 3))
    assert next(synthetic(20, seed=2)) != prompts[0]
    assert {len(prompt.split()) for prompt in prompts} == {20}
    assert len({prompt.split()[0] for prompt in prompts[:300]}) == 300
    assert len({tuple(prompt.split()[:2]) for prompt in prompts}) == 5000
    assert not [a for a, b in itertools.permutations(WORDS, 2) if b.startswith(a)]


def test_arrivals_are_a_seeded_poisson_process():
    times = list(itertools.islice(arrivals(50, seed=3), 5000))
    gaps = [b - a for a, b in itertools.pairwise(times)]
    assert times[:9] == list(itertools.islice(arrivals(50, seed=3), 9))
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.02, 0.02], rel=0.05)


async def test_exactly_that_many_are_in_flight(server):
    async def one_leaves_when_five_are_in(*_):
        inside.append(turn := object())
        peaks.append(len(inside))
        await until(lambda: inside[0] is turn and (len(inside) == 5 or len(peaks) in (1, 21)))
        inside.pop(0)
        return web.Response(text=streamed({"content": "a"}))

    inside, peaks, server.script = [], [], one_leaves_when_five_are_in
    [level] = (await arun_bench(server.url, concurrency=5, requests=20, warmup=0))["levels"]
    assert peaks == [1, 1, 2, 3, 4] + [5] * 16
    assert (level["completed"], level["most_in_flight"]) == (20, 5)


async def test_a_late_request_is_timed_from_when_it_was_due_and_the_client_owns_up(fake):
    def slow_bodies():
        for _ in range(4):
            time.sleep(0.1)
            yield {"prompt": "x", "stream": True}

    async with Client(fake.url) as client:
        measured = await Load(client, slow_bodies(), lambda: None).run(None, 1000, 0)
    level = {"concurrency": None, "rate": 1000, **level_record(measured, None)}
    last = level["requests"][-1]
    assert last["due_ms"] == pytest.approx(list(itertools.islice(arrivals(1000, 0), 4))[-1] * 1000, abs=0.01)
    assert last["ttft_ms"] > last["send_lag_ms"] > 380
    assert "itself a bottleneck" in next(advice.warnings_for(level, None))


def test_an_idle_client_gives_no_warning():
    level = level_record(Measured([timed(0, [1, 2], 2)], 1, 0.2, [0.001] * 20), None)
    assert list(advice.warnings_for({"concurrency": 1, "rate": None, **level}, 5)) == []


async def test_counts_come_from_usage_and_empty_events_are_not_tokens(server):
    async def script(_, request):
        await (reply := web.StreamResponse()).prepare(request)
        await reply.write(sse({"choices": [{"delta": {"role": "assistant", "content": ""}}]}).encode())
        await asyncio.sleep(0.05)
        await reply.write(streamed({"reasoning_content": "hm"}, {}, {"content": "a b"}).encode())
        return reply

    server.script = script
    [level] = (await arun_bench(server.url, chat=True, concurrency=1, requests=2))["levels"]
    request = level["requests"][0]
    assert (level["input_tokens"], level["output_tokens"]) == (14, 20)
    assert len(request["text_times_ms"]) == 2 and request["ttft_ms"] >= 50
    assert (request["text"], request["usage"], request["metric"]) == ("a b", USAGE, {"gpu": 0.5})


@pytest.mark.parametrize(
    ("chat", "logprobs"), [(False, {"logprobs": 0}), (True, {"logprobs": True, "top_logprobs": 0})]
)
async def test_what_is_sent_and_what_is_left_out(fake, chat, logprobs):
    options = {
        "ignore_eos": True,
        "best_of": 2,
        "logprobs": 0,
        "extra_body": {"top_k": 1},
        "output_tokens": 3,
    }
    report = await arun_bench(fake.url, concurrency="1, 2", requests=2, warmup=3, chat=chat, **options)
    assert len(fake.calls) == 1 + 3 + 2 + 2
    assert [len(level["requests"]) for level in report["levels"]] == [2, 2]
    assert report["cold_start"]["text"] == words(3)
    assert len({str(call.body.pop("messages" if chat else "prompt")) for call in fake.calls}) == 8
    fixed = {"model": "paced", "stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    assert fake.calls[-1].body == {
        **fixed,
        "max_tokens": 3,
        "ignore_eos": True,
        "best_of": 2,
        "top_k": 1,
        **logprobs,
    }


async def test_the_cold_start_includes_the_call_that_woke_the_endpoint(fake):
    async def waking(request):
        await asyncio.sleep(0.3)
        return await fake.models(request)

    async with serve([web.get("/v1/models", waking), web.post("/v1/completions", fake.generate)]) as url:
        report = await arun_bench(url, concurrency=1, requests=1)
    assert report["cold_start"]["ttft_ms"] >= 300


async def test_failures_are_counted_by_cause_and_never_retried(fake):
    faults = [None, None, "drop", "drop", "reset", "refuse"]
    Path("p.jsonl").write_text("\n".join(json.dumps({"prompt": "x", "fake": {"fault": f}}) for f in faults))
    report = await arun_bench(
        fake.url, prompts="p.jsonl", concurrency=1, requests=6, warmup=0, max_ttft_ms=1e6
    )
    [level] = report["levels"]
    assert level["failures"] == {
        "incomplete_stream": 2,
        "connection_lost": 1,
        "invalid_request_error (400)": 1,
    }
    assert (level["output_tokens"], len(fake.calls), report["recommendation"]) == (2 * 128, 7, None)
    text = format_report(report)
    assert "2 incomplete_stream" in text and "No level ran" in text and "7 requests share 6 prompts" in text


async def test_the_queues_delay_is_reported(queue):
    queue.script = lambda _: {"status": "COMPLETED", "delayTime": 250, "output": [streamed({"content": "a"})]}
    report = await arun_bench(queue.url, rate=200, requests=4)
    assert (report["levels"][0]["queue_delay_ms"]["mean"], report["levels"][0]["output_tokens"]) == (250, 40)
    assert "Queue delay" in format_report(report)


@pytest.mark.parametrize(("tgi", "dialect", "tokens"), [(True, "tgi", 6), (False, "vllm", None)])
async def test_generate_routes_are_told_apart_and_tokens_are_not_guessed(tgi, dialect, tokens):
    async with serve(MockGenerate(tgi=tgi).routes()) as url:
        report = await arun_bench(
            f"{url}/generate", concurrency=2, requests=2, price_per_hour=1, plot="p.svg"
        )
    [level] = report["levels"]
    assert (report["dialect"], level["completed"], level["output_tokens"]) == (dialect, 2, tokens)
    assert ("no `usage`" in format_report(report)) == (tokens is None)


async def test_the_command_prints_saves_and_plots(fake):
    flags = "--concurrency 1,4 --requests 4 --output-tokens 4 --max-ttft-ms 60000 --price-per-hour 2"
    files = "--json r.json --plot p.png --api-key a-secret"
    code, out, _ = await run_stoker("bench", f"{fake.url}/v1?token=a-secret", *flags.split(), *files.split())
    assert (code, out) == (0, format_report(load_report("r.json")) + "\n")
    assert "Recommended concurrency" in out and "cost of a million output tokens" in out
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert "a-secret" not in Path("r.json").read_text()


async def test_the_command_fails_in_one_line_or_when_a_level_does():
    code, out, err = await run_stoker("bench", f"127.0.0.1:{free_port()}/generate")
    assert (code, out, err.count("\n")) == (1, "", 1) and "Cannot reach" in err
    mock = MockGenerate()
    mock.cut = True
    async with serve(mock.routes()) as url:
        code, out, _ = await run_stoker("bench", f"{url}/generate", "--concurrency", "2")
    assert code == 1 and "16 incomplete_stream" in out


async def test_a_refused_key_ends_the_run_at_once(server):
    server.script = lambda *_: refusal(401, "wrong key")
    with pytest.raises(ClientError, match="wrong key"):
        await arun_bench(server.url)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"concurrency": "1,x"}, "--concurrency"),
        ({"concurrency": "0"}, "--concurrency"),
        ({"rate": "nan"}, "--rate"),
        ({"rate": 1, "concurrency": 1}, "not both"),
        ({"json": "no/r.json"}, "folder does not exist"),
        ({"plot": "p.txt"}, r"\.png"),
        ({"prompts": "none.txt"}, "Cannot read"),
        ({"extra_body": {"stream": False}}, "`stream`"),
    ],
)
async def test_mistakes_are_refused_before_any_request(fake, options, cause):
    with pytest.raises(ClientError, match=cause):
        await arun_bench(fake.url, **options)
    assert fake.calls + fake.other_calls == []


async def test_a_version_1_report_still_opens_and_has_todays_fields(fake):
    old = load_report(SAMPLE)
    assert [level["output_tokens"] for level in old["levels"]] == [6, 6]
    assert "Recommended concurrency: 2" in format_report(old)
    new = await arun_bench(fake.url, concurrency=1, requests=1)
    for pick in (lambda r: r, lambda r: r["levels"][0], lambda r: r["levels"][0]["requests"][0]):
        assert pick(old).keys() <= pick(new).keys()


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"format": "stoker-bench", "version": 2}', "newer"), ("[]", "not a"), ("{", "not a")],
)
def test_other_files_are_not_taken_for_reports(text, cause):
    Path("r.json").write_text(text)
    with pytest.raises(ClientError, match=cause):
        load_report("r.json")
