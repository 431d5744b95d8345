"""A project's releases: what travels, which handler answers, and the way back."""

import json
import math
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.deploy import trial
from stoker.deploy.api import Api
from stoker.project import bundle
from tests.stoker.deploy.conftest import IMAGE, pasted
from tests.support import containers
from tests.support.control_plane import KEY
from tests.support.worker import ROOT, STOKER, Child
from utils.settings import DEMO_MODEL

pytestmark = pytest.mark.real

# It has a job shape of its own, a module and a data file, and does not call `main`.
HANDLER = """
from pathlib import Path
from shop_tools import shout

def handler(job):
    return {"said": shout(Path("data/greeting.txt").read_text() + job["input"]["who"])}
"""


def greet_with(greeting):
    Path("handler.py").write_text(HANDLER)
    Path("shop_tools.py").write_text("shout = str.upper\n")
    Path("data").mkdir(exist_ok=True)
    Path("data/greeting.txt").write_text(greeting)
    Path("test_input.json").write_text(json.dumps({"input": {"who": " it's me"}}))


@pytest.fixture
def shop(project, deploy):
    project(DEMO_MODEL)
    return lambda *words, **more: deploy(*words, "--yes", **{"image": None, **more})


def test_a_folder_becomes_an_endpoint_whose_releases_can_be_undone(shop, plane):
    first = shop()
    assert plane.endpoint["image"].startswith("ghcr.io/ggml-org/llama.cpp:")
    assert "Paris" in pasted(first)["choices"][0]["message"]["content"]
    assert "File      handler.py (" in first.stderr and "Worker dev-" in first.stderr
    of_the_first = set(plane.secrets)

    greet_with("hello")
    second = shop()
    assert pasted(second) == {"said": "HELLO IT'S ME"}
    assert len(plane.secrets) == len(of_the_first) + 1  # Stoker's own code is not sent again

    Path("shop_tools.py").write_text("import no_such_package\n")
    kept = dict(plane.secrets)
    said = shop("--max-workers", "9", code=1).stderr
    assert "No module named 'no_such_package'" in said and "The update was rolled back" in said
    assert pasted(second) == {"said": "HELLO IT'S ME"}
    assert plane.secrets == kept and plane.endpoint["workers"]["max"] == 2

    greet_with("bye")
    assert pasted(shop()) == {"said": "BYE IT'S ME"}
    assert len(plane.secrets) == len(kept) and of_the_first - plane.secrets.keys()
    status = shop("--status").stdout
    back = shop("--rollback").stderr
    assert pasted(second) == {"said": "HELLO IT'S ME"}
    assert f"is back at release {status.partition('--rollback goes to ')[2][:8]}." in back

    plane.secrets["stoker-by-hand"] = "the user's own"
    shop("--delete")
    assert plane.endpoints == {} and list(plane.secrets) == ["stoker-by-hand"]


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.slow
def test_an_answer_from_the_older_release_does_not_count(shop, plane, is_listed):
    greet_with("hello")
    shop()
    Path("shop_tools.py").write_text("def shout(text):\n    raise KeyError\n")
    plane.jobs_for_old_workers = 2
    plane.keeps_old_workers = is_listed
    said = shop(code=1).stderr
    assert said.count("older release took the job") == 2 and "The handler raised KeyError" in said


def test_a_container_whose_files_are_missing_is_noticed_at_once(shop, plane, monkeypatch):
    monkeypatch.setattr(plane, "_secret", lambda placeholder: placeholder[0])
    said = shop("--min-workers", "1", code=1).stderr
    assert "crashed. Stoker cannot start: its files did not arrive whole" in said and "cannot bill" in said
    assert plane.endpoint["workers"]["min"] == plane.endpoint["workers"]["max"] == 0
    shop("--no-test")
    assert plane.endpoint["workers"]["min"] == 1
    assert "no earlier release" in shop("--rollback", code=1).stderr


def test_a_container_that_dies_without_a_word_is_noticed_and_the_wait_shows_progress(
    shop, plane, monkeypatch
):
    monkeypatch.setattr(trial, "PROGRESS_EVERY_S", 0.05)
    plane.container = containers.running(["sh", "-c", "echo pulling weights; kill -9 $$"])
    said = shop(code=1).stderr
    assert "crashed." in said and "| pulling weights" in said and " s: waiting for RunPod" in said


def test_the_folders_handler_runs_on_a_stock_image(shop, plane):
    greet_with("hello")
    assert pasted(shop(image=IMAGE)) == {"said": "HELLO IT'S ME"}
    assert len(plane.secrets) == 1


def image_with(files):
    def container(endpoint, names, folder):
        (folder / "app").mkdir()
        for name, content in files.items():
            (folder / "app" / name).write_bytes(content)
        return containers.in_a_folder(endpoint, names, folder)

    return container


def test_a_file_that_is_too_large_to_travel_must_be_in_the_image(shop, plane):
    greet_with("hello")
    large = random.Random(0).randbytes(bundle.MOST_PACKED_BYTES)
    Path("index.bin").write_bytes(large)
    said = shop(code=1).stderr
    assert "It would fit without index.bin." in said and "stoker image" in said and plane.writes == []
    plane.container = image_with({"index.bin": large})
    assert "index.bin must be in the image" in shop(image=IMAGE).stderr
    Path("index.bin").write_bytes(large[::-1])
    said = shop(code=1).stderr
    assert "index.bin: FAILED" in said and "Build the image again" in said and "rolled back" in said


def test_from_a_checkout_an_image_with_another_handler_is_refused(deploy, plane):
    for name in ("stoker/entry.py", "engine/core.py", "handler.py"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, name)
    plane.container = image_with({"handler.py": HANDLER.encode()})
    assert "handler.py: FAILED" in deploy(DEMO_MODEL, "--yes", code=1).stderr


def test_a_load_balancer_is_tested_over_http(shop, plane):
    result = shop("--load-balancer")
    assert result.stdout.startswith(f"Base URL: {plane.url}/lb/ep1/v1\n")
    assert "Paris" in pasted(result)["choices"][0]["message"]["content"]
    greet_with("hello")
    assert "A load balancer takes only HTTP requests" in shop(code=1).stderr


def test_secrets_survive_lost_replies_and_a_copy_of_the_endpoint_keeps_its_own(shop, plane):
    plane.fail("POST /v2/account/secrets", took_effect=True, times=2)
    shop("--no-test")
    stored = dict(plane.secrets)
    plane.create(plane.sent("POST /v2/serverless$")[0] | {"name": "a copy"})
    shop("--delete")
    assert plane.secrets == stored


def test_a_rollback_is_refused_once_its_files_are_gone(shop, plane):
    shop("--no-test")
    last = list(plane.secrets)[-1]
    greet_with("hello")
    plane.fail("DELETE", 500, times=math.inf)
    shop("--no-test")
    del plane.secrets[last]
    assert "have been deleted" in shop("--rollback", code=1).stderr


def test_ctrl_c_during_the_upload_leaves_no_secret(shop, plane, monkeypatch):
    create_secret = Api.create_secret

    def interrupted(api, name, value):
        create_secret(api, name, value)
        raise KeyboardInterrupt

    monkeypatch.setattr(Api, "create_secret", interrupted)
    assert "It was interrupted. Nothing was changed" in shop(code=1).stderr and plane.secrets == {}


def test_the_handler_is_not_lost_to_a_deploy_from_another_folder(shop, plane):
    shop("--no-test")
    os.chdir("..")
    assert "this folder has no handler.py" in shop("--name", "shop", "--no-test", code=1).stderr
    assert "Stoker's own" in shop("--name", "shop", "--no-test", "--unset", "handler").stderr


def test_a_file_that_holds_the_key_does_not_travel(shop, plane):
    Path("notes.txt").write_text(f"my key is {KEY}")
    assert "notes.txt holds your RUNPOD_API_KEY" in shop(code=1).stderr and plane.writes == []
    assert "notes.txt holds" in CliRunner().invoke(main, ["image"], env={"RUNPOD_API_KEY": KEY}).stderr


@pytest.mark.parametrize("holds_logs_open", [True, False])
@pytest.mark.slow
async def test_logs_follow_a_worker_from_its_start_and_repeat_no_line(
    shop, plane, user_env, holds_logs_open, tmp_path_factory
):
    gate = tmp_path_factory.mktemp("gate") / "fifo"
    os.mkfifo(gate)
    script = f"print('one', 'same', 'same', sep='\\n'); open('{gate}').read(); print('same\\ntwo'); input()"
    plane.container = containers.running([sys.executable, "-c", script])
    plane.holds_logs_open = holds_logs_open
    shop("--no-test")
    with Child([*STOKER, "deploy", "--logs", "--api-url", plane.url], user_env) as child:
        await child.until(lambda: "No worker runs now" in child.log())
        plane.answer("POST", "/v2/ep1/run", {"input": {"prompt": "Hi"}}, f"Bearer {KEY}")
        await child.until(lambda: child.log().count("| same") == 2)
        gate.write_text("")
        await child.until(lambda: "| two" in child.log())
        child.process.send_signal(signal.SIGINT)
        assert await child.exited() == 0
        lines = [line.partition(" | ")[2] for line in child.log().splitlines()]
    assert [line for line in lines if line in ("one", "same", "two")] == [
        "one",
        "same",
        "same",
        "same",
        "two",
    ]
