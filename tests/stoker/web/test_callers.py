"""Who called, and which request: API_KEYS and x-request-id."""

import logging
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from engine.engines import Engines
from engine.runtime.process import inheritable
from stoker import cli, hooks, lifecycle
from stoker.deploy.screen import Screen
from stoker.jobs import Job
from tests.stoker.devqueue.rig import rigged
from tests.support.serving import calling, served
from tests.support.vast import QUICK, vast_worker
from utils.errors import ConfigError
from utils.settings import ServerSettings, Settings, project_file

COMPLETIONS = "/v1/completions"
HI = {"prompt": "Hi", "max_tokens": 2}
KEYS = "ada=hush-one==, bo=hush=two"
ADA = {"Authorization": "Bearer hush-one=="}
ID = "x-request-id"


@pytest.fixture
def logged(caplog, monkeypatch):
    """Gives the lines that hold a text, however an earlier test has set up the log."""
    logger = logging.getLogger("stoker")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "stoker")
    return lambda text: [line for line in caplog.messages if text in line]


async def test_a_keys_name_is_in_the_record_the_log_and_the_metrics(fake, logged):
    records = []
    async with served(fake.url, API_KEY="hush-plain", API_KEYS=KEYS) as server:
        hooks.recording.append(records.append)
        behind_runpod = {"Authorization": "Bearer rp", "x-api-key": "hush=two"}
        for headers in (ADA, behind_runpod, {"x-api-key": "hush-plain"}):
            assert (await server.call(COMPLETIONS, HI, headers=headers)).status == 200
        for wrong in ("ada", "hush-one", "ada=hush-one==", KEYS):
            assert (await server.call(COMPLETIONS, HI, headers={"x-api-key": wrong})).status == 401
        page = (await server.call("/metrics", headers=ADA)).said
    assert [record.caller for record in records] == ["ada", "bo", None]
    assert f"caller bo, request {records[1].request_id}" in logged(records[1].id)[0]
    written = re.findall(r'stoker_caller_tokens_total\{caller="(\w+)",kind="completion".*\} (\S+)', page)
    assert written == [("ada", "2.0"), ("bo", "2.0")]
    assert "hush" not in page + repr(records) and not logged("hush")


@pytest.mark.parametrize(
    ("typed", "keys"),
    [
        ("a=1,a=2", {"1": "a", "2": "a"}),
        (" a = 1;\nb@c.d=x=y==,\n", {"1": "a", "x=y==": "b@c.d"}),
        ("a=plain", {"plain": "a"}),
    ],
)
def test_ways_to_list_keys(typed, keys):
    assert ServerSettings.load({"API_KEY": "plain", "API_KEYS": typed}).keys == {"plain": None, **keys}


@pytest.mark.parametrize(
    "typed",
    [
        *("hush", "hush=", "hush==", "=hush", "a=1,hush", "hush/+=x", "a=hush b=hush2", "a='hush'", ","),
        *("a=hush,b=hush", "hush=hush", "a=***", "***", '{"a": "hush"}'),
    ],
)
def test_a_malformed_list_is_refused_and_not_quoted(typed):
    with pytest.raises(ConfigError, match=r"^API_KEYS ") as refusal:
        ServerSettings.load({"API_KEYS": typed})
    assert "hush" not in refusal.value.message


@pytest.mark.parametrize("typed", [KEYS, "ada=hush-one,hush-two"])
@pytest.mark.parametrize("flag", ["--all", "--json"])
def test_check_shows_no_key(typed, flag):
    result = CliRunner().invoke(
        cli.main, ["check", flag], env={"API_KEYS": typed, "ENGINE_URL": "localhost:1"}
    )
    assert result.exit_code == (typed != KEYS) and "hush" not in result.output


def test_a_deploy_and_an_engine_see_no_key():
    screen = Screen({"API_KEYS": KEYS}, yes=True, public={})
    assert screen.shown({"API_KEYS": KEYS}) == {"API_KEYS": "***"}
    assert screen.safe("not hush=two") == "not ***"
    assert inheritable({"API_KEYS": KEYS, "api_keys": KEYS, "HOME": "/"}) == {"HOME": "/"}


@pytest.mark.parametrize("value", ['"a=hush"', '["a=hush"]', '{a = "hush"}'])
def test_the_project_file_may_not_hold_keys(value):
    Path(project_file.NAME).write_text(f"[settings]\napi_keys = {value}\n")
    with pytest.raises(ConfigError, match=r"Set API_KEYS in \.env") as refusal:
        project_file.read()
    assert "hush" not in refusal.value.message


async def test_every_reply_has_an_id_that_is_in_one_line_of_the_log(fake, logged):
    page = {"Origin": "https://app.example"}
    async with served(fake.url, API_KEYS=KEYS, CORS_ORIGINS="*") as server:
        replies = [
            await server.call(COMPLETIONS, HI, headers=ADA | page),
            await server.call(COMPLETIONS, {**HI, "stream": True}, headers=ADA),
            await server.call(COMPLETIONS, {"prompt": 7}, headers=ADA),
            await server.call(COMPLETIONS, data=b"{", headers=ADA),
            await server.call(COMPLETIONS, HI),
            await server.call("/hush?key=hush", headers=ADA),
            await server.call(COMPLETIONS, method="OPTIONS", headers=page),
            await server.call("/health"),
        ]
    assert [reply.status for reply in replies] == [200, 200, 400, 400, 401, 404, 204, 200]
    assert [len(logged(reply.headers[ID])) for reply in replies] == [1] * len(replies)
    assert logged(replies[4].headers[ID])[0].endswith(f"POST {COMPLETIONS} 401")
    assert ID in replies[0].headers["Access-Control-Expose-Headers"]
    assert not logged("hush")


async def test_a_callers_id_is_kept_only_if_it_is_harmless(fake, logged):
    async with served(fake.url, API_KEY="hush") as server:

        async def answered_as(given):
            return (await server.call(COMPLETIONS, HI, headers={"x-api-key": "hush", ID: given})).headers[ID]

        assert await answered_as("order-7:a.b_c") == "order-7:a.b_c" and logged("request order-7:a.b_c")
        for given in ("", "a" * 65, "a, caller root", "é", "%s", "hush"):
            assert re.fullmatch("req-[0-9a-f]{16}", await answered_as(given))


async def test_the_local_queue_links_a_request_to_its_job_and_tells_its_worker_the_name(logged, monkeypatch):
    async with rigged(api_keys=KEYS) as rig, calling(rig.url) as queue:
        sent = await queue.call("/run", {"input": HI}, headers=ADA)
        refused = [await queue.call("/health"), await queue.call("/hush", headers=ADA)]
        taken = await rig.worker().take()
    assert logged(sent.headers[ID])[0].endswith(f"POST /run 200, caller ada, job {taken['id']}")
    assert [(reply.status, len(logged(reply.headers[ID]))) for reply in refused] == [(401, 1), (404, 1)]
    assert "hush" not in repr(taken) and not logged("hush")
    assert Job(dict(taken), Engines(Settings())).record().caller is None
    monkeypatch.setenv(lifecycle.LOCAL_QUEUE_VARIABLE, "true")
    assert Job(taken, Engines(Settings())).record().caller == "ada"


@pytest.mark.processes
async def test_on_vast_the_id_passes_through_the_sdk_to_the_jobs_line(fake):
    async with vast_worker({**QUICK, "ENGINE_URL": fake.url}) as vast:
        forged = vast.scaler.auth_data("stranger")
        for payload, envelope, line in (
            (HI, {}, "job http-.* completed: .*, request {}\n"),
            ({**HI, "stream": True}, {}, "job http-.* completed: .*, request {}\n"),
            (HI, {"auth_data": forged}, f"request {{}}: POST {COMPLETIONS} 401\n"),
            (None, {}, f"request {{}}: POST {COMPLETIONS} 422\n"),
        ):
            async with vast.post(COMPLETIONS, payload, **envelope) as reply:
                await reply.read()
            pattern = re.compile(line.format(reply.headers[ID]))
            await vast.child.until(lambda pattern=pattern: pattern.search(vast.child.log()), 20)
            assert vast.child.log().count(reply.headers[ID]) == 1
