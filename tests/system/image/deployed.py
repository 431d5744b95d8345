"""`stoker deploy`, with each worker in a real container. Only `make deploy-test` collects this file.

The stand-in for RunPod runs the request's own entry point, command and variables. The engine's image is a
Debian with no Python, laid out like llama.cpp's. It installs from the machine's own package sources.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.stoker.deploy.conftest import pasted
from tests.support import models
from tests.support.control_plane import KEY, ControlPlane
from tests.support.hub import Hub
from tests.support.worker import STOKER
from tests.system.image.built_image import QUIET, building, import_base

MODEL = "org/smol"
OWN_IMAGE = "localhost/shop:1"
# The queue sets these, beside the endpoint's own variables.
PLATFORM = ["RUNPOD_ENDPOINT_ID", "RUNPOD_POD_ID", "RUNPOD_AI_API_KEY"]
PLATFORM += [f"RUNPOD_WEBHOOK_{call}" for call in ("GET_JOB", "POST_OUTPUT", "POST_STREAM", "PING")]
HANDLER = """
import importlib, pathlib, shutil
import tabulate
from engine import Engine

# What a worker on RunPod imports for the SDK's checks, which cannot run here.
SDK = ["rp_system_fitness", "rp_gpu_fitness"]

async def handler(job):
    for name in SDK:
        importlib.import_module("runpod.serverless.modules." + name)
    question = pathlib.Path("data/question.txt").read_text()
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["Paris"]}}}
    answer = await Engine().chat(question, max_tokens=9, temperature=0, response_format=schema)
    yield {"table": tabulate.tabulate([[job["input"]["who"], answer]]), "python": shutil.which("python3")}
"""


@pytest.fixture(scope="module")
def machine():
    """The engine's image, and a hub with a model that the worker must download and convert."""
    with building() as (buildah, work, prefix), Hub() as hub:
        hub.add(MODEL, {file.name: file for file in models.demo_folder().iterdir()})
        import_base(buildah, work / "root", prefix, hub.url)
        yield buildah, hub, prefix


@pytest.fixture
def plane(machine, tmp_path_factory):
    buildah, _, prefix = machine
    volume = tmp_path_factory.mktemp("volume")

    def container(endpoint, names, folder):
        mounts = [f"--volume={prefix / 'lib'}:/mnt/lib:ro"]
        if endpoint["mounts"]["network"]:
            mounts.append(f"--volume={volume}:/runpod-volume")
        made = buildah.container(OWN_IMAGE if endpoint["image"] == OWN_IMAGE else "base", *mounts)
        passed_on = {name: f"${name}" for name in (*names, *PLATFORM)}
        words = buildah.run_command(made, [*endpoint["entrypoint"], *endpoint["cmd"]], passed_on | QUIET)
        command = " ".join(f'"{word}"' if word.startswith("--env=") else shlex.quote(word) for word in words)
        return f'echo "began at $(date +%s.%N)"; {command}'

    with ControlPlane(tmp_path_factory.mktemp("runpod"), {}) as plane:
        plane.container, plane.volume = container, volume
        plane.volumes["network"].append({"id": "vol", "name": "weights", "dataCenter": "EU-RO-1"})
        yield plane


@pytest.fixture
def stoker(machine, plane):
    """Runs a command in a project whose handler needs an extra package and a data file."""

    def run(*words, code=0):
        more = ["--yes", "--api-url", plane.url] if words[0] == "deploy" else []
        env = {**os.environ, "RUNPOD_API_KEY": KEY, "HF_ENDPOINT": machine[1].url}
        done = subprocess.run([*STOKER, *words, *more], env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done

    run("init", ".", "--model", MODEL)
    Path(".env").write_text("ALLOW_CPU=true\nMAX_MODEL_LEN=256\nNOT_FOR_A_WORKER=1\n")
    Path("handler.py").write_text(HANDLER)
    Path("requirements.txt").write_bytes("tabulate==0.9.0\r\n".encode("utf-16"))
    Path("data").mkdir()
    Path("data/question.txt").write_text("What is the capital of France?")
    Path("test_input.json").write_text(json.dumps({"input": {"who": "Ada"}}))
    return run


def seconds_to_the_first_line(plane):
    """From the container's start to the first line that Stoker's Python logs."""
    began = float(re.search(r"began at (\S+)", plane.log())[1])
    logged = re.search(r"began at .*?^(\d\d):(\d\d):(\d\d\.\d+) [A-Z]+ ", plane.log(), re.S | re.M)
    hours, minutes, seconds = map(float, logged.groups())
    return (3600 * hours + 60 * minutes + seconds - began) % (24 * 3600)


def test_a_worker_installs_itself_and_runs_the_folders_handler(stoker, plane):
    answer = pasted(stoker("deploy"))
    assert re.search(r'Ada +"Paris"', answer["table"]) and answer["python"] is None
    assert "Starting the engine: /app/llama-server" in plane.log()
    print(f"\nWith an installation: {seconds_to_the_first_line(plane):.1f} s")

    Path("requirements.txt").write_text("tabulate==0.0.0.1\n")
    began = time.monotonic()
    said = stoker("deploy", code=1).stderr
    assert "requirements.txt could not be installed" in said and "rolled back" in said
    print(f"A wrong requirement was noticed and undone in {time.monotonic() - began:.0f} s")


def test_with_a_volume_the_installation_is_made_once_and_again_if_it_is_cut(stoker, plane):
    shutil.copy(models.demo_gguf(), plane.volume / "my.gguf")
    words = ("deploy", "/runpod-volume/my.gguf", "--volume", "weights", "--gpu", "L4")
    stoker(*words)
    assert "installed Stoker in" in plane.log()
    print(f"\nWith an installation that is saved: {seconds_to_the_first_line(plane):.1f} s")
    Path("data/question.txt").write_text("Name the capital of France.")
    stoker(*words)
    assert "reused the installation" in plane.log()
    [archive] = (plane.volume / "stoker/installations").iterdir()
    print(f"From {archive.stat().st_size / 1e6:.0f} MB on a volume: {seconds_to_the_first_line(plane):.1f} s")

    os.truncate(archive, archive.stat().st_size // 1024 * 512)
    Path("data/question.txt").write_text("The capital of France?")
    stoker(*words)
    assert "installed Stoker in" in plane.log()


def test_a_load_balancers_worker_has_what_it_needs(stoker):
    for name in ("handler.py", "test_input.json", "requirements.txt"):
        Path(name).unlink()
    assert "Paris" in str(pasted(stoker("deploy", "--load-balancer")))


def test_a_project_builds_an_image_of_its_own(stoker, plane, machine):
    Path("large.bin").write_bytes(os.urandom(2_000_000))
    build, _, deploy = map(shlex.split, stoker("image", OWN_IMAGE, "--weights").stdout.splitlines())
    options = [*build[build.index(OWN_IMAGE) + 1 : -1], "--layers", "--build-arg=BASE_IMAGE=localhost/base"]
    machine[0].build(build[-1], OWN_IMAGE, *options)
    Path("data/question.txt").write_text("Name the capital of France.")
    assert "Paris" in pasted(stoker(*deploy[1:]))["table"]
    assert "weights: the baked weights" in plane.log()
    print(f"\nFrom the project's own image: {seconds_to_the_first_line(plane):.1f} s")
    Path("large.bin").write_bytes(os.urandom(2_000_000))
    assert "large.bin: FAILED" in stoker("deploy", code=1).stderr
