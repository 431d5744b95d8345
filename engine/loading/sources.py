"""Which adapter of LORA_SOURCES a job's `model` means. No name leads outside them."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from engine.models.names import is_inside
from engine.models.plan import ADAPTER_CONFIG
from utils.errors import ConfigError

MOST_NAME_CHARS = 200

_OWNER = re.compile(r"(?:hf://|(?:https?://)?(?:huggingface|hf)\.co/)?(\w[\w.-]{0,95})(?:/\*?)?", re.ASCII)
# Anybody can open a pull request on a public repository, so a name holds no commit and no `refs/pr/1`.
_ON_THE_HUB = re.compile(
    r"""(\w[\w.-]*)/\w[\w.-]*                               # the owner, and the repository
        (@(?![0-9a-f]{4,}(/|$)|refs\b)\w[\w.-]*)?            # a branch or tag
        (?!/(blob|resolve|tree)/)                           # in a link, these come before a revision
        (/\w[\w.-]*)*                                       # a folder or file
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)


class Found(NamedTuple):
    key: str  # its name inside the engine. It changes when the files in its folder do
    source: str  # for `Planner.adapter`


class Sources:
    def __init__(self, entries: Sequence[str]) -> None:
        """An entry is a folder if it is written as a path, and else a Hub owner."""
        self.entries = entries
        self.folders: list[Path] = []
        self.owners: list[str] = []
        for position, entry in enumerate(entries, 1):
            owner = _OWNER.fullmatch(entry)
            if entry.startswith(("/", ".", "~")):
                self.folders.append(Path(entry).expanduser().absolute())
            elif owner and not os.path.isdir(entry):
                self.owners.append(owner[1].lower())
            else:
                raise ConfigError(
                    f"LORA_SOURCES is not accepted: item {position}, {entry!r}, must be a folder that begins "
                    "with / or ./, or a Hub owner such as acme. An owner that has a folder's name is hf://acme."
                )

    def find(self, name: str) -> Found | None:
        """It reads folders, and never asks the Hub: whether a repository exists shows when it is fetched."""
        if len(name) > MOST_NAME_CHARS or not (name.isprintable() and is_inside(name)):
            return None
        for folder in self.folders:
            found = _in_folder(folder, name)
            if found:
                return found
        on_the_hub = _ON_THE_HUB.fullmatch(name)
        if on_the_hub and on_the_hub[1].lower() in self.owners:
            return Found(name, f"hf://{name}")
        return None


def _in_folder(folder: Path, name: str) -> Found | None:
    for candidate in (name, f"{name}.gguf"):
        path = Path(os.path.realpath(folder / candidate))
        try:
            files = _files_of(path)
            stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        except OSError:
            continue
        targets = [Path(os.path.realpath(one)) for one in (path, *files)]
        if files and all(target.is_relative_to(os.path.realpath(folder)) for target in targets):
            version = hashlib.sha256(repr(stamps).encode()).hexdigest()[:8]
            return Found(f"{name}@{version}", str(path))
    return None


def _files_of(path: Path) -> list[Path]:
    """Those that make up an adapter. Empty if `path` is not one."""
    if (path / ADAPTER_CONFIG).is_file():
        return sorted(path.glob("adapter_*"))
    return [path] if path.suffix.lower() == ".gguf" and path.is_file() else []
