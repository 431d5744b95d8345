"""Ollama's names, and its stores on disk: one for each model, so that a server lists only what it serves."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.models import Weights, gguf_metadata, public_name
from engine.models.integrity import Verdict, Verifier, digest_of
from engine.models.names import FORMS as FILE_FORMS
from engine.models.names import GGUF_ENDING
from engine.models.quants import all_shards
from engine.models.store import BAKED, atomic, identity, read_json
from utils.errors import ConfigError, HostError
from utils.settings import Settings

log = logging.getLogger("stoker.models")

FORMS = (
    "an Ollama name (llama3.2, llama3.2:1b, user/model:tag, host/user/model:tag), "
    f"or for a GGUF to import {FILE_FORMS}"
)
IMPORTED = "stoker"  # the namespace of imported models

# These architectures run one request at a time, whatever OLLAMA_NUM_PARALLEL says.
ONE_AT_A_TIME = re.compile(r"mllama|qwen3(vl|5|next)|lfm2|nemotron_h")

_REGISTRY = "registry.ollama.ai"
_NAME = re.compile(
    r"(?:https?://)?(?:(?:(?P<host>\w[\w.-]*(?::\d+)?)/)?(?P<user>\w[\w-]*)/)?"
    r"(?P<model>\w[\w.-]{0,79})(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)
# Raise this whenever an import's manifest changes, so that older ones are not used.
_IMPORT_VERSION = 3


def full_name(name: str) -> str | None:
    """`host/user/model:tag`, if `name` is spelled as an Ollama name."""
    found = _NAME.fullmatch(name)
    if not found or GGUF_ENDING.search(name):
        return None
    host = found["host"] or _REGISTRY
    user = found["user"] or "library"
    if not re.search(r"[.:]|^localhost$", host):  # owner/repository/folder
        return None
    return f"{host}/{user}/{found['model']}:{found['tag'] or 'latest'}"


def may_be_on_hub(name: str) -> bool:
    """A bare name or one with a host is Ollama's. `owner/name` may be either, and the Hub is asked first."""
    return name.count("/") == 1 or bool(re.match(r"(https?://)?(www\.)?(hf|huggingface)\.co/", name, re.I))


def same(one: str, other: str) -> bool:
    return (full_name(one) or one).lower() == (full_name(other) or other).lower()


def imported_name(name: str) -> str:
    return f"{IMPORTED}/{_slug(public_name(name))}:latest"


def holding(name: str, settings: Settings, *, mend: bool = False) -> Path | None:
    """A store that has this model intact. With `mend`, damaged files are deleted for a new pull."""
    cache = settings.cache_dir
    verifier = Verifier(cache, settings.read_only_cache, may_write=mend)
    for store in _stores(name, settings):
        if not has(store, name):
            continue
        manifest = manifest_path(store, name)
        try:
            damaged = _damaged_files(store, manifest, verifier)
        except OSError as error:
            log.warning("The copy of %s in %s is not used: %s.", name, store, error)
            continue
        if not damaged:
            return store
        log.warning("%s is damaged, and is not used.", damaged[0])
        if mend and store == for_pull(name, cache):
            _delete([manifest, *damaged])  # Ollama would keep a blob that has the right name
    return None


def _stores(name: str, settings: Settings) -> list[Path]:
    """Every store that may have this model, best first."""
    caches = (BAKED, settings.read_only_cache, settings.cache_dir)
    own = [cache / _own(name) for cache in caches if cache]
    usual = Path(os.path.expanduser("~/.ollama/models"))
    return [store for store in (_users_store(), *own, usual) if store]


def _delete(damaged: list[Path]) -> None:
    try:
        for path in damaged:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise HostError(f"{damaged[-1]} is damaged, and cannot be fetched again: {error}.") from None


def _damaged_files(store: Path, manifest: Path, verifier: Verifier) -> list[Path]:
    blobs = _blobs(store, manifest)
    if not blobs:
        return [manifest]
    damaged = []
    for blob, digest in blobs.items():
        if not blob.is_file():
            damaged.append(blob)
            continue
        # Ollama checks the blobs before it writes the manifest, so only a later write makes one newer.
        if verifier.read_only_home(blob):
            untouched = blob.stat().st_mtime_ns <= manifest.stat().st_mtime_ns
        else:
            untouched = blob.stat().st_ctime_ns <= manifest.stat().st_ctime_ns
        if verifier.check(blob, digest, untouched=untouched) is Verdict.DAMAGED:
            damaged.append(blob)
    return damaged


def _blobs(store: Path, manifest: Path) -> dict[Path, str]:
    """The files that a manifest names, with their digests. Empty if it is damaged."""
    content = read_json(manifest)
    try:
        digests = [
            layer["digest"].removeprefix("sha256:") for layer in (*content["layers"], content["config"])
        ]
    except (KeyError, TypeError, AttributeError):
        return {}
    if not all(re.fullmatch(r"[0-9a-f]{64}", digest) for digest in digests):
        return {}
    return {store / "blobs" / f"sha256-{digest}": digest for digest in digests}


def for_pull(name: str, cache: Path) -> Path:
    return _users_store() or cache / _own(name)


def for_import(name: str, weights: Weights, template: str | None, cache: Path) -> Path:
    """The store for these very files: other weights or another template give another store."""
    parts = [identity(path) for path in (weights.path, weights.projector) if path]
    key = _sha256(json.dumps([_IMPORT_VERSION, name, parts, template]).encode())[:16]
    own = Path("ollama", f"{_slug(name.partition('/')[2].partition(':')[0])}-{key}")
    return BAKED / own if has_import(BAKED / own, name) else cache / own


def has_import(store: Path, name: str) -> bool:
    """Whether an import is whole: its links lead to the files that it was made of, and the rest is intact."""
    blobs = _blobs(store, manifest_path(store, name))
    try:
        return bool(blobs) and all(_imported_digest(blob) == digest for blob, digest in blobs.items())
    except OSError:
        return False


def _imported_digest(blob: Path) -> str:
    return _sha256(os.fsencode(identity(blob.readlink()))) if blob.is_symlink() else digest_of(blob)


def has(store: Path, name: str) -> bool:
    return os.path.isfile(manifest_path(store, name))


def write_import(store: Path, name: str, weights: Weights, template: str, config: Mapping[str, str]) -> None:
    """Write the manifest that `ollama create` would, but link the weights.

    `ollama create` reads them twice and copies them, which for a large model takes minutes of a paid start
    and doubles its disk space. Ollama checks a blob's digest only as it pulls it.
    """
    family = gguf_metadata(weights.path).get("general.architecture", "")
    about = {"model_format": "gguf", "model_family": family, "model_families": [family], **config}
    try:
        layers = [_layer(store, "model", weights.path), _layer(store, "template", template.encode())]
        if weights.projector:
            layers.append(_layer(store, "projector", weights.projector))
        head = _layer(store, "", json.dumps(about).encode())
        head["mediaType"] = "application/vnd.docker.container.image.v1+json"
        kind = "application/vnd.docker.distribution.manifest.v2+json"
        manifest = {"schemaVersion": 2, "mediaType": kind, "config": head, "layers": layers}
        _put(manifest_path(store, name), json.dumps(manifest).encode())
    except OSError as error:
        raise HostError(f"Cannot import the model into {store}: {error}. Check STOKER_CACHE.") from None


def refuse_shards(name: str, weights: Weights) -> None:
    if len(all_shards(weights.path.name)) > 1:
        raise split_refusal(name)


def split_refusal(name: str) -> ConfigError:
    return ConfigError(
        f"Cannot use {name!r} (MODEL_NAME): Ollama does not load a split GGUF. "
        "Use ENGINE=llama.cpp, or join the shards with `llama-gguf-split --merge`."
    )


def _layer(store: Path, kind: str, content: Path | bytes) -> dict[str, Any]:
    digest = _sha256(content if isinstance(content, bytes) else os.fsencode(identity(content)))
    _put(store / "blobs" / f"sha256-{digest}", content)
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": size}


def _put(target: Path, content: Path | bytes) -> None:
    """Write bytes or a link in one step, since workers that share a volume may import at the same time."""
    with atomic(target, locked=False) as draft:
        if isinstance(content, bytes):
            draft.write_bytes(content)
        else:
            draft.symlink_to(content.absolute())


def manifest_path(store: Path, name: str) -> Path:
    return Path(store, "manifests", *(full_name(name) or name).rsplit(":", 1))


def _own(name: str) -> Path:
    full = full_name(name) or name
    return Path("ollama", f"{_slug(full.rpartition('/')[2])}-{_sha256(full.encode())[:16]}")


def _users_store() -> Path | None:
    folder = os.environ.get("OLLAMA_MODELS")
    return Path(folder) if folder else None


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "model"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
