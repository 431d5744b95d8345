"""What `stoker deploy` asks RunPod for: pools, sizes and variables."""

import json
import math
import re
import sys
from pathlib import Path

import pytest

from stoker.deploy import plan
from stoker.project import image
from tests.engine.models.helpers import tiny_llama
from tests.stoker.deploy.conftest import GATED, HUB_TOKEN, IMAGE, LARGE, MEDIUM, SMALL, variables
from tests.support import models
from tests.support.control_plane import card
from tests.support.worker import ROOT, run

pytestmark = pytest.mark.real


@pytest.fixture
def planned(deploy):
    return lambda *words, **env: json.loads(deploy(*words, "--dry-run", **env).stdout)


def test_a_dry_run_prints_the_request_that_a_real_run_sends(deploy, create, plane):
    result = deploy(SMALL, "--dry-run", "--yes")
    assert plane.writes == []
    assert "1 x AMPERE_16 (A4500, A4000) at $0.60 an hour" in result.stderr
    assert "up to $0.70 an hour while a worker runs, and $1.40 while all do" in result.stderr
    create()
    assert "$0.60 an hour: a pool of" in result.stderr
    [sent] = plane.writes
    assert sent | {"env": sent["env"] | {"STOKER_DEPLOY": "***"}} == json.loads(result.stdout)
    assert sent | {"env": variables(sent)} == {
        "name": "stoker-org-8b",
        "type": "QUEUE",
        "image": IMAGE,
        "gpu": {"pools": ["AMPERE_16", "AMPERE_24"], "count": 1, "minCudaVersion": "12.8"},
        "disk": 17,
        "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4},
        "workers": {"min": 0, "max": 2, "idleTimeout": 300},
        "flashboot": "FLASHBOOT",
        "timeout": 600_000,
        "env": {"MODEL_NAME": SMALL, "RUNPOD_INIT_TIMEOUT": "1380"},
    }


def test_a_pool_needs_room_on_every_card_stock_a_price_and_cuda(planned, plane):
    plane.cards = [
        card("roomy", "MIXED", 48, 0.1),
        card("cramped", "MIXED", 16, 0.1),
        card("gone", "SOLD_OUT", 48, 0.2, stock="NONE"),
        card("unpriced", "PRIVATE", 48, None),
        card("MI300X", "OTHER_MAKE", 192, 0.3, maker="AMD"),
        card("old", "OLD_DRIVER", 48, 0.4, cuda=("12.4",)),
        card("dear", "DEAR", 80, 1.3),
        card("near", "NEAR", 48, 1.2),
        card("cheap", "CHEAP", 48, 1.0, cuda=("12.11",)),
    ]
    assert planned(MEDIUM)["gpu"]["pools"] == ["CHEAP", "NEAR"]


def test_20_gb_of_weights_on_vllm_get_a_card_of_24(deploy, planned, shared_hub, tmp_path):
    with (tmp_path / "sparse").open("wb") as weights:
        weights.truncate(20 << 30)
    shared_hub.add("org/20gb", {"config.json": b"{}", "model.safetensors": tmp_path / "sparse"})
    Path(".env").write_text("ENGINE=vllm\nGPU_MEMORY_UTILIZATION=0.8\n")
    held_back = deploy("org/20gb", "--dry-run")
    assert json.loads(held_back.stdout)["gpu"]["pools"] == ["AMPERE_24"]
    assert "using 0.95 of the GPU's memory" in held_back.stderr
    assert planned("org/20gb", "--env", "GPU_MEMORY_UTILIZATION")["gpu"]["pools"] == ["AMPERE_48"]


def test_a_model_named_by_two_variables_is_sent_whole_and_this_networks_hosts_are_not(deploy):
    named = {"LLAMA_CACHED_MODEL": SMALL, "LLAMA_CACHED_GGUF_PATH": "model-Q4_0.gguf"}
    sent = json.loads(deploy("--dry-run", **named, PRIVATE_MEDIA_HOSTS="127.0.0.1").stdout)["env"]
    assert named.keys() <= sent.keys() and "PRIVATE_MEDIA_HOSTS" not in sent


def test_several_gpus_serve_when_no_card_does_and_each_header_is_read_once(deploy, plane, headers_read):
    plane.cards = [card("L4", "AMPERE_24", 24, 0.7), card("lone", "SINGLE", 32, 0.1, most=1)]
    result = deploy(LARGE, "--dry-run", EMBEDDING_MODEL=models.EMBEDDING_MODEL)
    body = json.loads(result.stdout)
    assert (body["gpu"]["pools"], body["gpu"]["count"]) == (["AMPERE_24"], 2)
    assert "at $1.40 an hour" in result.stderr
    assert sorted(headers_read) == [LARGE, models.EMBEDDING_MODEL]
    assert 0.9 * body["disk"] > 40 and int(body["env"]["RUNPOD_INIT_TIMEOUT"]) > 1200 + 40_000 / 50


def test_the_users_context_and_slots_decide_the_card_and_the_scaler(planned, deploy):
    body = planned(
        SMALL, "--load-balancer", MAX_MODEL_LEN="8K", MAX_CONCURRENCY="36", LLAMA_ARG_N_PARALLEL="1"
    )
    assert (body["gpu"]["pools"], body["scaling"]["requestCount"]) == (["AMPERE_48"], 36)
    assert "only just fits" in deploy(SMALL, "--dry-run", MAX_MODEL_LEN="100K").stderr
    body = planned(SMALL, "--load-balancer", MAX_CONCURRENCY="64")
    assert (body["gpu"]["pools"][0], body["scaling"]["requestCount"]) == ("AMPERE_24", 64)
    refused = deploy(
        SMALL, "--dry-run", "--gpu-count", "1", code=1, MAX_MODEL_LEN="128K", MAX_CONCURRENCY="64"
    )
    assert "cannot hold MAX_CONCURRENCY jobs at once" in refused.stderr


def test_the_disk_holds_a_conversion_beside_its_source(planned, shared_hub, tmp_path):
    with (weights := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(16 * 10**9)
    shared_hub.add("org/unconverted", tiny_llama() | {weights.name: weights})
    assert planned("org/unconverted:F16")["disk"] == math.ceil((16 + 16 + 10) / 0.9)


@pytest.mark.parametrize(
    ("cards", "said"),
    [
        ([card("A4000", "AMPERE_16", 16, 0.6, most=1)], "It fits no pool. On 1 x AMPERE_16: The model needs"),
        ([card("A100", "AMPERE_80", 80, 2.7, stock="NONE")], "out of stock: AMPERE_80"),
        ([], "No NVIDIA pool"),
    ],
)
def test_with_no_pool_it_says_why(create, plane, cards, said):
    plane.cards = cards
    assert said in create(LARGE, code=1).stderr and plane.writes == []


def test_gpu_names_pools_or_cards_in_any_case(planned, create):
    gpu = planned(SMALL, "--gpu", "ada_24", "--gpu", "l4")["gpu"]
    assert (gpu["pools"], gpu["excludedTypes"]) == (["ADA_24", "AMPERE_24"], ["NVIDIA RTX A5000"])
    assert "It does not fit 1 x ADA_24" in create(LARGE, "--gpu", "rtx 4090", code=1).stderr
    assert planned(LARGE, "--gpu", "rtx 4090", "--gpu-count", "4")["gpu"]["count"] == 4
    assert "ADA_24 (RTX 4090)" in create(SMALL, "--gpu", "V100", code=1).stderr


def test_a_model_that_cannot_be_sized_needs_a_named_gpu(create, plane):
    assert re.search("no repository org/missing.* --gpu", create("org/missing", code=1).stderr)
    assert "'org/missing' (EMBEDDING_MODEL)" in create(SMALL, EMBEDDING_MODEL="org/missing", code=1).stderr
    assert "Whether the model fits is not known" in create("org/missing", "--gpu", "A40").stderr
    assert plane.endpoint["disk"] == 78


def test_the_images_tag_names_the_engine_and_so_the_cuda_floor(planned, create):
    body = planned("org/folder", "--image", "registry.test/stoker:1.2.3-vllm")
    assert (body["env"]["ENGINE"], body["gpu"]["minCudaVersion"]) == ("vllm", "13.0")
    assert (
        "the image's name says vllm" in create(SMALL, "--image", "s:1-vllm", ENGINE="ollama", code=1).stderr
    )
    assert "cannot size this model on tgi" in create("org/folder", ENGINE="tgi", code=1).stderr
    assert planned("org/folder", "--gpu", "L4", ENGINE="tgi")["disk"] == 12
    assert planned(SMALL, ENGINE="ollama")["disk"] == 17


def test_a_variable_for_vllm_is_never_left_behind_in_silence(create, plane):
    env = {"ENGINE": "vllm", "TOOL_CALL_PARSER": "hermes", "DTYPE": "half"}
    assert "not sent: DTYPE, HF_ENDPOINT." in create("org/folder", "--env", "TOOL_CALL_PARSER", **env).stderr
    assert plane.endpoint["env"]["TOOL_CALL_PARSER"] == "hermes"


def test_the_cuda_floors_are_those_of_the_guide():
    guide = (ROOT / "docs/deploy.md").read_text()
    assert dict(re.findall(r"^\| `([\w.]+)` \| `.* ([\d.]+) \|$", guide, re.M)) == image.CUDA


def test_settings_travel_and_what_describes_this_machine_is_named_and_stays(create, plane):
    Path(".env").write_text(
        "SERVED_MODEL_NAME=módel 'x'\nPORT=1\nMY_OWN=1\nWANTED=a-private-value\n", "utf-8"
    )
    Path("chat.jinja").write_text("{{ messages }}")
    local = {"STOKER_CACHE": "/tmp/c", "GPU_MEMORY_GB": "1", "API_KEY": "local-key", "HF_TOKEN": HUB_TOKEN}
    local |= {"ENGINE_COMMAND": "/no/such", "RERANK_URL": "http://192.168.0.2:8080", "LLAMA_ARG_THREADS": "1"}
    sent = {"ENGINE_ARGS": "--chat-template-file chat.jinja", "RUNPOD_INIT_TIMEOUT": "99"}
    said = create(SMALL, "--env", "WANTED", **local, **sent, MAX_MODEL_LENN="1").stderr
    assert variables(plane.endpoint) == sent | {
        "MODEL_NAME": SMALL,
        "SERVED_MODEL_NAME": "módel 'x'",
        "WANTED": "a-private-value",
    }
    assert f"not sent: {', '.join(sorted([*local, 'PORT', 'MY_OWN', 'HF_ENDPOINT']))}." in said
    assert "--send-hf-token the token" in said
    assert "names chat.jinja, which is on this machine" in said and "Did you mean MAX_MODEL_LEN?" in said
    assert "WANTED=***" in said


@pytest.mark.parametrize(
    ("words", "env", "said"),
    [
        (["./model.gguf"], {}, "'./model.gguf' is a path on this machine"),
        (["."], {}, "'.' is a path on this machine"),
        (["/runpod-volume/my.gguf"], {}, "lies on a volume: name that with --volume"),
        ([SMALL, "--volume", "nowhere"], {}, "There is no volume named nowhere"),
        ([SMALL, "--min-workers", "3", "--max-workers", "2"], {}, "more than max_workers"),
        ([SMALL, "--unset", "NOTHING"], {}, "neither a variable"),
        ([SMALL], {"LORA_ADAPTERS": "a=/loras/a.gguf"}, "is a path on this machine"),
        (["http://127.0.0.1:9/user/model:1b"], {"ENGINE": "ollama"}, "is in a registry on this network"),
        ([SMALL], {"ENGINE": "ollama", "EMBEDDING_MODEL": "localhost:9/a/b"}, "a registry on this network"),
        ([SMALL, "--env", "RUNPOD_API_KEY"], {}, "holds your RunPod key"),
        ([SMALL, "--env", "NOT_SET=hunter22"], {}, "and NOT_SET is not."),
        ([SMALL, "--env", "HF_TOKEN"], {"HF_TOKEN": HUB_TOKEN}, "only with --send-hf-token"),
        ([SMALL], {"ENGINE_ARGS": f"--hf-token {HUB_TOKEN}"}, "only with --send-hf-token"),
        ([SMALL, "--send-hf-token"], {}, "set HF_TOKEN"),
        ([SMALL, "--env", "ENGINE_URL"], {"ENGINE_URL": "127.0.0.1:9"}, "no model of its own"),
        ([SMALL], {"RUNPOD_INIT_TIMEOUT": "soon"}, "whole number of seconds"),
        ([SMALL], {"RUNPOD_API_KEY": ""}, "Set RUNPOD_API_KEY"),
    ],
)
def test_what_cannot_be_deployed_is_one_sentence(create, plane, words, env, said):
    [line] = create(*words, code=1, **env).stderr.splitlines()
    assert said in line and line.endswith("nothing new can bill.") and plane.writes == []


def test_a_hub_token_is_sent_only_when_asked_for(create, plane):
    assert (
        f"{GATED} is gated or private, and no token will be sent" in create(GATED, HF_TOKEN=HUB_TOKEN).stderr
    )
    assert "HF_TOKEN" not in plane.endpoint["env"]
    assert "gated or private" not in create(GATED, "--send-hf-token", HF_TOKEN=HUB_TOKEN).stderr
    assert plane.endpoint["env"]["HF_TOKEN"] == HUB_TOKEN
    create(GATED, "--hf-secret", "hub", HF_TOKEN=HUB_TOKEN)
    assert plane.endpoint["env"]["HF_TOKEN"] == "{{ RUNPOD_SECRET_hub }}"


def test_secrets_are_sent_and_never_shown(deploy, create, plane):
    env = {
        "ENGINE_ARGS": "MY_TOKEN=hush-1 llama-server --api-key 'hush\"2' --x https://u:hush-3@h.test/?sig=hush-4",
        "EMBEDDING_ARGS": "--api-key hu'sh-5'",
        "ENGINE_API_KEY": "hush6",
        "DATABASE": "hush-seven",
    }
    words = (SMALL, "--env", "DATABASE")
    shown = deploy(*words, "--dry-run", **env).output
    plane.fail("POST", 422)
    refused = create(*words, code=1, **env).output
    assert "RunPod refused the request (422): This was asked for. the body was {" in refused
    shown += refused + create(*words, **env).output + deploy(SMALL, "--status").output
    assert env.items() <= plane.endpoint["env"].items()
    shown += create().output
    assert "--api-key '***'" in shown and not re.search("hush|sh-5", shown)


def test_a_side_servers_key_is_sent_only_with_its_address_and_never_shown(create, plane):
    nearby = {"EMBEDDING_URL": "http://127.0.0.1:9", "EMBEDDING_API_KEY": "hush-near"}
    public = {"RERANK_URL": "https://rerank.example", "RERANK_API_KEY": "hush-far"}
    assert "hush" not in create(SMALL, **nearby, **public).output
    assert public.items() <= plane.endpoint["env"].items()
    assert not nearby.keys() & plane.endpoint["env"].keys()


def test_default_names_differ_for_different_models():
    long = "org/" + "x" * 80
    names = [plan.default_name(model) for model in ("a/m:Q4_K_M", "a/m:Q8_0", "b/m:Q8_0", long, long + "y")]
    assert names[0] == "stoker-a-m-q4_k_m" and len(set(names)) == 5 and max(map(len, names)) == 60
    assert plan.default_name("a/m-1.5b") != plan.default_name("a/m_1-5b")
    assert plan.default_name("llama3.2:1b") == "stoker-llama3.2-1b"


def test_each_spelling_of_a_model_means_one_endpoint():
    spellings = ("A/M", "a/m:latest", "a/m@v2", "hf.co/a/m", "https://huggingface.co/a/m/tree/main")
    assert set(map(plan.default_name, spellings)) == {"stoker-a-m"}
    link = "https://huggingface.co/a/m/resolve/main/m.gguf?download=true"
    assert plan.default_name(link) == plan.default_name("a/m/m.gguf")


async def test_help_does_not_load_the_deployer():
    done = await run([sys.executable, "-X", "importtime", "-m", "stoker", "deploy", "--help"])
    assert "--dry-run" in done.stdout and not re.search(r"stoker\.deploy|aiohttp", done.stderr)
