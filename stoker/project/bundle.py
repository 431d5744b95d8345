"""A project, and Stoker itself, as variables that a container's entry point unpacks and starts."""

import base64
import gzip
import hashlib
import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker.project import files, packages
from stoker.project.handler import DEFAULT_FILE, STOKERS_PACKAGES, is_checkout
from utils.errors import ConfigError

ROOT = "/opt/stoker"
PREFIX = "STOKER_FILES_"  # of the variables that carry the parts
# Linux allows 2 MiB for all of a program's variables, and Stoker's code takes a third of that.
MOST_PACKED_BYTES = 700_000
MOST_BYTES = 20_000_000  # before packing
SOURCE = Path(__file__).parents[2]  # holds Stoker's packages

_PART_CHARS = 96_000  # Linux allows 128 KiB for one variable, and RunPod 100 KiB for some requests
_NOT_ON_A_WORKER = ("stoker/check/", "stoker/commands/", "stoker/deploy/", "stoker/devqueue/")
# A secret that is missing leaves its placeholder, which is not base64. gzip's own check covers the rest.
_UNPACK = (
    "mkdir -p {root} && cd {root} && printf %s {values} | base64 -d | tar -xzi && unset {names} || "
    '{{ echo "Stoker cannot start: its files did not arrive whole. Deploy it again." >&2; exit 1; }}; '
    'exec sh {root}/start.sh "$@"'
)

Archive = dict[str, Path | bytes]  # by the path under ROOT


@dataclass
class Bundle:
    travelling: dict[str, int]  # the project's files, with their sizes
    in_image: list[str]  # the rest of them, which the image must hold as they are here
    packages: list[str]  # installed beside Stoker's own
    parts: list[str]
    command: list[str]  # the arguments of start.sh

    @property
    def has_handler(self) -> bool:
        return DEFAULT_FILE in (*self.travelling, *self.in_image)

    @property
    def variables(self) -> dict[str, str]:
        return {f"{PREFIX}{number}": part for number, part in enumerate(self.parts, 1)}

    @property
    def entrypoint(self) -> list[str]:
        names = self.variables
        values = " ".join(f'"${name}"' for name in names)
        return ["/bin/sh", "-c", _UNPACK.format(root=ROOT, values=values, names=" ".join(names)), "stoker"]


def for_engine_image(folder: Path, image: str) -> Bundle:
    """Everything travels, and the container installs it."""
    names = files.listed(folder)
    too_large = _too_large(folder, names)
    if too_large:
        raise ConfigError(
            f"The project is over the limit of {MOST_PACKED_BYTES:,} bytes compressed, or {MOST_BYTES:,} "
            f"before that. It would fit without {_some(too_large)}. List such files in .gitignore and read "
            "them from a volume, or put them in an image: see `stoker image --help`."
        )
    modules = packages.imports_in(folder, names)
    own = packages.own_requirements(folder, names)
    added = packages.left_out_of_a_worker(modules, own)
    code = _stokers_code(with_clients=packages.uses_the_clients(modules))
    project = _project(folder, names)
    project["packages.txt"] = _lines([*added, *([f"-r app/{files.REQUIREMENTS}"] if own else [])])

    # An installation is reused for as long as all that went into it is the same.
    names_files = any(line.startswith(("-", ".", "/")) or "file:" in line for line in own)
    recipe = [code["start.sh"], code["worker-requirements.txt"], _lines([image, *added, *own])]
    installation = _digest([*recipe, *(project.values() if names_files else ())])[:16]
    # Two archives, so that an edit of the project leaves the parts of Stoker's code as they are.
    parts = [*_parts(code), *_parts(project)]
    return Bundle(_sizes(folder, names), [], [*added, *own], parts, ["install", installation])


def for_stoker_image(folder: Path) -> Bundle | None:
    """The project's files take the place of the image's. Those that cannot travel are only compared."""
    names = files.listed(folder)
    if not names:
        return None
    packages.imports_in(folder, [name for name in names if name == DEFAULT_FILE])
    # A checkout is what the image was built from. If it differs, either may be the one that is meant.
    in_image = names if is_checkout(folder) else _too_large(folder, names)
    travelling = [name for name in names if name not in in_image]
    own = packages.own_requirements(folder, travelling)
    archive = _project(folder, travelling)
    archive["start.sh"] = packages.CONTAINER / "start.sh"
    archive["expected.sha256"] = _lines(f"{_digest([folder / name])}  {name}" for name in in_image)
    archive["packages.txt"] = _lines([f"-r app/{files.REQUIREMENTS}"] if own else [])
    return Bundle(_sizes(folder, travelling), in_image, own, _parts(archive), ["installed"])


def source_files() -> Iterator[str]:
    """Stoker's modules, by their paths under SOURCE."""
    for package in STOKERS_PACKAGES:
        for path in (SOURCE / package).rglob("*.py"):
            yield path.relative_to(SOURCE).as_posix()


def _stokers_code(*, with_clients: bool) -> Archive:
    left_out = _NOT_ON_A_WORKER if with_clients else (*_NOT_ON_A_WORKER, "stoker/clients/")
    names = [name for name in (*source_files(), DEFAULT_FILE) if not name.startswith(left_out)]
    archive: Archive = {f"code/{name}": SOURCE / name for name in names}
    return archive | {name: packages.CONTAINER / name for name in ("start.sh", "worker-requirements.txt")}


def _project(folder: Path, names: Iterable[str]) -> Archive:
    return {f"app/{name}": folder / name for name in names}


def _sizes(folder: Path, names: Iterable[str]) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in names}


def _too_large(folder: Path, names: list[str]) -> list[str]:
    """The largest files, as many as must stay behind for the others to travel."""
    sizes = _sizes(folder, names)
    if sum(sizes.values()) <= MOST_BYTES and len(_packed(_project(folder, names))) <= MOST_PACKED_BYTES:
        return []
    smallest_first = sorted(names, key=sizes.__getitem__)
    total = packed = 0
    for count, name in enumerate(smallest_first):
        total += sizes[name]
        if total <= MOST_BYTES:  # packed alone a file takes more than among others, so this is safe
            packed += len(_packed(_project(folder, [name])))
        if total > MOST_BYTES or packed > MOST_PACKED_BYTES:
            return smallest_first[count:][::-1]
    return smallest_first[-1:]


def _parts(archive: Archive) -> list[str]:
    encoded = base64.b64encode(_packed(archive)).decode()
    return [encoded[start : start + _PART_CHARS] for start in range(0, len(encoded), _PART_CHARS)]


def _packed(archive: Archive) -> bytes:
    """The same files give the same bytes: it holds none of their times or owners."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, source in sorted(archive.items()):
            content = source if isinstance(source, bytes) else source.read_bytes()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.mtime = 1_000_000_000  # tar warns of a time of 0
            member.mode = 0o755 if isinstance(source, Path) and os.access(source, os.X_OK) else 0o644
            tar.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)


def _digest(sources: Iterable[Path | bytes]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
