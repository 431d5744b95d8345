"""Real models and engines, from the developer's cache or else fetched into it."""

import functools
import json
import shlex
import shutil
from pathlib import Path

from engine.models import find_folder, find_gguf
from engine.models.install import ensure_program
from utils.settings import DEMO_MODEL, Settings

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Read at import, before any test points the variables elsewhere.
CACHE = Settings.load().cache_dir
_SETTINGS = Settings(stoker_cache=CACHE)
_LORA_RANK = 8


@functools.cache
def demo_gguf():
    return find_gguf(DEMO_MODEL, _SETTINGS).path


@functools.cache
def demo_folder():
    return find_folder(DEMO_MODEL, _SETTINGS).path


@functools.cache
def llama_server():
    return Path(shutil.which("llama-server") or _pinned_llama_server())


def link_llama_cpp(server, folder):
    """Link `server` into the folder as llama-server. A tool that is not beside it is the pinned build's."""
    (folder / "llama-server").symlink_to(server)
    for name in ("llama-fit-params", "llama-gguf-split"):
        beside = server.with_name(name)
        (folder / name).symlink_to(beside if beside.exists() else _pinned_llama_server().with_name(name))


def pinned_command():
    """ENGINE_COMMAND for the llama.cpp that Stoker installs, to show a fault that one on PATH may lack."""
    return shlex.quote(str(_pinned_llama_server()))


def _pinned_llama_server():
    return ensure_program("llama.cpp", "llama-server", CACHE, cuda=False)


@functools.cache
def embedding_gguf():
    return find_gguf(EMBEDDING_MODEL, _SETTINGS).path


@functools.cache
def rerank_gguf():
    return find_gguf(RERANK_MODEL, _SETTINGS).path


def lora_gguf(folder, name="demo-lora", seed=0):
    """Write a LoRA adapter for the demo model, strong enough to change greedy output; return the file."""
    import gguf

    path = Path(folder) / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, _LORA_RANK)
    for layer, a, b in _lora_matrices(seed):
        writer.add_tensor(f"blk.{layer}.attn_output.weight.lora_a", a)
        writer.add_tensor(f"blk.{layer}.attn_output.weight.lora_b", b)
    finish_gguf(writer)
    return path


def lora_folder(folder):
    """Write the same adapter as a PEFT folder, for vLLM; return the folder."""
    path = Path(folder) / "demo-lora"
    path.mkdir(parents=True, exist_ok=True)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": DEMO_MODEL,
        "r": _LORA_RANK,
        "lora_alpha": _LORA_RANK,
        "target_modules": ["o_proj"],
        "bias": "none",
    }
    (path / "adapter_config.json").write_text(json.dumps(config))
    tensors = {}
    for layer, a, b in _lora_matrices():
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    (path / "adapter_model.safetensors").write_bytes(safetensors(tensors))
    return path


def safetensors(tensors):
    """The bytes of a safetensors file that holds these float32 arrays."""
    header, offset = {}, 0
    for name, array in tensors.items():
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for array in tensors.values())


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _lora_matrices(seed=0):
    import numpy as np

    random, width = np.random.RandomState(seed), 576
    for layer in range(30):
        a, b = (random.normal(0, 0.25, shape) for shape in ((_LORA_RANK, width), (width, _LORA_RANK)))
        yield layer, a.astype(np.float32), b.astype(np.float32)
