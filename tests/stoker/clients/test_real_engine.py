"""Every dialect, end to end on real llama.cpp."""

import contextlib
import csv
import json
import os
import re
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from stoker.clients import (
    RequestFailed,
    VLLMRequestGenerator,
    aanswer_rows,
    answer_rows,
    arun_bench,
    format_report,
    run_batch,
    run_bench,
)
from tests.stoker.clients.servers import results
from tests.stoker.devqueue.process import wait_for
from tests.support import models
from tests.support.net import free_port
from tests.support.serving import program
from tests.support.worker import ROOT, STOKER, Child, run

pytestmark = pytest.mark.real

KEY = "test-key"
FRANCE, LETTERS = "The capital of France is", "a b c d e f"
WAYS = ["direct", "queue", "gateway", "tgi", "vllm"]


@contextlib.contextmanager
def stoker_server(command, llama_url, folder):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def healthy():
        assert child.process.poll() is None, child.log()
        request = urllib.request.Request(f"{url}/health", headers={"Authorization": f"Bearer {KEY}"})
        with contextlib.suppress(OSError), direct.open(request, timeout=5):
            return True
        return False

    with Child(
        [*STOKER, command, "--port", str(port)], {"ENGINE_URL": llama_url, "API_KEY": KEY}, folder
    ) as child:
        try:
            wait_for(healthy, child.log)
            yield url
        finally:
            child.process.terminate()
            child.process.wait(60)


@pytest.fixture(scope="module")
def dev_url(llama_url, tmp_path_factory):
    with stoker_server("dev", llama_url, tmp_path_factory.mktemp("dev")) as url:
        yield url


@pytest.fixture(scope="module")
def serve_url(llama_url, tmp_path_factory):
    with stoker_server("serve", llama_url, tmp_path_factory.mktemp("serve")) as url:
        yield url


@pytest.fixture
def endpoint(request):
    """The URL and options of one way in."""
    server, path, dialect = {
        "direct": ("llama_url", "/v1", None),
        "queue": ("dev_url", "/v2/abc", None),
        "gateway": ("dev_url", "/v2/abc/openai/v1", None),
        "tgi": ("serve_url", "/generate_stream", None),
        "vllm": ("serve_url", "/generate", "vllm"),
    }[request.param]
    return request.getfixturevalue(server) + path, {"api_key": KEY, "dialect": dialect}


@pytest.mark.parametrize("endpoint", WAYS, indirect=True)
def test_batch_answers_rows_and_reports_one_that_cannot_fit(endpoint):
    url, options = endpoint
    Path("in.csv").write_text(f"id,prompt\nfr,{FRANCE}\nlong,{'word ' * 1100}\nletters,{LETTERS}\n")
    summary = run_batch("in.csv", url, "out.jsonl", max_tokens=4, temperature=0, stop=".", **options)
    france, long, letters = results()
    assert (summary.rows, summary.failed) == (3, 1)
    assert (france["text"].split()[0], letters["text"].split()[0]) == ("Paris", "g")
    assert "1024" in long["error"]["message"] and long["error"]["status"] in (400, 422)


@pytest.mark.parametrize("endpoint", WAYS, indirect=True)
def test_bench_counts_real_tokens(endpoint):
    url, options = endpoint
    shape = {"input_tokens": 12, "output_tokens": 4, "ignore_eos": True, "warmup": 0}
    report = run_bench(url, concurrency=2, requests=4, **shape, **options)
    [level] = report["levels"]
    assert (level["completed"], level["failures"], report["cold_start"]["error"]) == (4, {}, None)
    assert 0 < level["ttft_ms"]["mean"] <= level["latency_ms"]["mean"]
    assert (level["queue_delay_ms"] is not None) == (report["dialect"] == "queue")
    if report["dialect"] != "vllm":
        assert (level["output_tokens"], report["model"]) == (16, "smol")
        assert level["input_tokens"] == pytest.approx(48, abs=4)


@pytest.mark.parametrize("endpoint", WAYS, indirect=True)
def test_the_generator_gives_the_same_text_streamed_or_not(endpoint):
    url, _ = endpoint
    plain = VLLMRequestGenerator(url, max_tokens=1, api_key=KEY)
    several = VLLMRequestGenerator(url, n=2, max_tokens=1, stream=True, api_key=KEY)
    assert (plain(FRANCE), several(FRANCE)) == (" Paris", [" Paris", " Paris"])


@pytest.mark.parametrize("endpoint", ["direct", "queue"], indirect=True)
def test_chat_and_a_context_overflow(endpoint):
    generate = VLLMRequestGenerator(endpoint[0], max_tokens=10, api_key=KEY)
    assert "Paris" in generate([{"role": "user", "content": "What is the capital of France?"}])
    with pytest.raises(RequestFailed, match="context") as failed:
        generate("word " * 1100)
    assert failed.value.status == 400


def test_an_answer_that_ends_inside_its_reasoning_fails(llama_url):
    """The grammar makes the demo model open its reasoning, as a reasoning model does."""
    reasons = {"grammar": 'root ::= "<think>" [a-z ]{200}'}
    (row,) = answer_rows(["Why?"], llama_url, chat=True, max_tokens=12, temperature=0, extra_body=reasons)
    assert row["answer"] is None
    assert "still reasoning" in row["error"] and "--max-tokens" in row["error"]


async def test_the_first_command_in_the_docs_starts_the_demo_model_and_spends_only_on_labels():
    page = (ROOT / "docs/batch.md").read_text()
    table, command, last_line = re.search(
        r"reviews.csv\n(.*?)\$ (.*?)\n.*?([^\n]*)\n```", page, re.DOTALL
    ).groups()
    Path("reviews.csv").write_text(table)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = await run(["sh", "-ec", f"{command} --temperature 0"], {"PATH": path, "MAX_MODEL_LEN": 256})
    assert done.returncode == 0 and done.stdout.endswith(f"{last_line}\n"), done.stderr
    lines = results("labelled.csv.results")
    assert {line["text"] for line in lines} <= {"positive", "negative"}
    assert [line["usage"]["completion_tokens"] for line in lines] == [2, 2]


def test_a_schemas_fields_become_columns(llama_url):
    fields = {"mood": {"enum": ["happy", "angry"]}, "would_return": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    options = {"template": "Give the mood as JSON: {title}", "temperature": 0, "max_tokens": 60}
    run_batch([{"title": "Lovely"}], llama_url, "labelled.csv", schema=schema, **options)
    with open("labelled.csv", encoding="utf-8-sig") as file:
        [row] = csv.DictReader(file)
    assert list(row) == ["title", "mood", "would_return", "answer", "finish_reason", "error"]
    assert row["mood"] == json.loads(row["answer"])["mood"]


def test_choices_on_a_server_that_ignores_guided_choice(llama_url):
    (row,) = answer_rows(["Describe the capital of France."], llama_url, choices="Paris,Rome", temperature=0)
    assert (row["answer"], row["error"]) == ("Paris", None)


def test_choices_on_the_queue(dev_url):
    options = {"choices": ["Paris", "Rome"], "api_key": KEY, "temperature": 0, "max_tokens": 40}
    (row,) = answer_rows(["What is the capital of France?"], f"{dev_url}/v2/dev", **options)
    assert (row["answer"], row["error"]) == ("Paris", None)


async def test_embeddings_by_batch_and_bench():
    texts = ["The cat sleeps.", "Interest rates rose.", "A kitten naps.", "word " * 900]
    async with program({"MODEL_NAME": models.EMBEDDING_MODEL}) as server:
        *rows, long = await aanswer_rows(texts, f"{server.url}/v1/embeddings")
        report = await arun_bench(
            server.url, embed=True, batch_size=2, concurrency=2, requests=4, input_tokens=8
        )
    cat, rates, kitten = (np.array(row["embedding"]) for row in rows)
    assert cat @ kitten > cat @ rates + 0.3 and "maximum context length" in long["error"]
    assert report["levels"][0]["completed"] == 4 and report["levels"][0]["input_tokens"] >= 64


def test_bench_sees_a_shared_prefix_in_the_servers_cache(llama_url):
    options = {"shared_prefix_tokens": 60, "input_tokens": 6, "output_tokens": 2, "ignore_eos": True}
    report = run_bench(llama_url, concurrency=1, requests=3, **options)
    assert re.search(r"reports as cached: [89]\d% at 1", format_report(report))
    assert "another --seed" not in format_report(report)
