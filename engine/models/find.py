"""Looks on disk first, and sends a child process for what is not there."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from engine.models import integrity, model_info, quants, store
from engine.models.inspection import Inspection
from engine.models.model_info import ModelInfo
from engine.models.names import Reference, parse
from engine.models.search import Conversion, Search, Weights
from utils.errors import HostError, StartupError
from utils.settings import Settings

log = logging.getLogger("stoker.models")


def find_gguf(name: str, settings: Settings) -> Weights:
    """A GGUF file for llama.cpp or Ollama, downloaded and converted if need be."""
    return obtain(_reference(name, settings), settings, gguf=True)


def find_folder(name: str, settings: Settings) -> Weights:
    """A folder for vLLM or TGI, downloaded if need be; or a GGUF file, if the name picks one."""
    return obtain(_reference(name, settings), settings, gguf=False)


def locate(name: str, settings: Settings, *, gguf: bool) -> Weights | None:
    """The weights, if they are ready on disk. Never downloads, converts or writes."""
    return on_disk(_reference(name, settings), settings, gguf=gguf)


def on_disk(ref: Reference, settings: Settings, *, gguf: bool) -> Weights | None:
    found = Search(ref, settings, gguf=gguf, may_write=False).best()
    return found if isinstance(found, Weights) else None


def read_model_info(name: str, settings: Settings, *, gguf: bool, stub: Path | None = None) -> ModelInfo:
    """Describe the name's weights. If they are not on disk, this downloads a few megabytes of their header.

    The header of such a GGUF is also saved as `stub`, so that an engine can be asked whether it loads it.
    """
    return describe(_reference(name, settings), settings, gguf=gguf, stub=stub)


def describe(
    ref: Reference, settings: Settings, *, gguf: bool, stub: Path | None = None, must_reach_hub: bool = False
) -> ModelInfo:
    found = Search(ref, settings, gguf=gguf, may_write=False).best()
    if isinstance(found, Weights) and ref.is_adapter:
        return model_info.of_adapter(found.path)
    if isinstance(found, Weights):
        return replace(model_info.of_disk(found.path, found.projector), others=_others(ref, found.path))
    source = model_info.of_disk(found.folder) if found else ModelInfo()
    if source.is_adapter:
        return source
    from engine.models import task_runner

    request: dict[str, Any]
    if found:
        function = "engine.models.remote:of_conversion"
        request = {"folder": str(found.folder), "weights": source.tensors}
    else:
        function = "engine.models.remote:of_hub"
        request = {"gguf": gguf, "token": settings.hf_token, "stub": str(stub) if stub else None}
        request["must_reach_hub"] = must_reach_hub
    return ModelInfo(**task_runner.run(function, f"read {ref.name}", reference=asdict(ref), **request))


def _others(ref: Reference, path: Path) -> dict[str, int]:
    """The sizes of a repository's quantisations, by the listing that was saved with its download."""
    snapshot = next((folder for folder in path.parents if folder.parent.name == "snapshots"), None)
    sizes = store.read_json(store.listing_path(snapshot)).get("files", {}) if snapshot and ref.repo else {}
    return {
        ending: sum(sizes[file] for file in files) for ending, files in quants.variants(ref, sizes).items()
    }


def _reference(name: str, settings: Settings) -> Reference:
    return parse(name, settings.model_revision)


def obtain(ref: Reference, settings: Settings, *, gguf: bool) -> Weights:
    search = Search(ref, settings, gguf=gguf, may_write=True)
    found = search.best()
    if found is None:
        snapshot = _download(ref, settings, search)
        found = Search(ref, settings, gguf=gguf, may_write=True).examine(snapshot)
    if found is None:
        raise HostError(f"{ref.repo} changed in {settings.cache_dir} after its download. Check STOKER_CACHE.")
    return found if isinstance(found, Weights) else _convert(ref, settings, found, search.inspection)


def _download(ref: Reference, settings: Settings, search: Search) -> store.Snapshot:
    from engine.models import task_runner

    try:
        folder = task_runner.run(
            "engine.models.hub:fetch",
            f"download {ref.repo}",
            reference=asdict(ref),
            cache=str(settings.cache_dir),
            gguf=search.gguf,
            token=settings.hf_token,
            commit=search.inspection.commit,
        )
    except StartupError as error:
        damaged = search.inspection.damaged
        if damaged:
            raise HostError(f"{damaged} is damaged, and cannot be fetched again. {error}") from None
        if search.refusal and isinstance(error, HostError):
            raise HostError(f"{error} The copy on disk does not do: {search.refusal}") from None
        raise
    return store.Snapshot(Path(folder), "a download from the Hub", partial=True)


def _convert(ref: Reference, settings: Settings, conversion: Conversion, inspection: Inspection) -> Weights:
    from engine.models import task_runner

    try:
        task_runner.run(
            "engine.models.converting:into_cache",
            f"convert {ref.name}",
            reference=asdict(ref),
            folder=str(conversion.folder),
            target=str(conversion.target),
            cache=str(settings.cache_dir),
            confirmed=conversion.is_confirmed,
        )
    except StartupError as error:
        if not conversion.unverified or integrity.is_auditing():
            raise
        log.warning("%s could not be verified. %s", conversion.unverified.path, error.message)
        inspection.adopt(conversion.unverified.path)
        return conversion.unverified
    integrity.note_audited(conversion.target)
    return Weights(conversion.target, None, "a new conversion to GGUF")
