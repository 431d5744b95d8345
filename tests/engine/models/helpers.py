import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import psutil

from tests.support.models import llama_server, safetensors
from tests.support.net import free_port, until
from tests.support.worker import ROOT

COMMIT = "a" * 40
GGUF = b"GGUF and then some"
TRANSFORMERS = dict.fromkeys(("config.json", "tokenizer.json", "tokenizer_config.json"), b"{}")
HEAVY = {"huggingface_hub", "numpy", "gguf", "rattler", "filelock"}

_START = """
import logging, sys
from pathlib import Path
from engine.models.install import ensure_program
from engine.models import find_gguf
from utils.settings import Settings
logging.basicConfig(level="INFO")
settings = Settings(stoker_cache=sys.argv[1])
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def hub_cache(root, repo, files, commit=COMMIT, ref="main"):
    """Lay files out as huggingface_hub does, as links to blobs, and return the snapshot."""
    folder = root / f"models--{repo.replace('/', '--')}"
    for number, (name, content) in enumerate(files.items()):
        blob, link = folder / "blobs" / f"{commit}{number}", folder / "snapshots" / commit / name
        write(blob.parent, {blob.name: content})
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    if ref:
        write(folder, {f"refs/{ref}": commit.encode()})
    return folder / "snapshots" / commit


def tiny_llama(config=None, tokenizer=None):
    """The files of a one-layer Llama that the converter accepts."""
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_act": "silu",
        "max_position_embeddings": 77,
        "rms_norm_eps": 1e-5,
        "vocab_size": 4,
        **shape,
        **(config or {}),
    }
    steps = [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]
    tokenizer = {
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        **(tokenizer or {}),
    }
    rows = np.arange(32, dtype=np.float32).repeat(32).reshape(32, 32)
    tensors = {"model.embed_tokens.weight": rows[:4], "model.layers.0.self_attn.q_proj.weight": rows}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": b'{"eos_token": "b"}',
        "model.safetensors": safetensors(tensors),
    }


@contextlib.contextmanager
def start(expression, cache, log, **pipes):
    """Print an expression in another process, as a starting worker would compute it."""
    code = f"{_START}\nprint({expression})\nassert not {HEAVY} & set(sys.modules)"
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    with open(log, "w") as stderr:
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True, "env": env, **pipes}
        with subprocess.Popen([sys.executable, "-c", code, cache], **options) as process:
            try:
                yield process
            finally:
                process.kill()


def result(process, log):
    output = process.communicate(timeout=280)[0]
    assert process.returncode == 0, Path(log).read_text()
    return Path(output.strip())


async def kill(process):
    """SIGKILL a start, and wait for its child to notice."""
    (child,) = psutil.Process(process.pid).children()
    process.kill()

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    await until(gone)


@contextlib.asynccontextmanager
async def llama(model, *flags):
    """Run the real llama-server, and yield a function that posts to it."""
    port, log = free_port(), Path("llama.log")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}{route}", data, timeout=120) as response:
            return json.load(response)

    def ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return post("/health")

    command = [llama_server(), "-m", model, "--port", str(port), "-c", "256", "-np", "1", "--offline", *flags]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            await until(ready, explain=log.read_text)
            yield post
        finally:
            process.kill()


def zero(path, count=8, *, keep_time=False):
    """Write zeros over the end of a file, which keeps its size."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-count, os.SEEK_END)
        file.write(bytes(count))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
