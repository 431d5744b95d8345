"""The Dockerfile, built and run for real. Only `make image-test` collects this file.

The base is laid out like llama.cpp's own image, with a CPU build of the server. The model comes from a
private repository on a loopback hub, which is gone before anything is run.
"""

import contextlib
import json
import mmap
import re
import secrets
import shutil
import signal
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import pytest

from engine.models.install import ensure_program
from tests.support import models
from tests.support.fake_queue import FakeQueue
from tests.support.hub import Hub
from tests.support.net import free_port, serve, until
from tests.support.worker import ROOT, Child, alive
from tests.system.image.buildah import Buildah, bootstrap, call

MODEL = "private/smol"
TOKEN = f"hf_{secrets.token_hex(17)}"
QUIET = {"LLAMA_ARG_THREADS": "1", "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true", "RUNPOD_SKIP_GPU_CHECK": "true"}


@dataclass
class Image:
    buildah: Buildah
    container: str
    config: dict
    export: Path

    def command(self, *command, env=None):
        """What `docker run IMAGE COMMAND` would start."""
        whole = [*self.config["Entrypoint"], *(command or self.config["Cmd"])]
        return self.buildah.run_command(self.container, whole, {**QUIET, **(env or {})})

    def run(self, *command, env=None):
        return call(*self.command(*command, env=env))


def lay_out_engine(root, prefix):
    """The server and its own libraries in /app. The rest, like CUDA's, is on an inherited library path."""
    own = re.compile(r"lib(llama|ggml|mtmd)")
    server = prefix / "bin/llama-server"
    needed = {Path(path).name for path in re.findall(r"=> (\S+)", call("ldd", server))}
    for folder in ("app", "vendor"):
        (root / folder).mkdir()
    shutil.copy(server, root / "app")
    for library in (prefix / "lib").iterdir():
        if library.name in needed and own.match(library.name):
            shutil.copy(library, root / "app")
        elif library.name in needed or re.match(r"lib(mkl|i?omp|tbb)", library.name):
            # Mounted when the image runs: they are most of a gigabyte, which every step would copy.
            (root / "vendor" / library.name).symlink_to(f"/mnt/lib/{library.name}")


def import_base(buildah, root, prefix, hub_url):
    env = bootstrap(root) | {
        "HF_ENDPOINT": hub_url,
        "LD_LIBRARY_PATH": "/vendor",
        "LLAMA_ARG_HOST": "0.0.0.0",
    }
    env["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    lay_out_engine(root, prefix)
    config = [f"--env={name}={value}" for name, value in env.items()]
    config += ["--workingdir=/app", '--entrypoint=["/app/llama-server"]', "--healthcheck=CMD /bin/false"]
    buildah.import_folder(root, "base", *config)


def copy_project(context):
    """The project as a user has it, with their token lying about in .env files."""
    shutil.copytree(ROOT, context, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache"))
    for folder in (context, context / "stoker"):
        (folder / ".env").write_text(f"HF_TOKEN={TOKEN}\n")


@contextlib.contextmanager
def building():
    """Yields buildah, the temporary folder that it works in, and the folder where llama.cpp is installed."""
    prefix = ensure_program("llama.cpp", "llama-server", models.CACHE, cuda=False).parents[1]
    with (
        tempfile.TemporaryDirectory(prefix="stoker-image-") as work,
        contextlib.closing(Buildah(Path(work))) as buildah,
    ):
        yield buildah, Path(work), prefix


@pytest.fixture(scope="module")
def image():
    with building() as (buildah, work, prefix):
        copy_project(work / "context")
        (work / "token").write_text(f"{TOKEN}\n")
        with Hub() as hub:
            hub.add(MODEL, {file.name: file for file in models.demo_folder().iterdir()}, token=TOKEN)
            import_base(buildah, work / "root", prefix, hub.url)
            options = ["--build-arg=BASE_IMAGE=localhost/base", f"--build-arg=MODEL_NAME={MODEL}"]
            options += ["--layers", f"--secret=id=HF_TOKEN,src={work / 'token'}"]
            buildah.build(work / "context", "stoker", *options)
            assert "model.safetensors" in hub.downloaded
        buildah.export("stoker", work / "export")
        config = json.loads(buildah("inspect", "--type=image", "stoker"))["Docker"]["config"]
        container = buildah.container("stoker", f"--volume={prefix / 'lib'}:/mnt/lib:ro")
        yield Image(buildah, container, config, work / "export")


def holds(file, text):
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode()) >= 0


def blobs(image):
    """The configuration, which holds the history, and the layers in order."""
    manifest = json.loads((image.export / "manifest.json").read_text())
    entries = [manifest["config"], *manifest["layers"]]
    return [image.export / entry["digest"].removeprefix("sha256:") for entry in entries]


def test_it_answers_test_input_from_the_baked_weights_and_compiles_nothing(image):
    image.run("touch", "/started")
    done = subprocess.run(image.command(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reply = json.loads(done.stdout)["output"][0]
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["model"] == MODEL
    assert "weights: the baked weights" in done.stderr
    assert "Starting the engine: /app/llama-server" in done.stderr
    assert image.run("find", "/opt", "/usr", "-name", "*.pyc", "-newer", "/started") == ""


def test_the_token_is_in_no_layer_history_or_configuration(image):
    config, *layers = blobs(image)
    assert not [file for file in image.export.iterdir() if holds(file, TOKEN)]
    # The same search finds what is there, so nothing is hidden by compression.
    assert holds(config, "stoker fetch") and holds(config, f"MODEL_NAME={MODEL}")
    assert any(holds(layer, "What is the capital of France?") for layer in layers)


def test_layers_go_from_what_changes_least_to_what_changes_most(image):
    names = []
    for layer in blobs(image)[1:]:
        with tarfile.open(layer, "r:") as archive:
            names.append(archive.getnames())
    wanted = ("site-packages/runpod", "app/engine/core.py", ".gguf", "app/handler.py")
    found = [
        next(i for i, files in enumerate(names) if any(file.endswith(end) for file in files))
        for end in wanted
    ]
    assert found == sorted(set(found))


def test_stoker_is_on_the_path_and_its_python_is_not(image):
    assert image.run("sh", "-c", "command -v python3") == "/usr/bin/python3"
    result = image.run("sh", "-c", "cd / && stoker run /opt/stoker/app/test_input.json")
    assert "Paris" in result


def test_the_engines_health_check_is_not_inherited(image):
    assert image.config["Healthcheck"]["Test"] == ["NONE"]


def test_the_entry_point_adopts_and_reaps_orphans(image):
    script = """
        orphan=$(sh -c 'sleep 600 >/dev/null & echo $!')
        echo $PPID $(cut -d ' ' -f 4 /proc/$orphan/stat)
        kill $orphan
        timeout 60 sh -c "while [ -e /proc/$orphan ]; do sleep 0.1; done"
    """
    entry_point, adopter = image.run("sh", "-c", script).split()
    assert adopter == entry_point


def entry_point_of(child):
    return next(process for process in child.descendants() if process.name() == "tini")


async def test_sigterm_to_the_entry_point_lets_the_running_job_finish(image):
    queue = FakeQueue()
    async with serve(queue.routes()) as url:
        with Child(image.command(env=queue.worker_env(url))) as child:
            job = queue.put({"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "stream": True})
            await child.until(lambda: job.posts)
            processes = child.descendants()
            assert not job.results
            entry_point_of(child).send_signal(signal.SIGTERM)
            assert await child.exited() == 0, child.log()
    assert job.output and job.sse.endswith("data: [DONE]\n\n")
    await until(lambda: not alive(processes), explain=lambda: alive(processes))


async def test_it_serves_http_for_a_load_balancer(image):
    port = free_port()
    env = {"ENDPOINT_TYPE": "load-balancer", "HOST": "127.0.0.1", "PORT": port}
    job = json.loads((ROOT / "test_input.json").read_text())["input"]
    with Child(image.command(env=env)) as child:
        await child.until(lambda: f"Ready at http://127.0.0.1:{port}" in child.log())
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=job) as reply,
        ):
            assert "Paris" in await reply.text(), child.log()
        entry_point_of(child).send_signal(signal.SIGTERM)
        assert await child.exited() == 0, child.log()
