"""Every dialect, end to end on real llama.cpp."""

import contextlib
import urllib.request
from pathlib import Path

import pytest

from stoker.clients import RequestFailed, VLLMRequestGenerator, run_batch, run_bench
from tests.stoker.clients.servers import results
from tests.stoker.devqueue.process import wait_for
from tests.support.net import free_port
from tests.support.worker import STOKER, Child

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
