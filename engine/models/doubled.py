"""A copy of a BERT GGUF whose vocabulary stands in it twice, which makes up for what the engines lack.

llama.cpp gives every token the segment id 0. In a reranker's copy, the second vocabulary has segment 1 built
into its embeddings. Ollama takes no token ids. In the second vocabulary, each id is spelled as a plain word.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from engine.models import header, store, task_runner
from engine.models.wordpiece import WORD_START
from utils import scratch
from utils.errors import HostError

MARK = "stoker.doubled"  # a key in the copy's header


def spelling(token: int) -> str:
    """The word that stands for a token in the second vocabulary."""
    return f"zqid{token}"


def is_doubled(pieces: Sequence[str]) -> bool:
    return pieces[-1] == WORD_START + spelling(len(pieces) // 2 - 1)


def copy_of(source: Path, cache: Path) -> Path:
    """Write the copy unless it is there. With a read-only cache, it lasts only as long as the worker."""
    if MARK in header.gguf_metadata(source):
        return source
    status = source.stat()
    key = hashlib.sha256(os.fsencode(f"{source.absolute()} {status.st_size}")).hexdigest()[:16]
    relative = Path("doubled", "v1", key, source.name)
    # The copy is dated a second before its source, so a later change to either file shows.
    dated = int(status.st_mtime) - 1
    for copy in (store.BAKED / relative, cache / relative):
        if header.is_whole(copy) and int(copy.stat().st_mtime) == dated:
            return copy
    copy = _writable_folder(cache / relative.parent) / source.name
    request = {"source": str(source), "target": str(copy), "dated": dated}
    task_runner.run("engine.models.convert.doubling:write", f"prepare {source.name}", **request)
    return copy


def _writable_folder(wanted: Path) -> Path:
    try:
        wanted.mkdir(parents=True, exist_ok=True)
    except OSError:
        return _temporary_folder()
    return wanted if os.access(wanted, os.W_OK) else _temporary_folder()


def _temporary_folder() -> Path:
    try:
        return scratch.new_folder()
    except OSError as error:
        raise HostError(f"Neither STOKER_CACHE nor a temporary folder can be written: {error}.") from None
