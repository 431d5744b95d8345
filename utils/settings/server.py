"""Where a server listens, and who may call it."""

from utils.settings.environ import Flag, SettingsGroup, setting


class ServerSettings(SettingsGroup):
    """Listening"""

    api_key: str | None = setting(
        None, "The key that callers of `stoker serve` and `stoker dev` must send.", repr=False
    )
    allow_no_key: Flag = setting(False, "Allow listening beyond loopback with no `API_KEY`.")
    host: str | None = setting(
        None, "The address to listen on, also on Vast.", "loopback; every interface on a platform"
    )
    port: int = setting(8000, "The port to listen on.", ge=0, le=65535)
