"""A real llama-server at the simulated pace of a 24 GB card. pace.c says what is simulated."""

import os
import random
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.card import model
from benchmarks.card.base import STREAMED, Failed, Post, Seed, Shape, Turn, read_stream
from engine.fitting import GB
from tests.support.gpus import script

_MARGIN_AND_BUFFERS_GB = 1.1
_SAVED_PROMPTS_MIB = 512  # a sixteenth of llama-server's 8 GiB, as the model's cache is of an 8B's


class SimulatedCard:
    def __init__(self, server: Path, folder: Path) -> None:
        """`server` must be built with shared libraries. The card's files are written to `folder`."""
        library = folder / "pace.so"
        _compile(server, library)
        preloaded = f'LD_PRELOAD={shlex.quote(str(library))} exec {shlex.quote(str(server))} "$@"'
        self.program: Path = script(folder / "llama-server", preloaded)
        self.model = folder / "card.gguf"
        model.write(self.model)

    def pool(self, shape: Shape) -> int:
        return shape.pool

    def engine_env(self, shape: Shape) -> dict[str, str]:
        return {
            "CARD_POOL": str(shape.pool),
            "CARD_PERIOD": str(shape.period),
            "LLAMA_ARG_CACHE_RAM": str(_SAVED_PROMPTS_MIB),
        }

    def worker_env(self, shape: Shape) -> dict[str, str]:
        memory_gb = _MARGIN_AND_BUFFERS_GB + shape.pool * model.CELL_BYTES / GB
        return {"GPU_MEMORY_GB": f"{memory_gb:.3f}", "ALLOW_CPU": "true"}

    def text(self, seed: Seed, tokens: int) -> str:
        return "".join(random.Random(seed).choices(model.WORDS, k=tokens))

    async def answer(self, post: Post, turns: Sequence[Turn], shape: Shape, seed: Seed) -> str:
        text, usage = read_stream(await post("/v1/chat/completions", {"messages": turns, **STREAMED}))
        expected = model.answer(usage["prompt_tokens"], shape.period)
        if text.strip() != "".join(expected).strip():
            raise Failed(f"An answer of {len(text.split())} words is not the {len(expected)} expected.")
        if usage["completion_tokens"] - len(expected) not in (0, 1):  # the end token may be counted
            raise Failed(f"{len(expected)} words were counted as {usage['completion_tokens']} tokens.")
        return text


def _compile(server: Path, library: Path) -> None:
    source = Path(__file__).with_name("pace.c")
    command = ["gcc", "-O2", "-shared", "-fPIC", f"-I{_headers(server)}", "-o", str(library), str(source)]
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"The simulated card needs gcc to compile pace.c: {error}") from None


def _headers(server: Path) -> Path:
    """Of an installed llama.cpp, or of one in build/bin of its source."""
    prefix = server.resolve().parent.parent
    named = os.environ.get("GGML_INCLUDE")
    folders = [Path(named)] if named else [prefix / "include", prefix.parent / "ggml/include"]
    for folder in folders:
        if (folder / "ggml.h").is_file():
            return folder
    searched = " or ".join(map(str, folders))
    raise SystemExit(f"There is no ggml.h in {searched}. Set GGML_INCLUDE to the folder of this build's.")
