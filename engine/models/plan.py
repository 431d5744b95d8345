"""Decides which files a name needs. Only file names go in, so the Hub and the disk are judged alike."""

import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from engine.models import quants
from engine.models.names import Reference
from utils.errors import ConfigError, NoSuchAdapter

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"
CHAT_TEMPLATE = "chat_template.jinja"
CONFIGS = ("config.json", ADAPTER_CONFIG, "params.json")
CONVERTED_TYPES = ("Q8_0", "F16", "F32")

# Best first. A repository often holds the same weights in several of these forms.
_WEIGHTS = (
    r"(?!consolidated).*\.safetensors",
    r".*\.safetensors",
    r"(pytorch|adapter)_model.*\.bin",
    r"(consolidated|model).*\.pth?",
)
_UNUSED = re.compile(
    r"^\.|\.(safetensors|bin|pth?|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|tflite|mlmodel|nemo|npz|pkl|zip|tar|gz"
    r"|parquet|md|pdf|ipynb|png|jpe?g|gif|svg|webp|mp[34]|wav)$|\.tfevents\.|\.gguf[._-]",
    re.IGNORECASE,
)
# The folders that loaders read: sentence-transformers' numbered modules, and named chat templates.
_SUBFOLDER = re.compile(r"\d+_\w+|additional_chat_templates")


@dataclass(frozen=True)
class Plan:
    kind: Literal["gguf", "folder", "convert"]
    files: list[str]  # for "gguf", the first shard comes first
    projector: str | None = None


def make_plan(ref: Reference, files: Collection[str], *, gguf: bool) -> Plan:
    """Choose among `files`, which are relative to the repository or folder."""
    prefix = f"{ref.inner}/" if ref.inner else ""
    below = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    if ref.is_adapter:
        return _adapter_plan(ref, files, below, gguf=gguf)
    is_folder = any(name in below for name in CONFIGS) and bool(weights_in(below))
    if _means_gguf_file(ref, below, is_folder=is_folder, gguf=gguf):
        shards = quants.choose(ref, files)
        projector = quants.projector(ref, shards[0], files)
        return Plan("gguf", [*shards, projector] if projector else shards, projector)
    if ref.inner and not below:
        raise ref.refuse(f"{ref.inner} is neither a GGUF file nor a folder of the repository.")
    if not is_folder:
        raise ref.refuse("it holds no GGUF file, and no config.json with weights beside it.")
    if ref.quant and not (gguf and ref.quant.upper() in CONVERTED_TYPES):
        choices = f"one of {', '.join(CONVERTED_TYPES)}, which Stoker can convert to" if gguf else "none"
        raise ref.refuse(
            f"it holds no GGUF files, so no {ref.quant}. Name a GGUF repository, or {choices}. "
            "A branch or tag goes after an @, or in MODEL_REVISION."
        )
    if is_peft_only(below):
        return _adapter_plan(ref, files, below, gguf=gguf)
    return Plan("convert" if gguf else "folder", [prefix + file for file in _folder_files(below)])


def _adapter_plan(ref: Reference, files: Collection[str], below: list[str], *, gguf: bool) -> Plan:
    """Only the adapter's own files: a repository often holds the merged model too."""
    weights = [name for name in (ADAPTER_WEIGHTS, PICKLED_ADAPTER) if name in below]
    is_peft = ADAPTER_CONFIG in below and bool(weights)
    is_picked = ref.names_file or bool(ref.quant)
    # A GGUF beside a PEFT adapter may be the merged model, so it is taken only if it is named.
    prefers_peft = is_peft and ADAPTER_WEIGHTS in below
    if gguf and (is_picked or (quants.has_gguf(below) and not prefers_peft)):
        try:
            return Plan("gguf", quants.choose(ref, files))
        except ConfigError as error:
            raise NoSuchAdapter(error.message) from None
    if is_picked:
        raise ref.refuse("this engine reads an adapter from its PEFT folder, and not from a GGUF file.")
    if not is_peft:
        raise ref.missing(f"it is not an adapter: it holds no {ADAPTER_CONFIG} with {ADAPTER_WEIGHTS}.")
    if gguf and weights[0] == PICKLED_ADAPTER:
        raise ref.refuse(
            f"its weights are pickled ({PICKLED_ADAPTER}), and reading those can run code. "
            "Save it again with safe_serialization=True."
        )
    wanted = (ADAPTER_CONFIG, weights[0], CHAT_TEMPLATE)
    return Plan("folder", [posixpath.join(ref.inner, name) for name in wanted if name in below])


def is_peft_only(files: Collection[str]) -> bool:
    """Whether a folder's files are an adapter, with no model of their own."""
    return ADAPTER_CONFIG in files and all(name.startswith("adapter_model") for name in weights_in(files))


def _means_gguf_file(ref: Reference, files: list[str], *, is_folder: bool, gguf: bool) -> bool:
    """`is_folder` says that the files also hold a model in Transformers' form."""
    if ref.names_file or quants.PART_ENDING.search(ref.inner):
        return True
    if not is_folder:  # any GGUF counts, so that `quants.choose` can say why it is of no use
        return quants.has_gguf(files)
    return bool(quants.models_in(files)) and (gguf or bool(ref.quant))


def weights_in(files: Collection[str]) -> list[str]:
    """The weights at the top of a folder, in the best form that it has."""
    top = sorted(file for file in files if "/" not in file)
    for form in _WEIGHTS:
        found = [file for file in top if re.fullmatch(form, file)]
        if found:
            return found
    return []


def _folder_files(files: list[str]) -> list[str]:
    folders: dict[str, list[str]] = {}
    for file in files:
        folder, name = posixpath.split(file)
        if not folder or _SUBFOLDER.fullmatch(folder):
            folders.setdefault(folder, []).append(name)
    chosen = []
    for folder, names in folders.items():
        needed = [name for name in names if not _UNUSED.search(name)] + weights_in(names)
        chosen += [posixpath.join(folder, name) for name in needed]
    return sorted(chosen)
