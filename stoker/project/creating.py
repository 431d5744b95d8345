"""Writes a new project."""

import json
import re
import string
from pathlib import Path

from utils.errors import ConfigError

_TEMPLATE = Path(__file__).with_name("template")
_FILES = {
    "stoker.toml": "stoker.toml.txt",
    "handler.py": "handler.py.txt",
    "test_handler.py": "test_handler.py.txt",
    "test_input.json": "test_input.json",
    "requirements.txt": "requirements.txt",
    ".gitignore": "gitignore.txt",
}


def create(folder: Path, model: str) -> dict[str, bool]:
    """Returns each file's name, and whether it was written: one that exists is kept."""
    if (folder / "stoker.toml").exists():
        raise ConfigError(f"{folder} is a project already. To change its model, edit stoker.toml.")
    name = "-".join(re.findall(r"[A-Za-z0-9_.]+", folder.resolve().name)) or "stoker"
    values = {"model": json.dumps(model, ensure_ascii=False), "name": json.dumps(name)}
    written = {file: not (folder / file).exists() for file in _FILES}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, source in _FILES.items():
            if written[file]:
                content = string.Template((_TEMPLATE / source).read_text()).substitute(values)
                (folder / file).write_text(content, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write the project in {folder}: {error.strerror}.") from None
    return written
