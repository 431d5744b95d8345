"""Looks through the disk for the weights that a name means."""

import os
from dataclasses import dataclass
from pathlib import Path

from engine.models import integrity, quants, store
from engine.models.header import MAGIC
from engine.models.inspection import Inspection
from engine.models.integrity import Verdict, Verifier
from engine.models.names import Reference
from engine.models.plan import ADAPTER_CONFIG, Plan, make_plan, weights_in
from engine.models.store import Snapshot
from utils.errors import ConfigError, HostError
from utils.settings import Settings

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")


@dataclass(frozen=True)
class Weights:
    path: Path  # a GGUF file, the first of its shards, or a folder
    projector: Path | None
    source: str  # words for the log


@dataclass(frozen=True)
class Conversion:
    folder: Path
    target: Path
    is_confirmed: bool  # its source has the Hub's digests
    unverified: Weights | None = None  # an earlier conversion, which is made again only to verify it


Found = Weights | Conversion | None


class Search:
    """One search of the disk. Unless it `may_write`, it accepts files that only the Hub could verify."""

    def __init__(self, ref: Reference, settings: Settings, *, gguf: bool, may_write: bool) -> None:
        self._ref = ref
        self._cache = settings.cache_dir
        self._volume = settings.read_only_cache
        self._may_write = may_write
        self.gguf = gguf
        self.inspection = Inspection(ref, Verifier(self._cache, self._volume, may_write), settings.hf_token)
        self.refusal: ConfigError | None = None  # why a whole copy on disk would not do

    def best(self) -> Found:
        ref = self._ref
        conversion = None
        for snapshot in store.snapshots(ref, self._cache, self._volume):
            if self.inspection.commit not in ("", snapshot.commit):
                continue  # other weights must not stand in for damaged ones
            try:
                found = self.examine(snapshot)
            except ConfigError as error:
                if ref.folder:
                    raise
                # Not raised yet, because the Hub may by now have what this copy lacks.
                if not self.refusal and not snapshot.partial:
                    self.refusal = error
            except OSError as error:
                if ref.folder:
                    raise HostError(f"Cannot read {ref.name!r} ({ref.setting}): {error}.") from None
            else:
                if isinstance(found, Weights):
                    return found
                conversion = conversion or found
        return conversion

    def examine(self, snapshot: Snapshot) -> Found:
        """What this snapshot can give; None if files that it needs have yet to be fetched, or are damaged."""
        ref = self._ref
        folder = snapshot.folder
        listing = snapshot.listing() if ref.repo else None
        names_local_file = ref.folder and ref.inner
        files = listing or store.files_in(folder, depth=1 if names_local_file else 3)
        plan = make_plan(ref, files, gguf=self.gguf)
        may_lack_files = snapshot.partial and not listing
        if may_lack_files and (not _looks_whole(ref, plan) or self._lacks_files(snapshot, plan)):
            return None
        if plan.kind == "convert":
            return self._examine_conversion(snapshot, plan)
        if self._check_files(snapshot, plan) in (None, Verdict.DAMAGED):
            return None
        if plan.kind == "folder":
            if not ref.is_adapter:
                _check_shards(ref, folder / ref.inner)
            return Weights(folder / ref.inner, None, snapshot.source)
        _check_gguf(ref, folder / plan.files[0])
        projector = folder / plan.projector if plan.projector else None
        return Weights(folder / plan.files[0], projector, snapshot.source)

    def _lacks_files(self, snapshot: Snapshot, plan: Plan) -> bool:
        return not plan.projector and self.inspection.lacks_files(snapshot, gguf=self.gguf)

    def _check_files(self, snapshot: Snapshot, plan: Plan) -> Verdict | None:
        """The verdict on the plan's files; None if some are missing."""
        present = [file for file in plan.files if os.path.isfile(snapshot.folder / file)]
        if len(present) == len(plan.files):
            return self.inspection.check_files(snapshot, present)
        if integrity.is_auditing():  # so that the download replaces the damaged ones too
            self.inspection.check_files(snapshot, present)
        return None

    def _examine_conversion(self, snapshot: Snapshot, plan: Plan) -> Found:
        ref = self._ref
        converted = store.converted_path(ref, snapshot.folder, plan.files)
        earlier, verdict = self._earlier_conversion(snapshot, converted)
        is_auditing = integrity.is_auditing()
        if earlier and not is_auditing and (verdict is Verdict.INTACT or not self._may_write):
            return earlier

        source = self._check_files(snapshot, plan)
        if source is Verdict.DAMAGED:
            return None
        if earlier and verdict is Verdict.INTACT:
            return earlier
        if earlier and not is_auditing and not _can_verify(earlier.path, verdict, snapshot, plan, source):
            self.inspection.adopt(earlier.path)
            return earlier
        if source is None:
            return None
        _check_shards(ref, snapshot.folder / ref.inner)
        is_confirmed = source is Verdict.INTACT
        return Conversion(snapshot.folder / ref.inner, self._cache / converted, is_confirmed, earlier)

    def _earlier_conversion(self, snapshot: Snapshot, converted: Path) -> tuple[Weights | None, Verdict]:
        """An intact conversion from any cache; failing that, one that is not known to be damaged."""
        best: tuple[Weights | None, Verdict] = (None, Verdict.UNRECORDED)
        for root, source in store.caches(self._cache, self._volume).items():
            path = root / converted
            if not os.path.isfile(path):
                continue
            verdict = self.inspection.check_conversion(snapshot, path)
            if verdict is Verdict.INTACT:
                return Weights(path, None, source), verdict
            if verdict is not Verdict.DAMAGED:
                best = (Weights(path, None, source), verdict)
        return best


def _can_verify(
    converted: Path, verdict: Verdict, snapshot: Snapshot, plan: Plan, source: Verdict | None
) -> bool:
    """Whether converting again would tell more about a doubtful conversion than is known."""
    if source is not Verdict.UNCONFIRMED:
        return source is Verdict.INTACT
    # Neither file has a known digest. If the source was written after the conversion, it may be the bad one.
    source_written = max((snapshot.folder / file).stat().st_mtime for file in plan.files)
    return verdict is Verdict.UNRECORDED and source_written <= converted.stat().st_mtime


def _looks_whole(ref: Reference, plan: Plan) -> bool:
    """Judge a snapshot that another program fetched, where a missing file leaves no trace."""
    if plan.kind == "gguf":
        # Unless the name picks it, only the first choice counts: the Hub may have a better one than is here.
        return bool(ref.quant or ref.inner) or quants.quant_of(plan.files[0]) == quants.PREFERRED[0]
    names = {file.removeprefix(f"{ref.inner}/") for file in plan.files}
    is_split = any("-of-" in name for name in weights_in(names))
    if is_split and not any(name.endswith(".index.json") for name in names):
        return False
    has_tokenizer = "tokenizer_config.json" in names and bool(names & {*_TOKENIZERS})
    return has_tokenizer or ADAPTER_CONFIG in names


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
        missing = sorted(shards - used)
        if shards & used and missing:
            raise ref.refuse(f"these shards, listed in {index}, are missing: {', '.join(missing)}.")
