"""The Hub's test jobs and the guide's examples, through `stoker dev` to handler.py and a real llama.cpp."""

import json
import os
import re
import shlex
import urllib.request

import pytest
import runpod

from tests.stoker.devqueue.process import KEY, started
from tests.support import fake_queue, models
from tests.support.worker import ROOT

pytestmark = pytest.mark.real

TESTS = json.loads((ROOT / ".runpod/tests.json").read_text())
GUIDE = (ROOT / "docs/deploy.md").read_text()


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    models.demo_gguf()
    env = {entry["key"]: entry["value"] for entry in TESTS["config"]["env"]}
    with started(tmp_path_factory.mktemp("dev"), "--handler", ROOT / "handler.py", **env) as dev:
        yield dev.ready()


@pytest.fixture
def examples(dev, monkeypatch):
    """The guide's code blocks by language, aimed at the local queue."""
    monkeypatch.setenv("ENDPOINT_ID", "dev")
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    monkeypatch.setattr(runpod, "endpoint_url_base", f"{dev.url}/v2")
    calling = (
        GUIDE.partition("## Calling it")[2].partition("\n## ")[0].replace("https://api.runpod.ai", dev.url)
    )
    assert "https://" not in calling
    return lambda language: re.findall(rf"```{language}\n(.*?)```", calling, re.S)


@pytest.mark.parametrize("case", TESTS["tests"], ids=lambda case: case["name"])
def test_a_hub_job_is_answered(dev, case):
    output = dev.endpoint().run_sync(case["input"], timeout=case["timeout"] // 1000)
    assert output, dev.log()
    if case["input"].get("stream"):
        assert "Paris" in fake_queue.text("".join(output))
    else:
        assert "Paris" in output[0]["choices"][0]["message"]["content"]


def shortened(example):
    """The demo model samples, and may ramble."""
    short = example.replace('"max_tokens": 512', '"max_tokens": 12, "temperature": 0')
    return short.replace("max_tokens=512", "max_tokens=12, temperature=0")


def test_the_curl_example(examples):
    [example] = examples("sh")
    _, url, *words = shlex.split(os.path.expandvars(shortened(example)).replace("\\\n", ""))
    options = list(zip(words[::2], words[1::2], strict=True))
    headers = dict(value.split(": ") for flag, value in options if flag == "-H")
    request = urllib.request.Request(url, dict(options)["-d"].encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        assert "Paris" in json.load(reply)["output"][0]["choices"][0]["message"]["content"]


@pytest.mark.parametrize("client", ["runpod", "openai"])
def test_a_python_example(examples, client, capsys):
    [example] = [code for code in examples("python") if f"import {client}\n" in code]
    exec(shortened(example), {})
    assert "Paris" in capsys.readouterr().out
