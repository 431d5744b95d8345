"""Gets an adapter ready for an engine: from the disk or the Hub, checked, and converted if need be."""

import hashlib
import json
import math
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from engine.models import find, header, integrity, model_info, store
from engine.models.adapters import matching
from engine.models.adapters.config import Unusable
from engine.models.adapters.matching import Base, Pair
from engine.models.integrity import Verdict, Verifier
from engine.models.model_info import ModelInfo
from engine.models.names import Reference, parse, public_name
from engine.models.plan import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from utils.errors import HostError
from utils.settings import Settings

_CONVERTED_BYTES = 4  # for each number: conversions are in F32


def reference(source: str, setting: str, settings: Settings) -> Reference:
    """`setting` is the one that gives `source`. MODEL_REVISION holds only for MODEL_NAME."""
    revision = settings.model_revision if setting == "MODEL_NAME" else None
    return parse(source, revision, setting, is_adapter=True)


def describe(ref: Reference, settings: Settings, *, gguf: bool) -> ModelInfo:
    """Its header, with the size that it has once it is converted. It downloads no weights."""
    info = find.describe(ref, settings, gguf=gguf)
    if not gguf or info.adapter is None:
        return info
    converted = _CONVERTED_BYTES * sum(map(math.prod, info.shapes.values()))
    return replace(info, tensors={"converted": converted}, source_bytes=info.weights_bytes)


def check(ref: Reference, info: ModelInfo, base: Base, *, gguf: bool) -> list[Pair]:
    """Refuse what is no adapter for this base. Returns what there is to convert."""
    if info.unread:
        raise ref.refuse(info.unread)
    if not info.is_adapter:
        raise ref.missing("it is a model, and not an adapter.")
    if base.info.is_adapter:
        raise ref.refuse(f"its base, {base.name}, is an adapter too. Merge that one into its own base.")
    try:
        if info.adapter is not None:
            return matching.check_peft(info, base, gguf=gguf)
        matching.check_gguf(info, base)
    except Unusable as error:
        raise ref.refuse(str(error)) from None
    return []


def prepare(ref: Reference, base: Base, settings: Settings, *, gguf: bool) -> Path:
    """A GGUF file, or without `gguf` a PEFT folder."""
    if not find.on_disk(ref, settings, gguf=gguf):  # it is judged before its download
        check(ref, find.describe(ref, settings, gguf=gguf, must_reach_hub=True), base, gguf=gguf)
    source = find.obtain(ref, settings, gguf=gguf).path
    try:
        pairs = check(ref, model_info.of_adapter(source), base, gguf=gguf)
        if source.is_file() and ref.folder and ref.setting == "LORA_SOURCES":
            source = _copied(source, settings)
        if source.is_file() and not header.is_whole(source):
            raise ref.refuse("its file is cut short.")
        return _converted(ref, source, pairs, base, settings) if gguf and pairs else source
    except OSError as error:
        raise HostError(f"Cannot read {ref.name!r} ({ref.setting}): {error}.") from None


def _copied(source: Path, settings: Settings) -> Path:
    """The engine reads its adapters again at each restart, and by then the user may have saved a new one."""
    digest = integrity.digest_of(source)
    target = settings.cache_dir / _in_cache(digest)
    if not (target.is_file() and integrity.digest_of(target) == digest):
        with store.atomic(target, locked=False) as draft:
            shutil.copyfile(source, draft)
            if integrity.digest_of(draft) != digest:
                raise HostError("it changed while it was read. Try again.")
    return target


def _converted(ref: Reference, folder: Path, pairs: list[Pair], base: Base, settings: Settings) -> Path:
    relative = _place(ref, folder, pairs, base)
    verifier = Verifier(settings.cache_dir, settings.read_only_cache)
    for root in store.caches(settings.cache_dir, settings.read_only_cache):
        if os.path.isfile(root / relative) and verifier.check(root / relative) is Verdict.INTACT:
            return root / relative
    from engine.models import task_runner

    target = settings.cache_dir / relative
    task_runner.run(
        "engine.models.converting:adapter_into_cache",
        f"convert {ref.name}",
        reference=asdict(ref),
        folder=str(folder),
        architecture=base.architecture,
        pairs=pairs,
        target=str(target),
        cache=str(settings.cache_dir),
    )
    if _place(ref, folder, pairs, base) != relative:
        target.unlink(missing_ok=True)
        raise HostError(f"{ref.name!r} ({ref.setting}) changed while it was converted. Try again.")
    integrity.note_audited(target)
    return target


def _place(ref: Reference, folder: Path, pairs: list[Pair], base: Base) -> Path:
    """A local adapter is known by its content: each checkpoint of a run has the same name and size."""
    if ref.repo:
        content = [ref.repo.lower(), *folder.parts[-1 - len(Path(ref.inner).parts) :]]  # from the commit on
    else:
        content = [integrity.digest_of(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    facts = json.dumps([content, public_name(base.name), base.architecture, pairs])
    return _in_cache(hashlib.sha256(facts.encode()).hexdigest())


def _in_cache(digest: str) -> Path:
    return Path("converted", f"v{store.CONVERSION_VERSION}", digest[:16], "adapter.gguf")
