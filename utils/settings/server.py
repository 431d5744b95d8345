"""Where a server listens, and who may call it."""

import re

from pydantic import field_validator

from utils import logs
from utils.settings.environ import Flag, SettingsGroup, setting

Keys = dict[str, str | None]  # each key, with its caller's name

_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)


class ServerSettings(SettingsGroup):
    """Listening"""

    api_key: str | None = setting(
        None, "The key that callers of `stoker serve` and `stoker dev` must send.", repr=False
    )
    api_keys: str | None = setting(
        None,
        "More keys, as `name=key`, comma-separated. The [name](http.md#keys) is in each job's record, "
        "its log line and the token metrics.",
        repr=False,
    )
    allow_no_key: Flag = setting(False, "Allow listening beyond loopback with no `API_KEY` or `API_KEYS`.")
    host: str | None = setting(
        None, "The address to listen on, also on Vast.", "loopback; every interface on a platform"
    )
    port: int = setting(8000, "The port to listen on.", ge=0, le=65535)

    @property
    def keys(self) -> Keys:
        """API_KEY has no name, unless API_KEYS lists it too."""
        keys: Keys = {self.api_key: None} if self.api_key else {}
        return keys | {key: name for name, key in logs.named_keys(self.api_keys or "")}

    @field_validator("api_keys")
    @classmethod
    def _pairs(cls, text: str | None) -> str | None:
        """A refusal quotes no part of an item, since what looks like a name may be a key."""
        if text is None:
            return None
        names: dict[str, str] = {}
        for position, (name, key) in enumerate(logs.named_keys(text), 1):
            if not name or not key.strip("="):  # a key alone, perhaps with base64's padding
                raise ValueError(f"item {position} must be name=key")
            if not _NAME.fullmatch(name):
                raise ValueError(f"the name in item {position} must be up to 64 letters, digits or _ . @ -")
            if re.search(r"[\s'\"]", key):
                raise ValueError(
                    f"the key in item {position} holds a space or a quote. Put commas between items"
                )
            if key == logs.MASK:
                raise ValueError(f"item {position} holds {logs.MASK}, which only hides a key")
            if names.setdefault(key, name) != name:
                raise ValueError(f"item {position} has the key of another name")
        if not names:
            raise ValueError("it must list name=key pairs")
        if names.keys() & names.values():
            raise ValueError("a name is also a key, and names are logged")
        return text
