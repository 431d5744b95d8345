"""Which of a folder's files make up the project, and so may leave this machine."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import rignore

from stoker.project.handler import DEFAULT_FILE, is_checkout, refuse_clash
from utils.errors import ConfigError
from utils.settings import environ, project_file

MOST_FILES = 5000
REQUIREMENTS = "requirements.txt"

_SECRETS = ("RUNPOD_API_KEY", "HF_TOKEN")
_SHORTEST_SECRET = 8  # a shorter one could be any word in a file
_SEARCHED_BYTES = 20_000_000  # of each file


def listed(folder: Path) -> list[str]:
    """Their paths within the folder. There are none unless it has a handler.py or a stoker.toml."""
    if not ((folder / DEFAULT_FILE).is_file() or (folder / project_file.NAME).is_file()):
        return []
    refuse_clash(folder)
    paths = _walk(folder.resolve())
    names = sorted(path.relative_to(folder.resolve()).as_posix() for path in paths)
    names = _without_those_that_git_ignores(folder, names)
    needed = [DEFAULT_FILE, REQUIREMENTS]
    if is_checkout(folder):  # as its Dockerfile takes them. The rest is Stoker itself
        names = [name for name in names if "/" not in name and name.endswith(".py")]
        needed = [DEFAULT_FILE]
    for name in needed:
        if (folder / name).is_file() and name not in names:
            raise ConfigError(f"Git ignores {name}, so it cannot travel. Take it out of .gitignore.")
    _check_links(folder, names)
    _refuse_secrets(folder, names)
    return names


def _walk(folder: Path) -> set[Path]:
    found = rignore.walk(
        folder,
        ignore_hidden=False,  # it would let a `!` in .gitignore bring a hidden file back
        read_ignore_files=False,
        require_git=False,
        should_exclude_entry=lambda path: path != folder and _never_travels(path),
    )
    paths: set[Path] = set()
    try:
        for path in itertools.takewhile(lambda _: len(paths) <= MOST_FILES, found):
            if path.is_file() or path.is_symlink():
                paths.add(path)
            elif (path / ".gitignore").is_file():
                _check_readable(path / ".gitignore")
    except OSError as error:
        raise ConfigError(f"Cannot list the project's files: {error}") from None
    if len(paths) > MOST_FILES:
        raise ConfigError(
            f"{folder} has over {MOST_FILES:,} files, which is the limit for a project. List what the worker "
            "does not need in .gitignore, or give the handler a folder of its own."
        )
    return paths


def _without_those_that_git_ignores(folder: Path, names: list[str]) -> list[str]:
    """The walk needs no Git, but does not read a repository's own configuration."""
    if not shutil.which("git"):
        return names
    command = ["git", "check-ignore", "--no-index", "--stdin", "-z"]
    asked = subprocess.run(command, cwd=folder, input=os.fsencode("\0".join(names)), capture_output=True)
    ignored = set(os.fsdecode(asked.stdout).split("\0"))  # none, outside a repository
    return [name for name in names if name not in ignored]


def _check_readable(gitignore: Path) -> None:
    if b"\0" in gitignore.read_bytes():  # UTF-16, as PowerShell's `>` writes it
        raise ConfigError(
            f"{gitignore} is not UTF-8, so Git ignores nothing that it lists. Save it as UTF-8."
        )


def _never_travels(path: Path) -> bool:
    """stoker.toml stays too: its settings travel as variables, without those that are for this machine."""
    name = path.name.lower()
    is_private = name.startswith(".") or name.endswith(".env")
    return is_private or name in ("__pycache__", project_file.NAME) or (path / "pyvenv.cfg").exists()


def _check_links(folder: Path, names: list[str]) -> None:
    """A link could carry off a file that is meant to stay."""
    paths = {folder.resolve() / name for name in names}
    for name in names:
        if (folder / name).resolve() not in paths:
            raise ConfigError(
                f"{name} is a link to something that is not among the project's files. "
                "Put a copy in its place, or list it in .gitignore."
            )


def _refuse_secrets(folder: Path, names: list[str]) -> None:
    env = environ.environment()
    secrets = {
        variable: env[variable] for variable in _SECRETS if len(env.get(variable, "")) >= _SHORTEST_SECRET
    }
    for name in names if secrets else ():
        with (folder / name).open("rb") as file:
            content = file.read(_SEARCHED_BYTES)
        for variable, secret in secrets.items():
            if secret.encode() in content:
                raise ConfigError(
                    f"{name} holds your {variable}. Take it out, or list the file in .gitignore."
                )
