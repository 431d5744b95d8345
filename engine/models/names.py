"""The forms of a model name."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote

from utils.errors import ConfigError

FORMS = "owner/repository, owner/repository:QUANT, owner/repository/path/file.gguf, or a local file or folder"
GGUF_ENDING = re.compile(r"(?:-(\d{5})-of-(\d{5}))?\.gguf$", re.IGNORECASE)

_LINK = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_REPOSITORY = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
# Any other word after a colon is a quantisation, or a piece of a file's name such as a date.
_COLON_REVISION = re.compile(r":(main|master|(?!\d{8}\b)[0-9a-f]{7,40}|refs/[\w./-]+)(?=:|$)", re.IGNORECASE)
_AT_REVISION = re.compile(r"^([\w.-]+/[\w.-]+)@(refs/(?:pr|convert)/[\w.-]+|[^/:@]+)")
_CACHED = re.compile(r"(?:^|/)models--([^/]+)")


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

    @property
    def names_file(self) -> bool:
        return self.inner.lower().endswith(".gguf") or os.path.isfile(self.folder and self.local_path)

    @property
    def local_path(self) -> Path:
        return Path(self.folder, self.inner)

    def refuse(self, reason: str) -> ConfigError:
        return ConfigError(f"Cannot use {self.name!r} ({self.setting}): {reason}")


def parse(name: str, revision: str | None = None, setting: str = "MODEL_NAME") -> Reference:
    """Read a name. What exists on disk wins over a repository that is spelled the same."""
    blank = Reference(name, setting)
    if local := _local(name):
        path, quant = local
        if not os.path.exists(path):
            raise blank.refuse("there is no such file or folder. Check the path, and that it is mounted.")
        folder, inner = (path, "") if path.is_dir() else (path.parent, path.name)
        return Reference(name, setting, folder=str(folder), inner=inner, quant=quant)

    text = name
    if link := _LINK.match(name):
        text, linked_revision = _read_link(name[link.end() :])
        revision = revision or linked_revision
    text, own_revision = _without_revision(text)
    revision = _agreed(blank, _in_usual_case(own_revision), _in_usual_case(revision or ""))
    text, _, quant = text.partition(":")
    parts = text.removesuffix("/").split("/")
    if quant.lower().endswith(".gguf") and "/" in text:
        parts, quant = parts + quant.split("/"), ""
    repo = "/".join(parts[:2])
    if quant and re.fullmatch(r"[\w.-]+:[\w.-]+", name):
        raise blank.refuse(f"it looks like an Ollama name, which needs ENGINE=ollama. Otherwise use {FORMS}.")
    valid = _REPOSITORY.fullmatch(repo) and not re.search(r"--|\.\.", repo) and is_inside("/".join(parts))
    if not valid or "/" in quant or (own_revision and not is_inside(own_revision)):
        raise blank.refuse(f"it is not a model name. Use {FORMS}.")
    if revision and not is_inside(revision):
        raise ConfigError(f"MODEL_REVISION={revision!r} is not accepted: it must be a branch, tag or commit.")
    quant = "" if quant.lower() == "latest" else quant.strip()
    return Reference(name, setting, repo, inner="/".join(parts[2:]), quant=quant, revision=revision)


def public_name(name: str) -> str:
    """The name that clients see by default: the configured one without a revision, and never a path."""
    if not (local := _local(name)):
        link = _LINK.match(name)
        text, revision = _without_revision(name[link.end() :] if link else name)
        # Without an owner, or with a host, the name may be Ollama's, and the ending its tag.
        return text if revision and re.match(r"[\w-]+/", text) else name
    path, _ = local
    if cached := _CACHED.search(path.as_posix()):
        return cached[1].replace("--", "/")
    return GGUF_ENDING.sub("", path.name) or "model"


def is_inside(path: str) -> bool:
    """Whether joining `path` to a folder stays below that folder."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def _without_revision(text: str) -> tuple[str, str]:
    """Take out `:main` or `:COMMIT`, as RunPod writes them, or the `@REVISION` of an hf:// path."""
    if found := _AT_REVISION.match(text):
        return found[1] + text[found.end() :], unquote(found[2])
    if found := _COLON_REVISION.search(text):
        return text[: found.start()] + text[found.end() :], found[1] if "/" in found[1] else found[1].lower()
    return text, ""


def _in_usual_case(revision: str) -> str:
    """Other branches and tags keep their case, which Git tells apart."""
    return (
        revision.lower() if re.fullmatch(r"main|master|[0-9a-f]{7,40}", revision, re.IGNORECASE) else revision
    )


def _agreed(ref: Reference, own: str, configured: str) -> str:
    """The name's revision or MODEL_REVISION. `main` yields, because forms fill it in unasked."""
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
    parts, revision = path.removesuffix("/").split("/"), ""
    if len(parts) > 3 and parts[2] in ("blob", "resolve", "tree"):
        revision, parts = unquote(parts[3]), parts[:2] + parts[4:]
    # A click on a quantisation opens its details over the same page.
    if GGUF_ENDING.search(shown := parse_qs(query).get("show_file_info", [""])[0]):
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
