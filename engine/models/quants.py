"""Picks one quantisation, its shards and its vision projector out of a list of file names."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from engine.models.names import GGUF_ENDING, Reference
from utils.errors import ConfigError

# With no quantisation named, the first of these that exists. Q4_K_M is also llama.cpp's and Ollama's choice.
PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q4_K_XL", "Q5_K_M", "Q6_K", "Q8_0")
# One file cut into pieces that must be joined again. Unlike shards, no engine reads these.
PART_ENDING = re.compile(r"(?<=\.gguf)[.-](?:part[-_.]?[a-z0-9]+|split-[a-z]+|\d{2,3})$", re.IGNORECASE)

_UNQUANTISED = ("F16", "BF16", "F32")
_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")
_WITHDRAWN = ("Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8")  # llama.cpp no longer loads these
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"(?:Q\dK[SML]|[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML]|P))*|BF16|FP?16|FP?32|(?:MX|NV)FP4)(?![A-Z0-9])",
    re.IGNORECASE,
)
# Words that tell how a model was packed, and not which model it is.
_PACKING = re.compile(r"(?<![a-z0-9])(?:i1|imat(?:rix)?|(?:no-?)?mtp|gguf)(?![a-z0-9])", re.IGNORECASE)

# Companions are loaded beside a model: mostly draft heads for speculative decoding.
_COMPANIONS = r"mtp|dflash\d*|eagle3|dspark\d*|draft(?:er|s)?|speculative|vocoder"
_COMPANION_PREFIX = re.compile(r"(?:mtp|dflash\d*|eagle3|dspark\d*|vocoder|tokenizer)[-_.]")
_COMPANION_FOLDER = re.compile(rf"(?:^|/)(?:{_COMPANIONS})(?:[-_](?:heads?|models?|gguf))?/", re.IGNORECASE)
# Whole models carry these words too, so they mark a companion only beside a file that has fewer marks.
_MTP_WORD = re.compile(r"(?<![a-z0-9])(?<!no-)(?:fast)?mtp(?![a-z0-9])", re.IGNORECASE)
_COMPANION_WORD = re.compile(
    rf"(?<![a-z0-9])(?:(?!mtp)(?:{_COMPANIONS})|eagle|assistant|vocab|lora|mtp[-_](?:head|only))(?![a-z0-9])",
    re.IGNORECASE,
)
_MAX_LISTED = 40


class _Identity(NamedTuple):
    """What tells a model's file from another's. The same model whole and split has one identity."""

    folders: tuple[str, ...]  # those above the file whose names are no part of its own
    family: str
    tags: tuple[str, ...]
    packing_words: int


def models_in(files: Iterable[str]) -> list[str]:
    """The GGUF files that hold a model or adapter: no projector, draft head or calibration data."""
    return sorted(file for file in _models(files) if GGUF_ENDING.search(file))


def has_gguf(files: Iterable[str]) -> bool:
    """Whether there is any GGUF file or part of one, loadable or not."""
    return any(GGUF_ENDING.search(PART_ENDING.sub("", file)) for file in files)


def quant_of(file: str) -> str:
    tags = _QUANT.findall(_stem(file))
    return _normal(tags[-1]) if tags else ""


def choose(ref: Reference, files: Collection[str]) -> list[str]:
    """Every shard of the one model that `ref` names, in order."""
    if ref.names_file or PART_ENDING.search(ref.inner):
        return _shards(ref, _named(ref, files), files)
    offered = _offered(ref.inner, files)
    models = [file for file in offered if GGUF_ENDING.search(file)]
    found = _matching(ref.quant, models) if ref.quant else _default(models, alone=models == offered)
    if not found and (_MTP_WORD.search(ref.quant) or _COMPANION_WORD.search(ref.quant)):
        found = _matching(ref.quant, _others(ref.inner, files))
    if not found:
        raise ref.refuse(_no_match(ref, files))
    return _shards(ref, _one_of(ref, found, files), files)


def variants(ref: Reference, files: Collection[str]) -> dict[str, list[str]]:
    """Each whole model on offer: what selects it after the repository's name -> its shards, in order.

    A `ref` that names a folder limits them to that folder; one that names a file does not.
    """
    folder = "" if ref.names_file else ref.inner
    all_models = models_in(_offered("", files))
    found: dict[str, list[str]] = {}
    for file in _offered(folder, files):
        tag = quant_of(file)
        if PART_ENDING.search(file) or tag in _WITHDRAWN or not _is_whole(file, files):
            continue
        shards = all_shards(file)
        matches = _matching(tag, all_models) if tag else []
        selected = None  # the file that this tag alone would select
        if matches:
            with contextlib.suppress(ConfigError):  # the tag is ambiguous
                selected = _one_of(ref, matches, files)
        is_same_model = selected and _identity(selected) == _identity(file)  # once whole, and once split
        if selected == file:
            found[f":{tag}"] = shards
        elif folder or not is_same_model:
            found[f"/{shards[0]}"] = shards
    return found


def projector(ref: Reference, model: str, files: Collection[str]) -> str | None:
    """The vision projector that belongs to `model`."""
    folder = posixpath.dirname(model)
    family = _family(model)

    def rank(file: str) -> tuple[bool, int, bool, int]:
        """Best is one beside the model, then the most like it by name, one above it, and F16."""
        own_folder = posixpath.dirname(file)
        is_above = f"{folder}/".startswith(f"{own_folder}/".lstrip("/"))
        likeness = len(_family(file)) if _family(file) in family else -1
        precision = (*_PROJECTORS, quant_of(file)).index(quant_of(file))
        return own_folder != folder, -likeness, not is_above, precision

    return min(_possible_projectors(ref, model, files), key=rank, default=None)


def _possible_projectors(ref: Reference, model: str, files: Collection[str]) -> list[str]:
    projectors = [file for file in sorted(files) if GGUF_ENDING.search(file) and _is_projector(file)]
    family = _family(model)
    named_alike = [file for file in projectors if _family(file) == family]
    if family and named_alike:
        return named_alike
    models = models_in(files)
    is_repository = not ref.folder or "/snapshots/" in ref.folder
    if is_repository:
        return [file for file in projectors if not _serves_another(file, model, models)]
    # People keep unrelated models in one folder, and another model's projector stops the engine.
    folder = posixpath.dirname(model)
    families_here = {_family(file) for file in models if posixpath.dirname(file) == folder}
    if len(families_here) != 1:
        return []
    return [file for file in projectors if not _family(file) and posixpath.dirname(file) in ("", folder)]


def _serves_another(projector: str, model: str, models: list[str]) -> bool:
    """Whether a projector is named after another model of the repository, or lies in its folder."""
    family = _family(projector)
    folder = posixpath.dirname(projector)
    if family not in _family(model) and family in map(_family, models):
        return True
    if not folder or model.startswith(f"{folder}/"):
        return False
    neighbours = [_identity(file) for file in models if file.startswith(f"{folder}/")]
    own = _identity(model)
    return bool(neighbours) and all((n.folders, n.family) != (own.folders, own.family) for n in neighbours)


# What a repository offers


def _models(files: Iterable[str]) -> list[str]:
    """Like `models_in`, with the parts of cut files."""
    marks = {}
    for file in files:
        name = posixpath.basename(PART_ENDING.sub("", file))
        if not GGUF_ENDING.search(name) or _is_projector(name) or _is_calibration(name):
            continue
        if not _COMPANION_PREFIX.match(name) and not _COMPANION_FOLDER.search(file):
            # A word such as "draft" is a stronger sign of a companion than "mtp" is.
            marks[file] = (bool(_COMPANION_WORD.search(name)), bool(_MTP_WORD.search(file)))
    fewest = min(marks.values(), default=None)
    return [file for file, own in marks.items() if own == fewest]


def _is_projector(file: str) -> bool:
    return bool(re.search(r"mmproj|(^|[._-])projector[._-]", posixpath.basename(file), re.IGNORECASE))


def _is_calibration(name: str) -> bool:
    """`m-imatrix.gguf` is an importance matrix, and `m-Q4_K_M-imatrix.gguf` a model made with one."""
    if name.lower().startswith("imatrix"):
        return True
    last_word = re.search(r"[._-]imat(rix)?([._-]?(v?\d+|data?))?$", _stem(name), re.IGNORECASE)
    return bool(last_word) and quant_of(name) in ("", *_UNQUANTISED)


def _offered(folder: str, files: Collection[str]) -> list[str]:
    """The first file of each model in `folder`. The user chose that folder, so it may be called `draft`."""
    prefix = f"{folder}/" if folder else ""
    below = _models(file.removeprefix(prefix) for file in files if file.startswith(prefix))
    return _firsts(prefix + file for file in below)


def _others(folder: str, files: Collection[str]) -> list[str]:
    """The first file of each GGUF in `folder` that was taken for a companion."""
    below = [
        file for file in files if GGUF_ENDING.search(file) and (not folder or file.startswith(f"{folder}/"))
    ]
    weights = [f for f in below if not _is_projector(f) and not _is_calibration(posixpath.basename(f))]
    return sorted({*_firsts(weights)} - {*_offered(folder, files)})


def _firsts(files: Iterable[str]) -> list[str]:
    """One file for each model: the first of its shards or parts."""
    firsts: dict[tuple[str, bool], str] = {}
    for file in sorted(files):
        first_shard = all_shards(PART_ENDING.sub("", file))[0]
        is_part = bool(PART_ENDING.search(file))
        firsts.setdefault((first_shard, is_part), file)
    return list(firsts.values())


# Choosing


def _named(ref: Reference, files: Collection[str]) -> str:
    if not PART_ENDING.search(ref.inner):
        if ref.inner in files:
            return ref.inner
        for file in files:
            if file.lower() == ref.inner.lower():
                return file
    whole = PART_ENDING.sub("", ref.inner)
    if any(PART_ENDING.sub("", file).lower() == whole.lower() for file in files if PART_ENDING.search(file)):
        problem = _in_parts(whole)
    else:
        problem = f"there is no file {ref.inner}."
    raise ref.refuse(f"{problem} Its GGUF files: {_listed(_firsts(models_in(files))) or 'none'}.")


def _matching(quant: str, models: list[str]) -> list[str]:
    tag = _normal(quant)
    piece = re.compile(rf"(?:^|[-./]){re.escape(quant)}(?:$|[-./])", re.IGNORECASE)
    return (
        [file for file in models if quant_of(file) == tag]
        or [file for file in models if quant_of(file) == f"UD-{tag}"]
        or [file for file in models if piece.search(_stem(file))]
    )


def _default(models: list[str], *, alone: bool) -> list[str]:
    """The files of the default quantisation; none if the user has to choose.

    `alone` says that the repository has no further models, stored in parts.
    """
    if alone and len({_stem(file) for file in models}) == 1:
        return models
    tags = {quant_of(file).removeprefix("UD-") for file in models} - {"", *_WITHDRAWN}
    quantised = tags - {*_UNQUANTISED}
    # Under 4 bits a model is visibly worse, so that is never chosen unasked.
    rest = [tag for tag in quantised if _bits(tag) >= 4]
    rest.sort(key=lambda tag: (_bits(tag), "I" in tag, tag))
    tag = next((tag for tag in (*PREFERRED, *rest, *_UNQUANTISED) if tag in tags), None)
    if not tag:
        return []
    found = _matching(tag, models)
    # Nor is an unquantised model so large that it is split, if the publisher offers smaller ones.
    if tag in _UNQUANTISED and quantised and all(len(all_shards(file)) > 1 for file in found):
        return []
    return found


def _one_of(ref: Reference, found: list[str], files: Collection[str]) -> str:
    """One file of several that hold the same model: whole and split, or packed in two ways."""
    known = {file: _identity(file) for file in found}
    nearest = min((identity.folders for identity in known.values()), key=len)
    rivals = {identity.folders for identity in known.values() if len(identity.folders) == len(nearest)}
    distinct_models = {(identity.family, identity.tags) for identity in known.values()}
    if len(rivals) == 1 and len(distinct_models) == 1:
        same = [file for file in found if known[file].folders == nearest]
        return min(same, key=lambda f: (not _is_whole(f, files), known[f].packing_words, len(f), f))
    raise ref.refuse(f"several files match. End the name with a slash and one of: {_listed(found)}.")


def _no_match(ref: Reference, files: Collection[str]) -> str:
    """Why no model was chosen, and what there is to choose from."""
    sentences = [_why_no_match(ref, files)]
    suffixes = variants(ref, files)
    for mark, word in ((":", "colon"), ("/", "slash")):
        choices = [suffix[1:] for suffix in suffixes if suffix[0] == mark]
        if choices:
            sentences.append(f"End the name with a {word} and one of: {_listed(choices)}.")
    companions = _others(ref.inner, files)
    if ref.quant:
        companions = _matching(ref.quant, companions)
    if companions and (ref.quant or not suffixes):
        sentences.append(
            f"Taken for a draft or another companion, and used only if named: {_listed(companions)}."
        )
    return " ".join(sentences)


def _why_no_match(ref: Reference, files: Collection[str]) -> str:
    offered = _offered(ref.inner, files)
    parts = [file for file in offered if PART_ENDING.search(file)]
    wanted_parts = _matching(ref.quant, parts) if ref.quant else parts
    if wanted_parts:
        return _in_parts(_listed(quant_of(file) or file for file in wanted_parts))
    if not models_in(offered) and not parts:
        return "none of its GGUF files is a model."
    if ref.quant:
        return f"it has no quantisation {ref.quant}."
    return "it has several quantisations."


def _in_parts(what: str) -> str:
    return f"it stores {what} in parts, which no engine loads until they are joined into a local file."


def _shards(ref: Reference, file: str, files: Collection[str]) -> list[str]:
    shards = all_shards(file)
    missing = [shard for shard in shards if shard not in files]
    if missing:
        shown = ", ".join(missing[:5]) + (" and more" if len(missing) > 5 else "")
        raise ref.refuse(f"the model is split into {len(shards)} shards, and these are missing: {shown}.")
    return shards


# Reading one file name


def all_shards(file: str) -> list[str]:
    ending = GGUF_ENDING.search(file)
    if not ending or not ending[2]:
        return [file]
    before = file[: ending.start(1)]
    after = file[ending.end(1) :]
    return [f"{before}{number:05}{after}" for number in range(1, int(ending[2]) + 1)] or [file]


def _is_whole(file: str, files: Collection[str]) -> bool:
    return all(shard in files for shard in all_shards(file))


def _stem(file: str) -> str:
    return GGUF_ENDING.sub("", PART_ENDING.sub("", file))


def _normal(tag: str) -> str:
    return re.sub(r"(?<=Q\d)K([SML])$", r"_K_\1", tag.upper()).replace("FP16", "F16").replace("FP32", "F32")


def _bits(tag: str) -> int:
    return int(next(filter(str.isdigit, tag)))


def _family(file: str) -> str:
    """What is left of a file name without the words that any model's files have."""
    name = _PACKING.sub("", _QUANT.sub("", posixpath.basename(_stem(file))))
    return re.sub(r"mmproj|projector|model|ggml|[\W_]", "", name.lower())


def _identity(file: str) -> _Identity:
    name = posixpath.basename(_stem(file))
    family = _family(file)
    folders = tuple(own for own in map(_family, file.split("/")[:-1]) if own not in family)
    tags = tuple(_normal(tag) for tag in _QUANT.findall(name))
    return _Identity(folders, family, tags, len(_PACKING.findall(name)))


def _listed(items: Iterable[str]) -> str:
    names = sorted(set(items))
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more
