"""The forms of a model name, and of a list of them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote

from utils.errors import ConfigError, NoSuchAdapter
from utils.settings import Settings

FORMS = "owner/repository, owner/repository:QUANT, owner/repository/path/file.gguf, or a local file or folder"
GGUF_ENDING = re.compile(r"(?:-(\d{5})-of-(\d{5}))?\.gguf$", re.IGNORECASE)

_LINK = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_REPOSITORY = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
# Any other word after a colon is a quantisation, or a piece of a file's name such as a date.
_COLON_REVISION = re.compile(r":(main|master|(?!\d{8}\b)[0-9a-f]{7,40}|refs/[\w./-]+)(?=:|$)", re.IGNORECASE)
_AT_REVISION = re.compile(r"^([\w.-]+/[\w.-]+)@(refs/(?:pr|convert)/[\w.-]+|[^/:@]+)")
_CACHED = re.compile(r"(?:^|/)models--([^/]+)")


class NotConverted(ConfigError):
    """The weights are in Transformers' form, and of a kind that Stoker does not convert to GGUF."""


@dataclass(frozen=True)
class Reference:
    """A parsed name. Exactly one of `repo` and `folder` is set."""

    name: str
    setting: str = "MODEL_NAME"
    repo: str = ""
    folder: str = ""
    inner: str = ""  # a file or folder within either
    quant: str = ""
    revision: str = ""
    is_adapter: bool = False  # only an adapter will do

    @property
    def names_file(self) -> bool:
        is_local_file = bool(self.folder) and os.path.isfile(self.local_path)
        return is_local_file or self.inner.lower().endswith(".gguf")

    @property
    def local_path(self) -> Path:
        return Path(self.folder, self.inner)

    def refuse(self, reason: str, kind: type[ConfigError] = ConfigError) -> ConfigError:
        return kind(f"Cannot use {self.name!r} ({self.setting}): {reason}")

    def missing(self, reason: str) -> ConfigError:
        """A refusal because the name leads to nothing of the wanted kind."""
        return self.refuse(reason, NoSuchAdapter if self.is_adapter else ConfigError)


def parse(
    name: str, revision: str | None = None, setting: str = "MODEL_NAME", *, is_adapter: bool = False
) -> Reference:
    """Read a name. What exists on disk wins over a repository that is spelled the same."""
    blank = Reference(name, setting, is_adapter=is_adapter)
    local = _local(name)
    if not local:
        return _parse_repository(blank, revision or "")
    path, quant = local
    if not os.path.exists(path):
        raise blank.missing("there is no such file or folder. Check the path, and that it is mounted.")
    if path.is_dir():
        return replace(blank, folder=str(path), quant=quant)
    return replace(blank, folder=str(path.parent), inner=path.name, quant=quant)


def _parse_repository(blank: Reference, revision: str) -> Reference:
    """Fill in a reference that has only its name and setting."""
    text = blank.name
    link = _LINK.match(text)
    if link:
        text, linked_revision = _read_link(text[link.end() :])
        revision = revision or linked_revision
    text, own_revision = _without_revision(text)
    revision = _agreed(blank, _in_usual_case(own_revision), _in_usual_case(revision))
    text, _, quant = text.partition(":")
    parts = text.removesuffix("/").split("/")
    if quant.lower().endswith(".gguf") and "/" in text:  # owner/repository:file.gguf
        parts += quant.split("/")
        quant = ""
    if quant and re.fullmatch(r"[\w.-]+:[\w.-]+", blank.name):
        raise blank.refuse(f"it looks like an Ollama name, which needs ENGINE=ollama. Otherwise use {FORMS}.")
    repo = "/".join(parts[:2])
    valid = _REPOSITORY.fullmatch(repo) and not re.search(r"--|\.\.", repo) and is_inside("/".join(parts))
    if not valid or "/" in quant or (own_revision and not is_inside(own_revision)):
        raise blank.missing(f"it is not a model name. Use {FORMS}.")
    if revision and not is_inside(revision):
        raise ConfigError(f"MODEL_REVISION={revision!r} is not accepted: it must be a branch, tag or commit.")
    quant = "" if quant.lower() == "latest" else quant.strip()
    return replace(blank, repo=repo, inner="/".join(parts[2:]), quant=quant, revision=revision)


def public_name(name: str) -> str:
    """The name that clients see by default: the configured one without a revision, and never a path."""
    local = _local(name)
    if not local:
        link = _LINK.match(name)
        text, revision = _without_revision(name[link.end() :] if link else name)
        # A name with no owner, or with a host, may be Ollama's. Its ending is then a tag, and is kept.
        return text if revision and re.match(r"[\w-]+/", text) else name
    path, _ = local
    return cached_repository(path.as_posix()) or GGUF_ENDING.sub("", path.name) or "model"


def cached_repository(path: str) -> str:
    """The repository that a path into a Hub cache belongs to. Empty for any other path."""
    cached = _CACHED.search(path)
    return cached[1].replace("--", "/") if cached else ""


def adapter_sources(settings: Settings) -> dict[str, str]:
    return named_sources("LORA_ADAPTERS", settings.lora_adapters)


def named_sources(setting: str, entries: Sequence[str]) -> dict[str, str]:
    """`name=source` entries as name -> source, in order. An entry with no name is named after its source."""
    sources: dict[str, str] = {}
    for position, entry in enumerate(entries, 1):
        name, _, source = (part.strip() for part in entry.rpartition("="))
        refusal = f"{setting} is not accepted: item {position}"
        if not source:
            raise ConfigError(f"{refusal}, {entry!r}, has no source. Write it as `name=source`.")
        name = name or public_name(source)
        if name in sources:
            raise ConfigError(f"{refusal} is the second one named {name!r}. Give them distinct names.")
        sources[name] = source
    return sources


def is_inside(path: str) -> bool:
    """Whether joining `path` to a folder stays below that folder."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def _without_revision(text: str) -> tuple[str, str]:
    """Take out `:main` or `:COMMIT`, as RunPod writes them, or the `@REVISION` of an hf:// path."""
    found = _AT_REVISION.match(text)
    if found:
        return found[1] + text[found.end() :], unquote(found[2])
    found = _COLON_REVISION.search(text)
    if found:
        revision = found[1] if "/" in found[1] else found[1].lower()
        return text[: found.start()] + text[found.end() :], revision
    return text, ""


def _in_usual_case(revision: str) -> str:
    """Lower `main`, `master` and commits. Other branches and tags keep their case, which Git tells apart."""
    if re.fullmatch(r"main|master|[0-9a-f]{7,40}", revision, re.IGNORECASE):
        return revision.lower()
    return revision


def _agreed(ref: Reference, own: str, configured: str) -> str:
    """The name's revision or MODEL_REVISION. Either beats `main`, which web forms fill in by themselves."""
    if own in ("", "main"):
        return configured or own
    if configured in ("", "main"):
        return own
    shorter, longer = sorted((own, configured), key=len)
    if shorter == longer or (re.fullmatch(r"[0-9a-f]{7,}", shorter) and longer.startswith(shorter)):
        return longer
    raise ref.refuse(f"it names the revision {own}, and MODEL_REVISION is {configured}. Keep one of them.")


def _read_link(address: str) -> tuple[str, str]:
    """The name and the revision in a Hub link, from its path on."""
    path, _, query = address.partition("#")[0].partition("?")
    parts = path.removesuffix("/").split("/")
    revision = ""
    if len(parts) > 3 and parts[2] in ("blob", "resolve", "tree"):
        revision = unquote(parts[3])
        del parts[2:4]
    # After a click on a quantisation, the Hub's page names that file in its query.
    shown = parse_qs(query).get("show_file_info", [""])[0]
    if GGUF_ENDING.search(shown):
        return "/".join([*parts[:2], shown]), revision
    return unquote("/".join(parts)), revision


def _local(name: str) -> tuple[Path, str] | None:
    """The path and quantisation, if the name is or can only be a path."""
    text, _, quant = name.rpartition(":")
    for candidate, tag in ((name, ""), (text, quant)):
        # A folder that happens to be called `llama3` must not capture the Ollama name `llama3:8b`.
        if candidate and (not tag or "/" in candidate) and os.path.exists(os.path.expanduser(candidate)):
            return Path(os.path.abspath(os.path.expanduser(candidate))), tag
    in_folder = "/" not in name or os.path.isdir(os.path.dirname(name))
    if (name.lower().endswith(".gguf") and in_folder) or name.startswith(("/", "./", "../", "~")):
        return Path(os.path.abspath(os.path.expanduser(name))), ""
    return None
