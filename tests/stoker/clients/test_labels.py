"""`--choices` on servers that take different forms, its estimate, and a benchmark of the same requests."""

import json
import shutil
from pathlib import Path

import pytest

from stoker.clients import BatchSummary, ClientError, aanswer_rows, arun_batch, arun_bench, compare_reports
from tests.stoker.clients.servers import prompt_of, refusal, results, saying
from tests.stoker.clients.test_batch import SAMPLES

TOLD = "Answer with one of these labels: good, bad.\n\n"
SAID = {"choice": "bad", "string": '"bad"', "object": '{"label": "bad"}'}


def form_of(body):
    return "choice" if "guided_choice" in body else body["response_format"]["json_schema"]["schema"]["type"]


def taking(form, otherwise):
    return lambda body, _: saying(SAID[form]) if form_of(body) == form else otherwise()


@pytest.mark.parametrize(
    ("script", "forms"),
    [
        (taking("choice", None), ["choice", "choice"]),
        (taking("string", lambda: saying("Well, I", "length")), ["choice", "string", "string"]),
        (taking("string", lambda: saying("", "length")), ["choice", "string", "string"]),
        (taking("object", lambda: refusal(400, "unknown")), ["choice", "string", "object", "object"]),
    ],
    ids=["takes a choice", "ignores it", "ignores it and reasons", "takes only an object"],
)
async def test_the_cheapest_form_that_works_is_found_once(server, script, forms):
    server.script = script
    rows = await aanswer_rows(["a", "b"], server.url, choices="good,bad", concurrency=1)
    assert [row["answer"] for row in rows] == ["bad", "bad"]
    assert [form_of(body) for body in server.bodies] == forms
    assert set(server.prompts) == {f"{TOLD}a", f"{TOLD}b"}
    assert [body.get("max_tokens") for body in server.bodies] == [
        8 if one == "choice" else None for one in forms
    ]


async def test_a_row_that_fails_in_every_form_costs_the_others_nothing(server):
    server.script = lambda body, _: refusal(400, "no") if prompt_of(body)[-1] == "a" else saying("good")
    rows = await aanswer_rows(["a", "b"], server.url, choices="good,bad", concurrency=1)
    assert [row["answer"] for row in rows] == [None, "good"] and form_of(server.bodies[-1]) == "choice"


async def test_each_form_is_a_new_job_on_a_queue(queue):
    def script(body):
        text = SAID["string"] if form_of(body) == "string" else "Well"
        return {"status": "COMPLETED", "output": [{"choices": [{"text": text, "finish_reason": "stop"}]}]}

    queue.script = script
    [row] = await aanswer_rows(["a"], queue.url, choices="good,bad")
    assert (row["answer"], len(queue.prompts)) == ("bad", 2)


async def test_the_labels_open_the_users_last_message(server):
    server.script = lambda *_: saying("good")
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bad"}]
    await aanswer_rows([[*earlier, {"role": "user", "content": [picture]}]], server.url, choices="good,bad")
    last = {"role": "user", "content": [{"type": "text", "text": TOLD.strip()}, picture]}
    assert server.bodies[0]["messages"] == [*earlier, last]


async def test_labels_of_an_earlier_release_resume(server):
    """The sample has the first of two rows, from a release that asked for each label inside an object."""
    shutil.copy(SAMPLES / "batch-v1-choices.jsonl", "out.jsonl")
    Path("in.csv").write_text("title\nLovely\nAwful\n")
    server.script = lambda *_: saying("bad")
    server.listed = [results()[0]["batch"]["model"]]
    options = {"template": "Rate {title}", "choices": "good,bad", "temperature": 0}
    with pytest.raises(ClientError, match=r"did not record which.*delete out\.jsonl\."):
        await arun_batch("in.csv", server.url, "out.jsonl", **options | {"template": "Say {title}"})
    assert await arun_batch("in.csv", server.url, "out.jsonl", **options) == BatchSummary(rows=2, resumed=1)
    assert server.prompts == [f"{TOLD}Rate Awful"] and [one["text"] for one in results()] == ["good", "bad"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_tokens": 5, "n": 2}, "about 40 tokens in, at most 40 out, cost at most 0.120000."),
        ({"chat": True}, "about 120 tokens in, an unknown number out, cost at least 0.120000."),
        ({"embed": True}, "about 40 tokens in, about 0 out, cost about 0.040000."),
        ({"max_tokens": 5, "limit": 1}, "about 10 tokens in, at most 5 out, cost at most 0.020000."),
    ],
)
async def test_a_dry_run_estimates_from_the_text(server, options, said):
    rows = [letter * 40 for letter in "abcd"]
    summary = await arun_batch(
        rows, server.url, "o.jsonl", dry_run=True, price_per_million="1000,2000", **options
    )
    assert f"{said}\nIt takes 4 bytes of text for a token" in str(summary.estimate)
    assert (server.bodies, server.other_calls) == ([], [])


async def test_after_a_trial_the_estimate_rests_on_its_counts(server):
    rows = [letter * 40 for letter in "abcdef"]
    await arun_batch(rows, server.url, "out.jsonl", limit=2)
    estimate = (await arun_batch(rows, server.url, "out.jsonl", dry_run=True, price_per_hour=1)).estimate
    rest = await arun_batch(rows, server.url, "out.jsonl")
    assert (estimate.prompt_tokens, estimate.completion_tokens) == (
        rest.prompt_tokens,
        rest.completion_tokens,
    )
    assert "counts for the 2 rows" in estimate.basis and "--price-per-hour is left out" in estimate.basis


@pytest.mark.parametrize("shape", [{"schema": {"type": "object"}}, {"choices": "good,bad"}])
async def test_bench_sends_what_batch_sends_and_saves_no_prompt(server, shape):
    server.script = lambda body, _: (
        refusal(400, "no") if "guided_choice" in body else saying('{"label": "bad"}')
    )
    Path("in.csv").write_text("title\nLovely\n")
    options = {"template": "Secret {title}", "system": "Secret too", **shape}
    await aanswer_rows("in.csv", server.url, temperature=0, max_tokens=128, **options)
    of_batch = server.bodies[-1]
    level = {"prompts": "in.csv", "concurrency": 1, "requests": 1}
    report = await arun_bench(server.url, **level, **options)
    assert server.bodies[-1] == {**of_batch, "stream": True, "stream_options": {"include_usage": True}}
    assert "Secret" not in json.dumps(report)
    other = await arun_bench(server.url, **level, **options | {"template": "Say {title}"})
    assert "Warning: --template" in compare_reports(report, other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template": "{a}"}, "name it with --prompts"),
        ({"choices": "a,b", "ignore_eos": True}, "--ignore-eos"),
    ],
)
async def test_bench_refuses_what_it_cannot_measure(server, options, cause):
    with pytest.raises(ClientError, match=cause):
        await arun_bench(server.url, **options)
