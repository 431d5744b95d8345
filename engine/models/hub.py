"""Asks the Hub what a repository holds, and fetches the part that a name needs. Runs in the child."""

import contextlib
import dataclasses
import json
import posixpath
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from engine.models import store
from engine.models.download import Download, download
from engine.models.integrity import Verifier
from engine.models.names import FORMS, Reference, is_inside
from engine.models.plan import make_plan, weights_in
from engine.models.retries import is_from_cdn, retrying, status_of
from engine.models.store import atomic
from engine.models.task import locked
from engine.models.task_runner import log
from utils.errors import ConfigError, HostError, StartupError

DIGESTS_TIMEOUT_S = 5


class Listing:
    """The files of the commit that a name means. Build it inside `explained`."""

    def __init__(self, ref: Reference, token: str | None) -> None:
        self._repo = ref.repo
        self.commit, self.files = retrying(lambda: _list(ref, token), attempts=3)
        self.headers = build_hf_headers(token=token, library_name="stoker")

    def url(self, name: str) -> str:
        return hf_hub_url(self._repo, name, revision=self.commit)


@contextlib.contextmanager
def explained(ref: Reference, token: str | None) -> Iterator[None]:
    """Around calls to the Hub: their failures become start-up errors that name the cause."""
    if constants.HF_HUB_OFFLINE:
        raise ref.missing("no usable copy is on disk, and HF_HUB_OFFLINE forbids downloading it.")
    if token and not (token.isascii() and token.isprintable() and " " not in token):
        raise ConfigError("HF_TOKEN is not accepted: it holds a space or a character that no token has.")
    get_session().timeout = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise _explain(ref, error, token) from None


def digests(reference: dict[str, Any], commit: str, token: str | None) -> dict[str, str]:
    """Each file's digest at a commit. It asks once and briefly, since the start can go on without them."""
    ref = Reference(**reference)
    with explained(ref, token):
        get_session().timeout = DIGESTS_TIMEOUT_S
        return {name: _digest(file) for name, file in _tree(ref, commit, token).items()}


def fetch(reference: dict[str, Any], cache: str, gguf: bool, token: str | None, commit: str) -> str:
    """Download what `reference` needs into the cache, and return the snapshot's folder.

    `commit` is set to mend a damaged copy: it gets the same weights again, even if its branch has moved on.
    """
    ref = Reference(**reference)
    with explained(ref, token):
        try:
            listing = Listing(dataclasses.replace(ref, revision=commit or ref.revision), token)
        except errors.RevisionNotFoundError:
            if not commit:
                raise
            log.warning("The Hub no longer has commit %.7s of %s.", commit, ref.repo)
            listing = Listing(ref, token)
        return str(_fetch(ref, Path(cache), gguf, listing, is_mending=listing.commit == commit))


def _fetch(ref: Reference, cache: Path, gguf: bool, remote: Listing, *, is_mending: bool) -> Path:
    repo = store.repo_folder(cache, ref.repo)
    commit = remote.commit
    listing = remote.files
    plan = make_plan(ref, listing, gguf=gguf)
    snapshot = repo / "snapshots" / commit

    def get(names: list[str]) -> None:
        wanted = []
        for name in names:
            file = listing[name]
            digest = file.lfs.sha256 if file.lfs else None
            wanted.append(Download(remote.url(name), snapshot / name, file.size, digest, file.blob_id))
        download(wanted, repo / "partial" / commit, remote.headers, ref.repo, Verifier(cache))

    with locked(repo / "download.lock", f"download {ref.repo}"):
        started = time.monotonic()
        # This comes first, so that a snapshot with files still to come is never taken for a whole one.
        with atomic(store.listing_path(snapshot)) as draft:
            draft.write_text(json.dumps({"files": {name: file.size for name, file in listing.items()}}))
        if plan.kind == "convert":
            from engine.models.convert import examine

            # Refuse an unknown architecture before fetching gigabytes of it.
            heavy = weights_in([posixpath.basename(name) for name in plan.files])
            get([name for name in plan.files if posixpath.basename(name) not in heavy])
            examine(ref, snapshot / ref.inner, heavy)
        get(plan.files)
        known = store.commits(repo, ref.revision)
        if ref.revision != commit and not (is_mending and commit in known):
            with atomic(store.ref_path(repo, ref.revision)) as draft:
                draft.write_text("\n".join(dict.fromkeys([commit, *known])))
        log.info("Fetched %s at commit %.7s in %.1f s", ref.repo, commit, time.monotonic() - started)
    return snapshot


def _list(ref: Reference, token: str | None) -> tuple[str, dict[str, RepoFile]]:
    api = HfApi(token=token, library_name="stoker")
    commit = api.model_info(ref.repo, revision=ref.revision or None, timeout=30).sha or ""
    if not store.COMMIT.fullmatch(commit):
        raise ValueError("its answer names no commit")
    return commit, _tree(ref, commit, token)


def _tree(ref: Reference, commit: str, token: str | None) -> dict[str, RepoFile]:
    tree = HfApi(token=token, library_name="stoker").list_repo_tree(ref.repo, revision=commit, recursive=True)
    return {file.path: file for file in tree if isinstance(file, RepoFile) and is_inside(file.path)}


def _digest(file: RepoFile) -> str:
    return file.lfs.sha256 if file.lfs else file.blob_id


def _explain(ref: Reference, error: Exception, token: str | None) -> StartupError:
    status = status_of(error)
    access = "HF_TOKEN is wrong or has no access to it" if token else "HF_TOKEN is not set"
    if isinstance(error, errors.GatedRepoError):
        return ref.refuse(
            f"the repository is gated, and {access}. Accept its terms on the Hub with that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        where = "the name" if ref.revision and ref.revision in ref.name else "MODEL_REVISION"
        return ref.missing(f"it has no branch, tag or commit {ref.revision or 'main'!r}. Check {where}.")
    if isinstance(error, errors.EntryNotFoundError):
        return HostError(f"Cannot download {ref.repo}: the Hub lists a file that it does not serve.")
    if isinstance(error, errors.HFValidationError):
        return ref.missing(f"it is not a model name. Use {FORMS}.")
    if status in (401, 403, 404) and not (status == 403 and is_from_cdn(error)):
        return ref.missing(
            f"the Hub has no repository {ref.repo}, or it is private and {access} (HTTP {status}). "
            f"Accepted forms: {FORMS}."
        )
    # A library's message may hold a signed link, so only its kind and the start of it are shown.
    cause = f"HTTP {status}" if status else f"{type(error).__name__}: {str(error).partition('?')[0][:200]}"
    host = constants.ENDPOINT.rpartition("@")[2]
    return HostError(
        f"Cannot download {ref.repo} from {host} ({cause}). Check the network and HF_ENDPOINT; "
        "the next start resumes the download."
    )
