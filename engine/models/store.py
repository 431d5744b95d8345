"""Where weights lie on disk. The layout is a stored format: see docs/models.md before changing it."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.models.names import Reference, public_name
from utils.settings import VOLUME

BAKED = Path("/opt/stoker/baked")
RUNPOD_CACHE = VOLUME / "huggingface-cache" / "hub"

# Raise this whenever the converter's output changes, so that older results are not served.
CONVERSION_VERSION = 1

COMMIT = re.compile(r"[0-9a-f]{40}")

_MAX_DEPTH = 3


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, or a local folder."""

    folder: Path
    source: str
    partial: bool = False  # someone may have fetched only some of its files

    def listing(self) -> list[str] | None:
        """Every file of the commit, fetched or not, where Stoker or huggingface_hub has recorded that."""
        own = listing_path(self.folder)
        files = (read_json(own) or read_json(own.parent.with_name("trees") / own.name)).get("files")
        return list(files) if isinstance(files, dict | list) else None

    @property
    def commit(self) -> str:
        return self.folder.name if COMMIT.fullmatch(self.folder.name) else ""

    @property
    def is_stokers(self) -> bool:
        """Whether Stoker downloaded it."""
        return self.partial and os.path.exists(listing_path(self.folder))

    def has_wrong_size(self, file: str) -> bool:
        """Whether its size is not the one that Stoker recorded as it fetched it."""
        return file in self._sizes and (self.folder / file).stat().st_size != self._sizes[file]

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        sizes = read_json(listing_path(self.folder)).get("files") if self.partial else None
        return sizes if isinstance(sizes, dict) else {}


def repo_folder(cache: Path, repo: str) -> Path:
    return cache / "hub" / _folder_name(repo)


def listing_path(snapshot: Path) -> Path:
    return snapshot.parent.parent / "listings" / f"{snapshot.name}.json"


def ref_path(repo: Path, revision: str) -> Path:
    return repo / "refs" / (revision or "main")


def commits(repo: Path, revision: str) -> list[str]:
    """The commits that a branch or tag has been seen at, newest first."""
    try:
        return COMMIT.findall(ref_path(repo, revision).read_text(errors="replace"))
    except OSError:
        return []


def caches(cache: Path, volume: Path | None) -> dict[Path, str]:
    """The folders in Stoker's own layout, best first, each with its name for the log."""
    read_only = {volume: "the volume"} if volume else {}
    return {BAKED: "the baked weights", **read_only, cache: "Stoker's cache"}


def snapshots(ref: Reference, cache: Path, volume: Path | None) -> Iterator[Snapshot]:
    """Every place that may hold `ref`, best first."""
    if ref.folder:
        yield Snapshot(Path(ref.folder), "the local disk")
        return
    # Each place is a folder, its name for the log, and whether its snapshots may lack files.
    baked, *others = [(root / "hub", source, True) for root, source in caches(cache, volume).items()]
    runpods = (RUNPOD_CACHE, "RunPod's model cache", False)
    users = (_user_cache(), "the Hugging Face cache", True)
    for hub, source, partial in (baked, runpods, *others, users):
        for repo in _children(hub):
            if repo.name.lower() == _folder_name(ref.repo):
                for folder in _revisions(repo, ref.revision, guess=not partial):
                    yield Snapshot(folder, source, partial)


@contextlib.contextmanager
def atomic(target: Path, *, locked: bool = True) -> Iterator[Path]:
    """Yield a path to write, which becomes `target` only once whole.

    `locked` says that the caller holds a lock against other writers, so drafts that are left over from
    killed ones are deleted.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if locked:
        for abandoned in target.parent.glob(f".{glob.escape(target.name)}.*.tmp"):
            abandoned.unlink(missing_ok=True)
    # The name is unique because some network volumes grant every lock.
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        yield draft
        if not draft.is_symlink():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(target)
    except FileNotFoundError:
        if not target.exists():
            raise
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic(path, locked=False) as draft:
        draft.write_text(json.dumps(content))


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file; an empty one if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def files_in(folder: Path, depth: int = _MAX_DEPTH) -> list[str]:
    """Relative names of the files below a folder. Hidden entries and broken links are left out."""
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            with contextlib.suppress(OSError):  # such as lost+found
                if entry.is_file():
                    found.append(entry.name)
                elif depth > 1 and entry.is_dir():
                    found += [f"{entry.name}/{name}" for name in files_in(Path(entry.path), depth - 1)]
    return found


def converted_path(ref: Reference, snapshot: Path, files: list[str]) -> Path:
    """Where a conversion lies, relative to a cache. Other weights or another type give another path."""
    if ref.repo:
        name = ref.repo.rpartition("/")[2].lower()
        facts = [snapshot.name, ref.inner]
    else:
        name = public_name(ref.folder).rpartition("/")[2]
        facts = [ref.folder]
        for file in files:
            status = (snapshot / file).stat()
            facts.append(f"{file} {status.st_size} {int(status.st_mtime)}")  # image layers keep seconds
    key = hashlib.sha256(os.fsencode("\n".join(facts))).hexdigest()[:16]
    kind = f"-{ref.quant.upper()}" if ref.quant else ""
    return Path("converted", f"v{CONVERSION_VERSION}", key, f"{name}{kind}.gguf")


def identity(path: Path) -> str:
    """A text that changes when the file does. Its time is in whole seconds, which an image's layers keep."""
    status = path.stat()
    return f"{path.absolute()} {status.st_size} {int(status.st_mtime)}"


def _folder_name(repo: str) -> str:
    return "models--" + repo.lower().replace("/", "--")


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _revisions(repo: Path, revision: str, *, guess: bool) -> list[Path]:
    """The snapshots of a revision, best first. With `guess`, any may be `main` if no ref says which is."""
    present = {folder.name: folder for folder in _children(repo / "snapshots") if os.path.isdir(folder)}
    named = [present[commit] for commit in commits(repo, revision) if commit in present]
    if named:
        return named
    if re.fullmatch(r"[0-9a-fA-F]{7,40}", revision):
        return [folder for commit, folder in present.items() if commit.startswith(revision.lower())]
    if guess and revision in ("", "main"):
        return sorted(present.values(), key=lambda folder: folder.stat().st_mtime, reverse=True)
    return []


def _user_cache() -> Path:
    """Where huggingface_hub keeps its downloads; importing it to ask would slow every start."""
    env = os.environ
    home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.abspath(os.path.expanduser(os.path.expandvars(hub))))
