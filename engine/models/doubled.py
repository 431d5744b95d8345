"""A copy of a BERT GGUF that holds its vocabulary twice, to work around a gap in each engine.

llama.cpp gives every token the segment id 0. In a reranker's copy, the second vocabulary has segment 1 built
into its embeddings. Ollama takes no token ids. In the second vocabulary, each id is spelled as a plain word.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from engine.models import header, store, task_runner
from engine.models.integrity import Verdict, Verifier, digest_of
from engine.models.wordpiece import WORD_START
from utils import scratch
from utils.errors import HostError

MARK = "stoker.doubled"  # a key in the copy's header
FOLDER = "doubled"  # within a cache


def spelling(token: int) -> str:
    """The word that stands for a token in the second vocabulary."""
    return f"zqid{token}"


def is_doubled(pieces: Sequence[str]) -> bool:
    return pieces[-1] == WORD_START + spelling(len(pieces) // 2 - 1)


def copy_of(source: Path, cache: Path) -> Path:
    """Write the copy unless an intact one exists. With a read-only cache, it goes in a temporary folder."""
    if MARK in header.gguf_metadata(source):
        return source
    key = hashlib.sha256(os.fsencode(store.identity(source))).hexdigest()[:16]
    relative = Path(FOLDER, "v1", key, source.name)
    verifier = Verifier(cache)
    for copy in (store.BAKED / relative, cache / relative):
        if os.path.isfile(copy) and verifier.check(copy) is Verdict.INTACT:
            return copy
    copy = _writable_folder(cache / relative.parent) / source.name
    request = {"source": str(source), "target": str(copy)}
    task_runner.run("engine.models.convert.doubling:write", f"prepare {source.name}", **request)
    verifier.vouch(copy, digest_of(copy))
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
