"""Looks on disk first, and sends a child process for what is not there."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from engine.models import quants, store, survey
from engine.models.header import MAGIC, is_whole
from engine.models.names import Reference, parse
from engine.models.plan import Plan, make_plan, weights_in
from engine.models.survey import Survey
from utils.errors import ConfigError, HostError
from utils.settings import Settings

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")


@dataclass(frozen=True)
class Weights:
    path: Path  # a GGUF file, the first of its shards, or a folder
    projector: Path | None
    source: str  # words for the log


def find_gguf(name: str, settings: Settings) -> Weights:
    """A GGUF file for llama.cpp or Ollama, downloaded and converted if need be."""
    return _find(_reference(name, settings), settings, gguf=True)


def find_folder(name: str, settings: Settings) -> Weights:
    """A folder for vLLM or TGI, downloaded if need be; or a GGUF file, if the name picks one."""
    return _find(_reference(name, settings), settings, gguf=False)


def locate(name: str, settings: Settings, *, gguf: bool) -> Weights | None:
    """The weights, if they are ready on disk. Never downloads, converts or writes."""
    found, _ = _search(_reference(name, settings), settings.cache_dir, gguf)
    return found if isinstance(found, Weights) else None


def survey_of(name: str, settings: Settings, *, gguf: bool, stub: Path | None = None) -> Survey:
    """What the name's weights are made of. Those that are not on disk cost a few megabytes of download.

    The header of such a GGUF is saved as `stub`, for an engine to try.
    """
    ref = _reference(name, settings)
    found, _ = _search(ref, settings.cache_dir, gguf)
    if isinstance(found, Weights):
        return replace(survey.of_disk(found.path, found.projector), others=_others(ref, found.path))
    from engine.models import task_runner

    request: dict[str, Any] = {"gguf": gguf, "token": settings.hf_token, "stub": stub and str(stub)}
    if found:
        request = {"folder": str(found.folder), "weights": survey.of_disk(found.folder).tensors}
    function = f"engine.models.remote:{'of_conversion' if found else 'of_hub'}"
    return Survey(**task_runner.run(function, f"read {ref.name}", reference=asdict(ref), **request))


def _others(ref: Reference, path: Path) -> dict[str, int]:
    """The sizes of a repository's quantisations, by the listing that was saved with its download."""
    snapshot = next((folder for folder in path.parents if folder.parent.name == "snapshots"), None)
    sizes = store.read_json(store.listing_path(snapshot)).get("files", {}) if snapshot and ref.repo else {}
    return {
        ending: sum(sizes[file] for file in files) for ending, files in quants.variants(ref, sizes).items()
    }


@dataclass(frozen=True)
class _Conversion:
    folder: Path
    target: Path


_Found = Weights | _Conversion | None


def _reference(name: str, settings: Settings) -> Reference:
    adapter = name != settings.model_name and any(item.endswith(name) for item in settings.lora_adapters)
    return parse(name, settings.model_revision, "LORA_ADAPTERS" if adapter else "MODEL_NAME")


def _find(ref: Reference, settings: Settings, *, gguf: bool) -> Weights:
    cache = settings.cache_dir
    found, refusal = _search(ref, cache, gguf)
    if isinstance(found, Weights):
        return found
    from engine.models import task_runner

    if found is None:
        request = {"reference": asdict(ref), "cache": str(cache), "gguf": gguf, "token": settings.hf_token}
        try:
            folder = task_runner.run("engine.models.hub:fetch", f"download {ref.repo}", **request)
        except HostError as error:
            if refusal:
                raise HostError(f"{error} The copy on disk does not do: {refusal}") from None
            raise
        found = _examine(ref, store.Snapshot(Path(folder), "a download from the Hub"), cache, gguf)
        if found is None:
            raise HostError(f"{ref.repo} vanished from {cache} after its download. Check STOKER_CACHE.")
        if isinstance(found, Weights):
            return found
    request = {"reference": asdict(ref), "folder": str(found.folder), "target": str(found.target)}
    task_runner.run("engine.models.convert:convert", f"convert {ref.name}", **request)
    return Weights(found.target, None, "a new conversion to GGUF")


def _search(ref: Reference, cache: Path, gguf: bool) -> tuple[_Found, ConfigError | None]:
    """The best that the disk has, and why a whole copy there would not do."""
    conversion = refusal = None
    for snapshot in store.snapshots(ref, cache):
        try:
            found = _examine(ref, snapshot, cache, gguf)
        except ConfigError as error:
            if ref.folder:
                raise
            # The Hub may have gained what this copy lacks.
            refusal = refusal or (None if snapshot.partial else error)
        except OSError as error:
            if ref.folder:
                raise HostError(f"Cannot read {ref.name!r} ({ref.setting}): {error}.") from None
        else:
            if isinstance(found, Weights):
                return found, None
            conversion = conversion or found
    return conversion, refusal


def _examine(ref: Reference, snapshot: store.Snapshot, cache: Path, gguf: bool) -> _Found:
    """What this snapshot can give; None if files that it needs have yet to be fetched."""
    folder = snapshot.folder
    listing = snapshot.listing() if ref.repo else None
    files = listing or store.files_in(folder, depth=1 if ref.folder and ref.inner else 3)
    plan = make_plan(ref, files, gguf=gguf)
    if snapshot.partial and not listing and not _looks_whole(ref, plan):
        return None

    if plan.kind == "convert":
        converted = store.converted_path(ref, folder, plan.files)
        for root, source in ((store.BAKED, "the baked weights"), (cache, "Stoker's cache")):
            if is_whole(root / converted):
                return Weights(root / converted, None, source)
    if not all(map(snapshot.has_whole, plan.files)):
        return None
    if plan.kind == "gguf":
        _check_gguf(ref, folder / plan.files[0])
        projector = folder / plan.projector if plan.projector else None
        return Weights(folder / plan.files[0], projector, snapshot.source)
    _check_shards(ref, folder / ref.inner)
    if plan.kind == "convert":
        return _Conversion(folder / ref.inner, cache / converted)
    return Weights(folder / ref.inner, None, snapshot.source)


def _looks_whole(ref: Reference, plan: Plan) -> bool:
    """Judge a snapshot that another program fetched, where a missing file leaves no trace."""
    if plan.kind == "gguf":
        # What happens to be here must not stand in for the default that the Hub would give.
        return bool(ref.quant or ref.inner) or quants.quant_of(plan.files[0]) == quants.PREFERRED[0]
    names = {file.removeprefix(f"{ref.inner}/") for file in plan.files}
    is_split = any("-of-" in name for name in weights_in(names))
    if is_split and not any(name.endswith(".index.json") for name in names):
        return False
    has_tokenizer = "tokenizer_config.json" in names and bool(names & {*_TOKENIZERS})
    return has_tokenizer or "adapter_config.json" in names


def _check_gguf(ref: Reference, path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ref.refuse(f"{path.name} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
    if not start.startswith(MAGIC):
        raise ref.refuse(f"{path.name} is not a GGUF file. Name a GGUF file, or the model's whole folder.")


def _check_shards(ref: Reference, folder: Path) -> None:
    present = store.files_in(folder, depth=1)
    used = set(weights_in(present))
    for index in (name for name in present if name.endswith(".index.json")):
        places = store.read_json(folder / index).get("weight_map")
        shards = set(map(str, places.values())) if isinstance(places, dict) else set()
        # An index that names none of the files in use describes another form of the weights.
        if shards & used and (missing := sorted(shards - used)):
            raise ref.refuse(f"these shards, listed in {index}, are missing: {', '.join(missing)}.")
