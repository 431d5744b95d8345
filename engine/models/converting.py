"""Puts a conversion into the cache, with its record. Runs in the child."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.models import convert, store
from engine.models.adapters.config import Unusable
from engine.models.adapters.matching import Pair
from engine.models.convert import lora
from engine.models.integrity import Verdict, Verifier, digest_of
from engine.models.names import Reference
from engine.models.task import locked
from engine.models.task_runner import log


def into_cache(reference: dict[str, Any], folder: str, target: str, cache: str, confirmed: bool) -> None:
    """`confirmed` says that the source is known to be intact."""

    def write(path: Path) -> None:
        convert.convert(reference, folder, str(path))

    _keep(reference["name"], write, Path(target), Verifier(Path(cache)), confirmed)


def adapter_into_cache(
    reference: dict[str, Any], folder: str, architecture: str, pairs: list[list[Any]], target: str, cache: str
) -> None:
    ref = Reference(**reference)

    def write(path: Path) -> None:
        log.info("Converting the adapter %s to GGUF, once", ref.name)
        try:
            lora.write(Path(folder), architecture, [Pair(*pair) for pair in pairs], path)
        except Unusable as error:
            raise ref.refuse(str(error)) from None
        except (ValueError, KeyError) as error:
            raise ref.refuse(f"its files are damaged or incomplete ({error}).") from None

    _keep(ref.name, write, Path(target), Verifier(Path(cache)), confirmed=True)


def _keep(
    name: str, write: Callable[[Path], None], result: Path, verifier: Verifier, confirmed: bool
) -> None:
    """A conversion that has no record is verified by making it again.

    Other workers may have it open, so it is replaced only if it differs.
    """
    with locked(result.with_suffix(".lock"), f"convert {name}"):
        if result.is_file() and verifier.check(result) is Verdict.INTACT:
            return
        # The converter names the model after its file, so the draft differs only in its folder.
        made = result.with_name(f".{result.name}.new") / result.name
        shutil.rmtree(made.parent, ignore_errors=True)
        try:
            write(made)
            digest = digest_of(made)
            if not result.is_file() or digest_of(result) != digest:
                with store.atomic(result) as draft:
                    made.replace(draft)
            verifier.vouch(result, digest, confirmed=confirmed)
        finally:
            shutil.rmtree(made.parent, ignore_errors=True)
