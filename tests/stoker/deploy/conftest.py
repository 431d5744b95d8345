import copy
import io
import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from engine.models import task_runner
from stoker.cli import main
from stoker.clients import retries
from stoker.deploy import watching
from tests.engine.models.helpers import tiny_llama
from tests.support import models, sparse
from tests.support.control_plane import KEY, ControlPlane
from tests.support.hub import Hub
from utils.settings import DEMO_MODEL

IMAGE = "registry.test/stoker:1"
HUB_TOKEN = "hf_theUsersOwnToken"
SMALL, MEDIUM, LARGE, GATED = "org/8b", "org/32b", "org/70b", "org/gated"


class _Terminal(io.BytesIO):
    def isatty(self):
        return True


@pytest.fixture(scope="package")
def shared_hub(tmp_path_factory):
    """Plans read headers here. Workers find the real models in the cache, as on a network volume."""
    folder = tmp_path_factory.mktemp("hub")
    with Hub() as hub:
        for name, kind in ((SMALL, "llama-8b"), (MEDIUM, "qwen3-32b"), (LARGE, "llama-70b")):
            hub.add(name, {"model-Q4_0.gguf": sparse.model(folder, kind)})
        hub.add(GATED, {"model-Q4_0.gguf": folder / "llama-8b.gguf"}, token=HUB_TOKEN, gated=True)
        hub.add("org/folder", tiny_llama())
        hub.add(DEMO_MODEL, {"model.gguf": models.demo_gguf()})
        hub.add(models.EMBEDDING_MODEL, {"model.gguf": models.embedding_gguf()})
        hub.add(models.RERANK_MODEL, {"model.gguf": models.rerank_gguf()})
        hub.infos = {}
        yield hub


@pytest.fixture
def headers_read(shared_hub, monkeypatch):
    """The models whose headers were asked for. Each answer costs a process, so tests share them."""
    run, names = task_runner.run, []

    def remembered(function, purpose, **arguments):
        names.append(arguments["reference"]["name"])
        key = json.dumps([function, {**arguments, "stub": None}, os.getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")])
        if key not in shared_hub.infos:
            shared_hub.infos[key] = run(function, purpose, **arguments)
        return copy.deepcopy(shared_hub.infos[key])

    monkeypatch.setattr(task_runner, "run", remembered)
    return names


@pytest.fixture
def plane(tmp_path_factory):
    given = {"STOKER_CACHE": models.CACHE, "MAX_MODEL_LEN": 256, "RUNPOD_LOG_LEVEL": "INFO"}
    with ControlPlane(tmp_path_factory.mktemp("runpod"), given) as plane:
        yield plane


@pytest.fixture
def user_env(shared_hub, tmp_path_factory):
    return {
        "RUNPOD_API_KEY": KEY,
        "STOKER_CACHE": "",  # the developer's own would be listed as held back
        "HF_ENDPOINT": shared_hub.url,
        "HF_HOME": str(tmp_path_factory.mktemp("hf")),
    }


@pytest.fixture
def deploy(plane, user_env, headers_read, monkeypatch):
    """Runs the command with these variables. `typed` gives it a terminal."""
    monkeypatch.setattr(watching, "POLL_S", 0.1)
    monkeypatch.setattr(retries, "FIRST_DELAY_S", 0.001)

    def run(*words, code=0, typed=None, image=IMAGE, **env):
        words = ["deploy", *(["--image", image] if image else []), "--api-url", plane.url, *words]
        with mock.patch.dict(os.environ, user_env | env):
            stdin = typed and _Terminal(typed.encode())
            result = CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output + plane.log()
        assert KEY not in result.output and HUB_TOKEN not in result.output
        return result

    return run


@pytest.fixture
def create(deploy):
    """Deploys with no question and no test job."""
    return lambda *words, **env: deploy(*(words or [SMALL]), "--yes", "--no-test", **env)


@pytest.fixture
def project():
    """The working directory, after `stoker init`."""

    def init(model=SMALL):
        assert CliRunner().invoke(main, ["init", "shop", "--model", model]).exit_code == 0
        os.chdir("shop")

    return init


def write_settings(settings="", endpoint="", model=SMALL):
    text = f'model = "{model}"\n[settings]\n{settings}\n[endpoint]\nname = "shop"\n{endpoint}\n'
    Path("stoker.toml").write_text(text)


def variables(endpoint):
    """Without Stoker's own record and files."""
    return {
        name: text for name, text in endpoint["env"].items() if not re.match("STOKER_(DEPLOY|FILES)", name)
    }


def pasted(result):
    """What the printed snippet answers in a shell."""
    env = {"PATH": os.environ["PATH"], "RUNPOD_API_KEY": KEY}
    snippet = result.stdout.splitlines()[-1]
    done = subprocess.run(["sh", "-c", snippet], env=env, capture_output=True, check=True, timeout=120)
    answer = json.loads(done.stdout)
    return answer["output"][0] if "output" in answer else answer
