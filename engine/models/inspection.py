"""Decides whether weights that lie on disk may be served, and asks the Hub where the disk cannot tell."""

import contextlib
import logging
import os
import re
from dataclasses import asdict
from pathlib import Path

from engine.models import integrity, store
from engine.models.header import is_whole
from engine.models.integrity import Verdict, Verifier
from engine.models.names import Reference
from engine.models.plan import make_plan
from engine.models.store import Snapshot
from utils.errors import ConfigError, HostError, StartupError
from utils.settings.environ import lenient_environment

log = logging.getLogger("stoker.models")

_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_IN_DOUBT = (Verdict.UNRECORDED, Verdict.UNCONFIRMED)
# An engine starts without such a file, and then answers differently: a projector, a template, a pooling mode.
_CHANGES_ANSWERS = (".gguf", ".json", ".jinja")


class Inspection:
    """Serves one search for one name. With a verifier that may not write, it never uses the network."""

    def __init__(self, ref: Reference, verifier: Verifier, token: str | None) -> None:
        self._ref = ref
        self._verifier = verifier
        self._token = token
        self._digests: dict[str, dict[str, str]] = {}  # by commit, then by file
        self._hub_failure = ""
        self.damaged: Path | None = None  # the first damaged file that was found
        self.commit = ""  # of the snapshot that has to be mended or completed

    def check_files(self, snapshot: Snapshot, files: list[str]) -> Verdict:
        """The worst verdict on a snapshot's files, which all exist."""
        if self._ref.folder:
            return self._check_local(snapshot.folder, files)
        verdicts = {file: self._check(snapshot, file) for file in files}
        doubtful = [file for file, verdict in verdicts.items() if verdict in _IN_DOUBT]
        if doubtful and self._verifier.may_write:
            verdicts |= self._ask_about(snapshot, doubtful)
        for file, verdict in verdicts.items():
            if verdict is Verdict.DAMAGED:
                self._note_damage(snapshot, snapshot.folder / file)
        found = set(verdicts.values())
        if Verdict.DAMAGED in found:
            return Verdict.DAMAGED
        return Verdict.INTACT if found <= {Verdict.INTACT} else Verdict.UNCONFIRMED

    def check_conversion(self, snapshot: Snapshot, path: Path) -> Verdict:
        verdict = self._verifier.check(path, untouched=self._is_as_downloaded(path))
        if verdict is Verdict.DAMAGED or not is_whole(path):
            self._note_damage(snapshot, path)
            return Verdict.DAMAGED
        return verdict

    def adopt(self, path: Path) -> None:
        """Take a file that cannot be verified as it is, so that later changes are noticed."""
        if self._verifier.may_write and self._verifier.check(path) is Verdict.UNRECORDED:
            self._verifier.adopt(path)

    def _note_damage(self, snapshot: Snapshot, path: Path) -> None:
        if self._verifier.may_write and path != self.damaged:
            log.warning("%s is damaged, and is not used.", path)
        self.damaged = self.damaged or path
        self.commit = self.commit or snapshot.commit

    def lacks_files(self, snapshot: Snapshot, *, gguf: bool) -> bool:
        """For a snapshot with no listing: whether the Hub has files that the model needs and it lacks."""
        saved = self._verifier.cache / "verified" / f"{snapshot.commit}.files.json"
        files = store.read_json(saved).get("files")
        if not files and self._verifier.may_write:
            files = list(self._hub_digests(snapshot))
            if files:
                with contextlib.suppress(OSError):
                    store.write_json(saved, {"files": files})
        if not files:
            return False
        needed = make_plan(self._ref, files, gguf=gguf).files
        missing = [file for file in needed if not os.path.isfile(snapshot.folder / file)]
        if not any(file.lower().endswith(_CHANGES_ANSWERS) for file in missing):
            return False
        self.commit = self.commit or snapshot.commit
        return True

    def _check(self, snapshot: Snapshot, file: str) -> Verdict:
        path = snapshot.folder / file
        if snapshot.has_wrong_size(file):
            return Verdict.DAMAGED
        if snapshot.is_stokers:
            return self._verifier.check(path, untouched=self._is_as_downloaded(path))
        # huggingface_hub links each file to a blob that is named by its digest.
        blob = Path(os.readlink(path)).name if path.is_symlink() else ""
        if _DIGEST.fullmatch(blob):
            return self._verifier.check(path, blob, untouched=_is_untouched_blob(path))
        return self._verifier.check(path, untouched=True)

    def _is_as_downloaded(self, path: Path) -> bool:
        """Judge by its time a file in a read-only cache, where no record can be saved to spare the next hash.

        Stoker checked the file and then moved it into its folder. It is newer than that folder only if
        something has written to it since.
        """
        home = self._verifier.read_only_home(path)
        # On a volume without locks, workers of an earlier release may have damaged it as they wrote.
        if home in (None, self._verifier.volume):
            return False
        return path.stat().st_mtime_ns <= path.parent.stat().st_mtime_ns

    def _check_local(self, folder: Path, files: list[str]) -> Verdict:
        """Only a path into a cache, as `stoker fetch` prints, is checked: other files have no record."""
        caches = (self._verifier.cache, self._verifier.volume, store.BAKED)
        if not any(cache and folder.is_relative_to(cache) for cache in caches):
            return Verdict.INTACT
        for file in files:
            if self._verifier.check(folder / file) is Verdict.DAMAGED:
                raise self._ref.refuse(
                    f"{folder / file} is damaged. To mend it, run `stoker fetch` with the model's own name."
                )
        return Verdict.INTACT

    def _ask_about(self, snapshot: Snapshot, files: list[str]) -> dict[str, Verdict]:
        digests = self._hub_digests(snapshot)
        verdicts = {}
        for file in files:
            path = snapshot.folder / file
            if file in digests:
                verdicts[file] = self._verifier.compare(path, digests[file])
            elif integrity.is_auditing():
                raise HostError(f"Cannot verify {path}: only the Hub has its digest. {self._hub_failure}")
            else:
                self.adopt(path)
        return verdicts

    def _hub_digests(self, snapshot: Snapshot) -> dict[str, str]:
        """Empty if the Hub cannot be asked."""
        commit = snapshot.commit
        if commit and commit not in self._digests:
            try:
                self._digests[commit] = self._ask_hub(commit)
            except StartupError as error:
                self._digests[commit] = {}
                self._hub_failure = error.message
                log.warning("%s could not be compared with the Hub. %s", snapshot.folder, error.message)
        return self._digests.get(commit, {})

    def _ask_hub(self, commit: str) -> dict[str, str]:
        if lenient_environment().get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true"):
            raise ConfigError("HF_HUB_OFFLINE is set.")
        from engine.models import task_runner

        request = {"reference": asdict(self._ref), "commit": commit, "token": self._token}
        return dict(task_runner.run("engine.models.hub:digests", f"verify {self._ref.repo}", **request))


def _is_untouched_blob(link: Path) -> bool:
    """A blob is complete before it is linked, so it is newer than its link only after a later write."""
    if link.is_relative_to(store.RUNPOD_CACHE):  # the host may move or link its files, which changes ctime
        filled_ns = max(link.lstat().st_mtime_ns, link.resolve().parent.stat().st_mtime_ns)
        return link.stat().st_mtime_ns <= filled_ns
    return link.stat().st_ctime_ns <= link.lstat().st_ctime_ns
