"""Describes a model that is not on disk, from the start of its files. Runs in the child."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import get_session

from engine.models import header, hub, model_info, quants, safetensors
from engine.models.download import CONNECTIONS
from engine.models.model_info import ModelInfo
from engine.models.names import Reference
from engine.models.plan import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Plan, is_peft_only, make_plan, weights_in
from engine.models.retries import is_ranged, retrying
from utils.errors import StartupError

MAX_HEADER_BYTES = 48_000_000
_FIRST_READ_BYTES = 1 << 18  # all that a shard after the first needs
_READ_BYTES = 1 << 22


def of_hub(
    reference: dict[str, Any], gguf: bool, token: str | None, stub: str | None, must_reach_hub: bool = False
) -> dict[str, Any]:
    """`stub` is where to save a GGUF's header. A failure of the Hub is put in `unread`, or else raised."""
    ref = Reference(**reference)

    def unread(error: StartupError) -> dict[str, Any]:
        if must_reach_hub:
            raise error
        return dataclasses.asdict(ModelInfo(unread=error.message))

    try:
        with hub.explained(ref, token):
            listing = hub.Listing(ref, token)
    except StartupError as error:
        return unread(error)
    sizes = {name: file.size for name, file in listing.files.items()}
    plan = make_plan(ref, sizes, gguf=gguf)
    try:
        with hub.explained(ref, token):
            if plan.kind == "gguf":
                return dataclasses.asdict(_of_gguf(ref, listing, plan, sizes, stub))
            paths = {path.removeprefix(f"{ref.inner}/"): path for path in plan.files}
            weights = {name: sizes[paths[name]] for name in weights_in(paths)}
            if is_peft_only(paths):
                return dataclasses.asdict(_of_peft(listing, paths, weights))
            small = {}
            for name, path in paths.items():
                if name == "config.json" or (plan.kind == "convert" and name not in weights):
                    small[name] = _read_range(listing.url(path), listing.headers, 0, sizes[path])
    except StartupError as error:
        return unread(error)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in small.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        if plan.kind == "convert":
            return of_conversion(reference, folder, weights)
        return dataclasses.asdict(dataclasses.replace(model_info.of_disk(Path(folder)), tensors=weights))


def _of_peft(listing: hub.Listing, paths: dict[str, str], weights: dict[str, int]) -> ModelInfo:
    """`paths` says where each of the folder's files lies in the repository."""

    def read(name: str, first: int, end: int) -> bytes:
        return _read_range(listing.url(paths[name]), listing.headers, first, end)

    config = read(ADAPTER_CONFIG, 0, listing.files[paths[ADAPTER_CONFIG]].size)
    entries = {}
    try:
        if ADAPTER_WEIGHTS in weights:
            between = functools.partial(read, ADAPTER_WEIGHTS)
            entries = safetensors.parse(ADAPTER_WEIGHTS, weights[ADAPTER_WEIGHTS], between)
        return model_info.of_peft(config, weights, entries)
    except ValueError as error:
        return model_info.of_broken_peft(error)


def _of_gguf(
    ref: Reference, listing: hub.Listing, plan: Plan, sizes: dict[str, int], stub: str | None
) -> ModelInfo:
    shards = {listing.url(name): sizes[name] for name in plan.files if name != plan.projector}
    projector_bytes = sizes[plan.projector] if plan.projector else 0
    info = of_urls(shards, listing.headers, projector_bytes, stub)
    for ending, files in quants.variants(ref, sizes).items():
        info.others[ending] = sum(sizes[file] for file in files)
    return info


def of_conversion(reference: dict[str, Any], folder: str, weights: dict[str, int]) -> dict[str, Any]:
    """What a conversion would give. Raises ConfigError if there can be none."""
    from engine.models import convert

    return dataclasses.asdict(convert.predict(Reference(**reference), Path(folder), weights))


def of_urls(
    shards: Mapping[str, int], headers: dict[str, str], projector_bytes: int, stub: str | None
) -> ModelInfo:
    """`shards` gives the size of each file of one GGUF model, in order."""
    try:
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            read = list(pool.map(lambda url: _header(url, shards[url], headers), shards))
    except ValueError as error:
        return ModelInfo(unread=f"The model's header cannot be read ({str(error) or 'it is cut short'}).")
    if stub:
        start, first = read[0]
        first.types = {kind for _, shard in read for kind in shard.types}
        Path(stub).write_bytes(header.without_tensors(start, first))
    return model_info.of_headers((shard for _, shard in read), projector_bytes)


def _header(url: str, size: int, headers: dict[str, str]) -> tuple[bytes, header.Header]:
    """Read more and more of a file's beginning, until it holds the whole header. Returns both."""
    start = b""
    most = min(size, MAX_HEADER_BYTES)
    while True:
        more = max(_READ_BYTES, len(start) // 2) if start else _FIRST_READ_BYTES
        start += _read_range(url, headers, len(start), min(len(start) + more, most))
        try:
            return start, header.parse(start, size)
        except header.CutShort:
            if len(start) >= most:
                raise


def _read_range(url: str, headers: dict[str, str], first: int, end: int) -> bytes:
    """A file's bytes from `first` up to `end`. If the server ignores the range, reading stops at `end`."""

    def read() -> bytes:
        ranged = {**headers, "Accept-Encoding": "identity", "Range": f"bytes={first}-{end - 1}"}
        with get_session().stream("GET", url, headers=ranged, follow_redirects=True) as response:
            offset = first if is_ranged(response, first) else 0
            content = bytearray()
            for block in response.iter_bytes():
                content += block
                if offset + len(content) >= end:
                    return bytes(content[first - offset : end - offset])
        raise ValueError("the file is shorter than listed")

    return retrying(read, attempts=3) if first < end else b""
