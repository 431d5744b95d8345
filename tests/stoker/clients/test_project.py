"""`batch` and `bench` with no URL, which start the folder's project, and the keys in its .env."""

import asyncio
import os
import signal
from pathlib import Path

import aiohttp
import psutil
import pytest

from stoker.clients import BatchSummary, ClientError, aanswer_rows, arun_batch, arun_bench, project
from stoker.clients.target import Target
from tests.stoker.clients.servers import prompts_file, results, run_stoker, stoker
from tests.support.net import until
from tests.support.worker import alive

HANDLER = """
import os, pathlib, subprocess
from engine import Engine
from utils import JobInput

subprocess.Popen(["sleep", "600"])

async def handler(job):
    print("a line of the handler")
    pathlib.Path("address").write_text(job["headers"]["host"])
    if "prompt" in (job["input"].get("openai_input") or {}):
        job["input"]["openai_input"]["prompt"] += os.environ["ENDING"]
    async for output in Engine().generate(JobInput(job["input"])):
        yield output
"""


@pytest.fixture
def shop(fake):
    """A project whose own `utils`, address and key must not get in the way."""
    Path("handler.py").write_text(HANDLER)
    Path("utils.py").write_text("raise SystemExit('the wrong utils')")
    Path(".env").write_text(f"ENDING=!\nAPI_KEY=for-others\nENGINE_URL={fake.url}\n")
    settings = 'max_concurrency = 4\nport = 1\nserved_model_name = "shop"\nmax_waiting = 0'
    Path("stoker.toml").write_text(f'model = "org/first"\n[settings]\n{settings}\n')
    return fake


@pytest.fixture
def no_start(monkeypatch):
    def forbid():
        monkeypatch.setattr(project, "serving", lambda: pytest.fail("The project was started."))

    return forbid


async def test_batch_runs_the_projects_handler_and_resumes_only_with_its_model(shop, no_start, capfd):
    prompts = prompts_file(12)
    shop.gap = 0.02
    await arun_batch("in.txt", None, "out.jsonl", max_tokens=3, limit=1)
    summary = await arun_batch("in.txt", None, "out.jsonl", max_tokens=3)
    assert summary == BatchSummary(rows=12, cut_by_length=12, resumed=1)
    sent = [call.body["prompt"] for call in shop.calls]
    assert sorted(one for one in sent if one.endswith("!")) == sorted(f"{prompt}!" for prompt in prompts)
    assert shop.most_inside == 4 and results()[-1]["batch"]["model"] == "shop"
    out, err = capfd.readouterr()
    assert out == "" and "a line of the handler" in err and "req-" not in err and "job " not in err

    no_start()
    assert (await arun_batch("in.txt", None, "out.jsonl", max_tokens=3)).resumed == 12
    Path("stoker.toml").write_text(Path("stoker.toml").read_text().replace("first", "second"))
    with pytest.raises(ClientError, match=r"another model \(org/first, not org/second\)"):
        await arun_batch("in.txt", None, "out.jsonl", max_tokens=3)


async def test_bench_measures_up_to_the_projects_slots(shop):
    report = await arun_bench(None, requests=4, input_tokens=4, output_tokens=2)
    assert [(level["concurrency"], level["completed"]) for level in report["levels"]] == [
        (1, 4),
        (2, 4),
        (4, 4),
    ]
    assert any("has 4 slots" in warning for warning in report["warnings"])


async def test_a_model_that_the_project_lacks_is_not_answered_by_another(shop):
    with pytest.raises(ClientError, match="serves shop, and not --model org/other"):
        await aanswer_rows(["a"], None, model="org/other")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
async def test_the_server_is_private_and_ends_with_its_client(shop, number, code):
    Path("in.jsonl").write_text('{"prompt": "a", "fake": {"fault": "silent"}}')
    async with stoker("batch", "in.jsonl", "-o", "out.jsonl", stderr=asyncio.subprocess.DEVNULL) as client:
        await until(lambda: any("fake" in call.body for call in shop.calls))
        [server] = psutil.Process(client.pid).children()
        family = [server, *server.children(recursive=True)]
        address = Path("address").read_text()
        assert address.startswith("127.0.0.1:") and "sleep" in [one.name() for one in family]
        async with aiohttp.request("GET", f"http://{address}/v1/models") as reply:
            assert reply.status == 401
        client.send_signal(number)
        assert await client.wait() == code
    await until(lambda: not alive(family), timeout=15)


async def test_a_failed_start_shows_its_cause():
    Path("handler.py").write_text("import not_installed")
    prompts_file(1)
    code, _, err = await run_stoker("batch", "in.txt", "-o", "out.jsonl")
    assert code == 1 and "No module named 'not_installed'" in err and "did not start" in err
    assert "Traceback" not in err and not Path("out.jsonl").exists()


async def test_mistakes_and_dry_runs_start_nothing(no_start):
    no_start()
    Path("in.csv").write_text("title\nLovely\n")
    with pytest.raises(ClientError, match="no `prompt` column"):
        await arun_batch("in.csv", None, "out.csv")
    with pytest.raises(ClientError, match="no `body` column"):
        await arun_bench(None, prompts="in.csv", template="{body}")
    with pytest.raises(ClientError, match="give its URL"):
        await arun_batch("in.csv", None, "out.csv", column="title", api_key="key")
    with pytest.raises(ClientError, match="not an HTTP address"):  # as from a shell variable that is not set
        await arun_batch("in.csv", "", "out.csv", column="title")
    assert (await arun_batch("in.csv", None, "out.csv", column="title", dry_run=True)).rows == 1
    assert os.listdir() == ["in.csv"]


async def test_both_commands_read_the_key_in_dotenv(server, caplog):
    Path(".env").write_text(
        f'RUNPOD_API_KEY=runpods\nexport openai_api_key="ours"\nOPENAI_BASE_URL={server.url}\n'
    )
    await aanswer_rows(["a"], server.url)
    await arun_bench(server.url, concurrency=1, requests=1)
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer ours"}
    Path(".env").write_text("another program's secret")
    await aanswer_rows(["a"], server.url)
    assert "Authorization" not in server.headers[-1]
    assert ".env, line 1" in caplog.text and "secret" not in caplog.text


async def test_a_base_url_in_dotenv_does_not_draw_the_environments_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "openais")
    Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\n")
    await aanswer_rows(["a"], server.url)
    assert "Authorization" not in server.headers[-1]


@pytest.mark.parametrize(
    ("url", "base", "key"),
    [
        ("https://api.runpod.ai/v2/abc", {}, "runpods"),
        ("http://api.runpod.ai/v2/abc", {}, None),
        ("https://abc.proxy.runpod.net/v1", {}, None),
        ("http://localhost:8000/v1", {}, None),
        ("https://api.openai.com/v1", {}, "openais"),
        ("https://api.openai.com/v1", {"OPENAI_BASE_URL": "http://localhost:8000"}, None),
    ],
)
def test_a_key_in_a_file_goes_only_to_its_service(url, base, key):
    variables = {"RUNPOD_API_KEY": "runpods", "OPENAI_API_KEY": "openais", **base}
    assert Target.parse(url).key_in_file(variables) == key
