"""Puts a conversion into the cache, with its record. Runs in the child."""

import shutil
from pathlib import Path
from typing import Any

from engine.models import convert, store
from engine.models.integrity import Verdict, Verifier, digest_of
from engine.models.task import locked


def into_cache(reference: dict[str, Any], folder: str, target: str, cache: str, confirmed: bool) -> None:
    """`confirmed` says that the source is known to be intact.

    A conversion that has no record is verified by making it again. Other workers may have it open, so it is
    replaced only if it differs.
    """
    result = Path(target)
    verifier = Verifier(Path(cache))
    with locked(result.with_suffix(".lock"), f"convert {reference['name']}"):
        if result.is_file() and verifier.check(result) is Verdict.INTACT:
            return
        # The converter names the model after its file, so the draft differs only in its folder.
        made = result.with_name(f".{result.name}.new") / result.name
        shutil.rmtree(made.parent, ignore_errors=True)
        try:
            convert.convert(reference, folder, str(made))
            digest = digest_of(made)
            if not result.is_file() or digest_of(result) != digest:
                with store.atomic(result) as draft:
                    made.replace(draft)
            verifier.vouch(result, digest, confirmed=confirmed)
        finally:
            shutil.rmtree(made.parent, ignore_errors=True)
