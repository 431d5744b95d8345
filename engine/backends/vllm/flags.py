"""The flags of the installed vLLM, asked of it once for each version and kept in the cache."""

import contextlib
import json
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.backends.vllm import probe
from engine.launch import LOOPBACK
from engine.models import store
from utils.errors import HostError

log = logging.getLogger("stoker.engine")

# A flag's name -> "value", "list" (one or more values), "pair" (--x and --no-x) or "switch".
Table = dict[str, str]

# Otherwise vLLM reports usage to its makers, and dials a public address to learn its own.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": LOOPBACK}

_PROBE_TIMEOUT_S = 600
_PYTHON = r"python[\d.]*"
# In the head of a script. Where a path is long or has spaces, installers put it, quoted, on the second line.
_NAMED_PYTHON = re.compile(rf"""(?<=['"])/[^'"\n]*/{_PYTHON}(?=['"])|[^\s!'"]*\b{_PYTHON}(?!\S)""")


def installed(program: Sequence[str], cache: Path, *, derive: bool) -> Table | None:
    """The flags of the vLLM that `program` starts; None if they are not on disk and `derive` is off."""
    python = interpreter(program)
    name = Path("vllm", f"flags-{ask(python, 'version')}.json")
    for root in (store.BAKED, cache):
        saved = store.read_json(root / name)
        if saved:
            return saved
    if not derive:
        return None
    log.info("Asking vLLM for its flags, once for this version.")
    table: Table = ask(python, "flags")
    # A read-only cache costs only the same wait next time.
    with contextlib.suppress(OSError), store.atomic(cache / name, locked=False) as draft:
        draft.write_text(json.dumps(table, indent=0))
    return table


def interpreter(program: Sequence[str]) -> str:
    """The Python that `program` is, or that the head of its script names. It is seldom Stoker's own."""
    path = shutil.which(program[0])
    if not path:
        raise HostError(f"{program[0]} is not installed.")
    if re.fullmatch(_PYTHON, os.path.basename(path)):
        return os.path.abspath(path)
    with contextlib.suppress(OSError), open(path, "rb") as script:
        head = os.fsdecode(script.read(1024))
        for named in _NAMED_PYTHON.findall(head):
            found = shutil.which(str(named))
            if found and head.startswith("#!"):
                return os.path.abspath(found)
    raise HostError(f"Cannot tell which Python runs {path}.")


def ask(python: str, what: str) -> Any:
    command = [python, "-c", Path(probe.__file__).read_text(), what]
    try:
        # Away from the working folder, whose modules could hide vLLM's.
        run = subprocess.run(
            command,
            cwd="/",
            env={**PRIVATE, **os.environ},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PROBE_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"{python} did not give vLLM's {what}: {type(error).__name__}.") from None
    answer = re.search(f"{probe.MARK}(.*)", run.stdout)
    if answer:
        return json.loads(answer[1])
    cause = run.stderr.strip().rpartition("\n")[2] or "it printed no answer"
    raise HostError(f"{python} did not give vLLM's {what}: {cause}.")
