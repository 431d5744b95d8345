"""Which model an adapter was trained on, as far as the name that peft recorded tells."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from engine.models.adapters.config import Unusable
from engine.models.names import cached_repository, parse, public_name
from utils.errors import ConfigError

# Unsloth trains on 4-bit copies, and publishes the 16-bit model under the same name without this ending.
_UNSLOTH_COPY = re.compile(r"(unsloth/.+?)(?:-unsloth)?-bnb-[48]bit", re.IGNORECASE)
_FAMILY = re.compile(
    r"(?<![a-z])(llama|mistral|qwen|gemma|phi|smollm)[-_ ]?(\d(?:\.\d)?(?![\d.]*[bm]\b|\d))?"
)
_SIZE = re.compile(r"\d[bm]\b|\b(?:mini|small|medium|nemo)\b")
# Words that tell apart models of one family and shape. Any other word may only describe a copy.
_VARIANT = re.compile(
    r"\b(?:instruct|coder|math|guard|distill|thinking|hermes|dolphin|tulu|v0\.\d|\d+k|2[3-9][01]\d)\b"
)


class _Name(NamedTuple):
    family: str
    version: str
    variants: frozenset[str]
    is_complete: bool  # a repository's name leaves nothing out, while a folder's may be short for it


def recorded_base(config: Mapping[str, Any]) -> str:
    return str(config.get("base_model_name_or_path") or "").rstrip("/")


def base_to_load(config: Mapping[str, Any], *, is_local: bool) -> str:
    """The model name to serve an adapter on. Only an adapter that `is_local` may name a local path."""
    recorded = recorded_base(config)
    advice = "Set BASE_MODEL to the model that it was trained on."
    if not recorded:
        raise Unusable(f"it is an adapter that does not name its base model. {advice}")
    if is_local and os.path.exists(recorded):
        return recorded
    repository = _repository(recorded)
    if not repository:
        raise Unusable(f"it is an adapter for {recorded}, a path on the machine that trained it. {advice}")
    copy = _UNSLOTH_COPY.fullmatch(repository)
    if copy:
        return copy[1]
    revision = config.get("revision")
    return f"{repository}@{quote(str(revision), safe='')}" if revision else repository


def are_different_models(first: str, second: str) -> bool:
    """True only if the names clearly say so. Copies, quantisations and names that say little all pass."""
    one = _read(first)
    other = _read(second)
    if not (one and other):
        return False
    return one.family != other.family or _says_more(one, other) or _says_more(other, one)


def _says_more(one: _Name, other: _Name) -> bool:
    """Whether `one` states something that `other` rules out."""
    if one.version and other.version and one.version != other.version:
        may_be_short_for_it = one.version.startswith(other.version) and not other.is_complete
        if not may_be_short_for_it and not other.version.startswith(one.version):
            return True
    return other.is_complete and bool(one.variants - other.variants)


def _read(name: str) -> _Name | None:
    repository = _repository(name)
    words = (repository or public_name(name)).rpartition("/")[2].lower().replace("_", "-")
    families = _FAMILY.findall(words)
    if not families:
        return None
    family, version = families[-1]  # some copies begin with the first owner's name
    variants = set(_VARIANT.findall(re.sub(r"\b(?:it|chat)\b", "instruct", words)))
    if (family, version) == ("qwen", "3"):  # its chat models are the ones with no mark
        variants -= {"instruct"}
        variants |= set(re.findall(r"\bbase\b", words) if repository else ())
    return _Name(family, version, frozenset(variants), bool(repository and _SIZE.search(words)))


def _repository(name: str) -> str:
    """The Hub repository that a name, or a path into a Hub cache, means. Empty for any other path."""
    try:
        return cached_repository(name) or parse(name).repo
    except ConfigError:
        return ""
