"""Has vLLM's Python do its imports, which take many seconds, while the weights are still downloading."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.backends.vllm import flags, probe
from engine.launch import Launch
from engine.runtime.process import EarlyProcess
from utils.errors import StartupError


@contextlib.contextmanager
def during_download(
    program: Sequence[str], env: dict[str, str], is_wanted: bool
) -> Iterator[EarlyProcess | None]:
    """Yields None for a program that may do more than run vLLM, such as a wrapper."""
    is_module = len(program) > 2 and program[1] == "-m" and program[2].startswith("vllm.")
    early = None
    if is_wanted and (is_module or os.path.basename(program[0]) == "vllm"):
        with contextlib.suppress(StartupError):  # the real start will name the cause
            entry = {"module": program[2]} if is_module else {"script": shutil.which(program[0])}
            source = Path(probe.__file__).read_text()
            command = [flags.interpreter(program), "-c", source, "serve", json.dumps(entry)]
            early = EarlyProcess(
                command, Launch(command, env).environment, program_words=3 if is_module else 1
            )
    try:
        yield early
    except BaseException:
        if early:
            early.dismiss()
        raise
