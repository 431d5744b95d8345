"""`stoker deploy` run twice, beside other endpoints, and through an API that fails."""

import asyncio
import math
from unittest import mock

import pytest

from stoker.clients import retries
from stoker.clients.errors import ClientError
from stoker.deploy import actions
from stoker.deploy.api import Api
from tests.stoker.deploy.conftest import SMALL
from tests.support.control_plane import KEY, ControlPlane

pytestmark = pytest.mark.real

CREATE = "POST /v2/serverless$"


def test_nothing_is_created_or_deleted_without_consent(deploy, plane):
    assert "no terminal to ask on, so add --yes" in deploy(SMALL, code=1).stderr
    assert "You did not agree. Nothing was changed" in deploy(SMALL, typed="\n", code=1).stderr
    assert plane.writes == []
    deploy(SMALL, "--no-test", typed="y\n")
    assert "No test job was sent" in deploy(SMALL).stderr
    deploy(SMALL, "--delete", code=1)
    deploy(SMALL, "--delete", typed="n\n", code=1)
    assert "DELETE" in deploy(SMALL, "--delete", "--yes", "--dry-run").stdout
    assert len(plane.writes) == 1
    deploy("--name", "stoker-org-8b", "--delete", typed="y\n")
    assert plane.endpoints == {}
    assert "There is no endpoint named" in deploy(SMALL, "--status", code=1).stderr


def test_a_reply_in_another_order_and_with_more_fields_is_no_difference(create, plane):
    create()
    plane.endpoint["gpu"] |= {"pools": plane.endpoint["gpu"]["pools"][::-1], "newField": 1}
    assert "Nothing to change" in create().stderr and len(plane.writes) == 1


@pytest.mark.parametrize("words", [["--name", ""], ["--name", " a"], ["--name", "a\nb"], [""]])
def test_a_blank_name_does_not_mean_the_default_endpoint(deploy, create, plane, words):
    create()
    deploy(*words, "--delete", "--yes", MODEL_NAME=SMALL, code=2)
    assert len(plane.endpoints) == 1


def test_a_pool_that_runs_out_of_stock_does_not_move_the_endpoint(create, plane):
    create()
    for card in plane.cards:
        card["availability"] = "NONE" if card["pool"] == "AMPERE_16" else "HIGH"
    said = create().stderr
    assert "Nothing to change" in said and "AMPERE_16 is out of stock" in said


@pytest.mark.parametrize("action", ["--no-test", "--delete", "--status"])
def test_an_endpoint_without_the_mark_is_left_alone(deploy, create, plane, action):
    create()
    del plane.endpoint["env"]["STOKER_DEPLOY"]
    assert "was not made by `stoker deploy`" in deploy(SMALL, "--yes", action, code=1).stderr
    assert len(plane.writes) == 1


def test_of_namesakes_only_the_marked_are_updated_and_deleted(deploy, create, plane):
    create()
    plane.create(plane.writes[0] | {"env": {}})
    plane.create(plane.writes[0])
    assert "2 endpoints have this name" in create(LOG_LEVEL="debug").stderr
    assert [id for id, one in plane.endpoints.items() if "LOG_LEVEL" in one["env"]] == ["ep1"]
    deploy(SMALL, "--delete", "--yes")
    assert list(plane.endpoints) == ["ep2"]


@pytest.mark.parametrize("status", [None, 502])
@pytest.mark.parametrize("fate", [{"took_effect": True}, {"lands_after": 3}])
def test_a_create_whose_reply_is_lost_is_found(create, plane, status, fate):
    plane.fail(CREATE, status, **fate)
    assert "Created stoker-org-8b as ep1" in create().stderr
    assert len(plane.sent(CREATE)) == len(plane.endpoints) == 1


@pytest.mark.parametrize("lands_after", [None, 6])
def test_a_create_that_is_not_found_is_left_to_the_next_run(create, plane, lands_after):
    plane.fail(CREATE, lands_after=lands_after)
    assert "has not appeared" in create(code=1).stderr and plane.endpoints == {}
    create()
    assert len(plane.endpoints) == 1


@pytest.mark.parametrize("status", [None, 503])
@pytest.mark.parametrize("took_effect", [False, True])
def test_every_other_request_is_repeated(deploy, create, plane, status, took_effect):
    for pattern in ("GET /v2/serverless", "GET /v2/catalog", "PATCH", "DELETE"):
        plane.fail(pattern, status, took_effect=took_effect, times=3)
    create()
    create(LOG_LEVEL="debug")
    assert plane.endpoint["env"]["LOG_LEVEL"] == "debug"
    deploy(SMALL, "--delete", "--yes")
    assert plane.endpoints == {}


@pytest.mark.parametrize("made", [True, False])
def test_a_create_whose_reply_has_no_id_is_looked_for(create, plane, monkeypatch, made):
    really_create = plane.create
    monkeypatch.setattr(plane, "create", lambda body: {"ok": bool(made and really_create(body))})
    said = create(SMALL, "--min-workers", "1", code=0 if made else 1).stderr
    unsure = "may have been created, and then its warm workers bill: see --status"
    assert ("Created stoker-org-8b as ep1" if made else unsure) in said


def test_ctrl_c_while_a_lost_create_is_looked_for_says_what_may_bill(create, plane, monkeypatch):
    plane.fail(CREATE)
    monkeypatch.setattr(actions, "time", mock.Mock(**{"sleep.side_effect": KeyboardInterrupt}))
    assert "It was interrupted. stoker-org-8b may have been created" in create(code=1).stderr


def test_a_refused_update_changes_nothing_and_says_so(create, plane):
    create()
    plane.fail("PATCH", 422)
    said = create(LOG_LEVEL="debug", code=1).stderr
    assert "RunPod refused" in said and "bills while a worker runs" in said and len(plane.sent("PATCH")) == 1


def test_a_rate_limit_is_waited_out_unless_it_is_long(create, plane, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(retries.asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    plane.fail(CREATE, 429, headers={"Retry-After": 3000})
    assert "try again in 3000 s" in create(code=1).stderr
    plane.fail(CREATE, 429, headers={"Retry-After": 17}, times=2)
    create()
    assert waits == [17, 17] and len(plane.endpoints) == 1


def test_a_wrong_key_and_a_lasting_failure_are_one_sentence(create, plane):
    [line] = create(RUNPOD_API_KEY="wrong-key", code=1).stderr.splitlines()
    assert "401" in line and "RUNPOD_API_KEY" in line and "wrong-key" not in line
    assert len(plane.exchanges) == 1
    plane.fail("GET", 500, times=math.inf)
    [line] = create(code=1).stderr.splitlines()
    assert "This was asked for" in line


def test_a_redirect_is_not_followed(create, plane, tmp_path):
    with ControlPlane(tmp_path, {}) as other:
        plane.fail("GET", 307, headers={"Location": f"{other.url}/v2/serverless"})
        assert "It redirects to" in create(code=1).stderr and other.exchanges == []


@pytest.mark.parametrize(
    ("api", "reported", "used"),
    [
        ("http://127.0.0.1:1", "http://127.0.0.1:2/v2/e/run", "http://127.0.0.1:2/v2/e"),
        ("http://127.0.0.1:1/v2/", "https://api.runpod.ai/v2/e/run", "http://127.0.0.1:1/v2/a%2F%24b"),
        ("http://localhost:1", "", "http://localhost:1/v2/a%2F%24b"),
        ("https://api.runpod.io", "https://jobs.test/v2/e/run", "https://jobs.test/v2/e"),
        ("https://api.runpod.io", "http://jobs.test/v2/e/run", "https://api.runpod.ai/v2/a%2F%24b"),
    ],
)
def test_where_jobs_go(api, reported, used):
    """Only addresses are worked out here: nothing is sent."""
    assert Api(api, KEY, str).address({"id": "a/$b", "requestUrls": {"run": reported}}).base == used


def test_the_key_is_not_sent_in_the_clear():
    with pytest.raises(ClientError, match="https://"):
        Api("http://api.test", KEY, str)
