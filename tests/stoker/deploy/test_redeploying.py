"""An endpoint's shape, and what a second deploy changes of it."""

import json
from pathlib import Path

import pytest

from tests.stoker.deploy.conftest import HUB_TOKEN, IMAGE, MEDIUM, SMALL, variables, write_settings

pytestmark = pytest.mark.real

WEIGHTS = {"id": "vol-tx", "name": "weights", "size": 50, "dataCenter": "US-TX-3"}


@pytest.fixture
def update(deploy):
    """Deploys the project in the working directory, with no question and no test job."""
    return lambda *words, **env: deploy(*words, "--yes", "--no-test", **{"image": None, **env}).stderr


def test_what_flags_have_set_lasts(update, plane):
    plane.volumes["network"].append(WEIGHTS)
    shape = "--gpu ADA_24 --min-workers 1 --max-workers 5 --idle-timeout 30 --job-timeout 90 --volume weights"
    container = f"--image {IMAGE} --registry mine --disk 99 --min-cuda 13.0 --env MINE --send-hf-token"
    update(SMALL, *shape.split(), *container.split(), MINE="kept", HF_TOKEN=HUB_TOKEN)
    first = plane.endpoint
    assert first["workers"] == {"min": 1, "max": 5, "idleTimeout": 30} and first["timeout"] == 90_000
    assert first["mounts"]["network"] == [{"volumeId": "vol-tx"}] and first["dataCenterIds"] == ["US-TX-3"]
    assert "Nothing to change" in update(SMALL)

    update(SMALL, "--max-workers", "3")
    assert plane.writes[-1] == {"workers": {"min": 1, "max": 3, "idleTimeout": 30}}
    update(SMALL, *(f"--unset={name}" for name in ("volume", "gpu", "min-workers", "registry", "MINE")))
    now = plane.endpoint
    assert (now["mounts"]["network"], now["dataCenterIds"], now["registry"]) == ([], [], None)
    assert now["gpu"]["pools"] == ["AMPERE_16", "AMPERE_24"] and now["workers"]["min"] == 0
    assert variables(now).keys() == {"MODEL_NAME", "HF_TOKEN", "RUNPOD_INIT_TIMEOUT"} and now["disk"] == 99


def test_what_the_console_has_set_lasts_until_the_project_changes_it(update, plane):
    write_settings("max_model_len = 4096\nlog_level = 'debug'", "max_workers = 3")
    update()
    plane.endpoint["workers"] |= {"min": 1, "max": 7}
    plane.endpoint["env"] |= {"MAX_MODEL_LEN": "2048", "timeout": "of a handler"}
    del plane.endpoint["env"]["LOG_LEVEL"]
    plane.endpoint["gpu"] |= {"minCudaVersion": None, "allowedCudaVersions": ["12.8"]}
    plane.endpoint["scaling"] = {"type": "REQUEST_COUNT", "requestCount": 9}
    del plane.endpoint["workers"]["idleTimeout"]
    said = update()
    assert "Nothing to change" in said and "set them: LOG_LEVEL, MAX_MODEL_LEN, max_workers." in said

    write_settings("max_model_len = 8192\nlog_level = 'debug'", "max_workers = 4\nidle_timeout = 20")
    update()
    assert plane.endpoint["workers"] == {"min": 1, "max": 4, "idleTimeout": 20}
    assert plane.endpoint["scaling"]["type"] == "QUEUE_DELAY"
    assert plane.endpoint["gpu"]["allowedCudaVersions"] == ["12.8"]
    env = plane.endpoint["env"]
    assert (env["MAX_MODEL_LEN"], env["timeout"], env.get("LOG_LEVEL")) == ("8192", "of a handler", None)


def test_a_flag_wins_over_the_file_and_a_line_that_is_deleted_goes_back_to_its_default(update, plane):
    write_settings("my_own = 1", "min_workers = 1\nmax_workers = 3")
    Path(".env").write_text("LOG_LEVEL=debug\n")
    update("--max-workers", "5")
    assert "Nothing to change" in update() and plane.endpoint["workers"]["max"] == 5
    assert (plane.endpoint["env"]["MY_OWN"], plane.endpoint["workers"]["min"]) == ("1", 1)
    write_settings()
    Path(".env").unlink()
    said = update()
    assert "removes LOG_LEVEL" in said and "removes MY_OWN" in said
    assert (plane.endpoint["workers"]["min"], plane.endpoint["workers"]["max"]) == (0, 5)


def test_a_larger_model_moves_to_larger_gpus_unless_they_were_named(deploy, update, plane):
    write_settings()
    update()
    write_settings(model=MEDIUM)
    update()
    assert plane.endpoint["gpu"]["pools"] == ["AMPERE_24"] and plane.endpoint["disk"] > 30
    deploy("--rollback", "--yes", image=None)
    assert plane.endpoint["gpu"]["pools"] == ["AMPERE_16", "AMPERE_24"]
    assert plane.endpoint["env"]["MODEL_NAME"] == SMALL
    plane.endpoint["gpu"]["pools"] = ["AMPERE_16"]
    assert "does not fit the endpoint's 1 x AMPERE_16" in update(code=1)


def test_an_endpoint_of_the_last_release_keeps_its_shape(update, plane):
    old = {
        "name": "stoker-org-8b",
        "type": "QUEUE",
        "image": IMAGE,
        "gpu": {"pools": ["ADA_24"], "count": 1, "minCudaVersion": "12.8"},
        "disk": 17,
        "scaling": {"type": "REQUEST_COUNT", "requestCount": 8},
        "workers": {"min": 0, "max": 4},
        "env": {"MODEL_NAME": SMALL, "RUNPOD_INIT_TIMEOUT": "1380", "STOKER_DEPLOY": "1"},
    }
    plane.create(old)
    update(SMALL, LOG_LEVEL="debug")
    [request] = plane.writes
    assert request.keys() == {"env"} and variables(request) == variables(old) | {"LOG_LEVEL": "debug"}


def test_an_endpoint_that_runpod_has_scaled_to_nothing_is_started_again(update, plane):
    write_settings(endpoint="max_workers = 3")
    update()
    plane.endpoint["workers"]["max"] = 0
    update()
    assert plane.endpoint["workers"]["max"] == 3


def test_a_network_volume_is_created_where_asked_and_its_gpus_are_chosen_there(deploy, update, plane):
    words = (SMALL, "--volume", "new", "--data-center", "us-tx-3")
    assert "bills until it is deleted" in deploy(*words, "--dry-run").stderr and plane.writes == []
    update(*words)
    assert plane.volumes["network"] == [{"id": "vol0", "name": "new", "size": 17, "dataCenter": "US-TX-3"}]
    assert plane.endpoint["gpu"]["pools"] == ["ADA_24"]
    assert "Nothing to change" in update(*words)
    assert "The volume is in US-TX-3" in update(SMALL, "--data-center", "EU-RO-1", code=1)
    assert "Its volume is kept, and bills" in deploy(SMALL, "--delete", "--yes").stderr


def test_a_failure_after_a_volume_was_created_says_that_it_bills(update, plane):
    plane.fail("POST /v2/serverless$", 422)
    said = update(SMALL, "--volume", "new", "--data-center", "EU-RO-1", code=1)
    assert "The new volume new bills until you delete it" in said and plane.secrets == {}
    update(SMALL)
    plane.fail("PATCH", 422)
    assert "The new volume next bills" in update(
        SMALL, "--volume", "next", "--data-center", "EU-RO-1", code=1
    )


def test_a_model_on_a_volume_is_deployed_with_it(update, plane):
    plane.volumes["global"] += [{"id": f"g{number}", "name": f"global{number}"} for number in range(3)]
    words = ("/runpod-volume/my.gguf", "--volume", "global2")
    assert "name a pool with --gpu" in update(*words, code=1)
    update(*words, "--gpu", "L4")
    assert plane.endpoint["mounts"] == {"network": [], "global": [{"volumeId": "g2"}]}
    assert plane.endpoint["env"]["MODEL_NAME"] == "/runpod-volume/my.gguf"
    assert "a pool of" in update(SMALL, "--volume", "g1", LORA_ADAPTERS="a=/runpod-volume/a.gguf")


def test_a_load_balancer_gets_its_ports_and_stays_one(deploy, update, plane):
    body = json.loads(deploy(SMALL, "--dry-run", ENDPOINT_TYPE="lb", CORS_ORIGINS="*", PORT="1").stdout)
    assert (body["type"], body["ports"], body["workers"]["idleTimeout"]) == (
        "LOAD_BALANCER",
        ["80/http"],
        300,
    )
    assert (body["env"]["PORT"], body["env"]["CORS_ORIGINS"]) == ("80", "*")
    update(SMALL, "--load-balancer")
    assert "Nothing to change" in update(SMALL)
    assert "RunPod cannot change that" in update(SMALL, ENDPOINT_TYPE="queue", code=1)


def test_the_pools_their_number_and_the_model_last_apart_from_each_other(update, plane):
    write_settings()
    update(MEDIUM, "--gpu", "AMPERE_80")
    update("--gpu-count", "2")
    assert (plane.endpoint["gpu"]["pools"], plane.endpoint["gpu"]["count"]) == (["AMPERE_80"], 2)
    assert "set them: MODEL_NAME" in update("--gpu", "ADA_24")
    assert (plane.endpoint["gpu"]["count"], plane.endpoint["env"]["MODEL_NAME"]) == (2, MEDIUM)


def test_a_variable_that_a_flag_has_sent_follows_its_value_but_a_token_needs_the_flag(update, plane):
    update(SMALL, "--env", "PASSWORD", "--send-hf-token", PASSWORD="first", HF_TOKEN=HUB_TOKEN)
    assert "Nothing to change" in update(SMALL)
    said = update(SMALL, PASSWORD="second", HF_TOKEN="hf_someoneElses")
    assert (plane.endpoint["env"]["PASSWORD"], plane.endpoint["env"]["HF_TOKEN"]) == ("second", HUB_TOKEN)
    assert "keeps its HF_TOKEN" in said
    update(SMALL, "--unset", "PASSWORD", PASSWORD="third")
    assert "Nothing to change" in update(SMALL, PASSWORD="fourth") and "PASSWORD" not in plane.endpoint["env"]


def test_a_rollback_brings_a_models_volume_back_and_leaves_the_workers_to_the_file(deploy, update, plane):
    plane.volumes["network"].append(WEIGHTS)
    write_settings(endpoint="volume = 'weights'\ngpu = 'ADA_24'", model="/runpod-volume/my.gguf")
    update()
    write_settings("prompt_file = 'system_prompt.txt'", "min_workers = 1")
    assert "PROMPT_FILE=system_prompt.txt" in update() and not plane.endpoint["mounts"]["network"]
    deploy("--rollback", "--yes", image=None)
    assert plane.endpoint["mounts"]["network"] and plane.endpoint["workers"]["min"] == 1
    write_settings()
    update()
    assert plane.endpoint["workers"]["min"] == 0
    Path("stoker.toml").write_text("not TOML")
    deploy("--delete", "--name", "shop", "--yes")
