"""Finds the volume that an endpoint should mount, or plans a new one."""

import functools

from stoker.deploy.api import Api, Json
from utils.errors import ConfigError

_LEAST_GB = 10
_NEW_ID = "(a new volume)"


class Volumes:
    def __init__(self, api: Api, data_center: str | None, size_gb: int) -> None:
        """The last two are for a volume that does not exist yet."""
        self._listed = functools.cache(api.volumes)
        self._data_center = data_center
        self._size_gb = max(size_gb, _LEAST_GB)
        self.to_create: Json | None = None

    def mounts_for(self, name: str | None) -> Json | None:
        if name is None:
            return None
        for kind in ("network", "global"):
            ids = [one["id"] for one in self._listed(kind) if name in (one["id"], one.get("name"))]
            if len(ids) > 1:
                raise ConfigError(f"Several volumes are named {name}. Give --volume one of {', '.join(ids)}.")
            if ids:
                return {"network": [], "global": [], kind: ids}
        if not self._data_center:
            known = [str(one.get("name")) for kind in ("network", "global") for one in self._listed(kind)]
            raise ConfigError(
                f"There is no volume named {name}; this account has {', '.join(known) or 'none'}. "
                "To create it, add --data-center, such as EU-RO-1."
            )
        self.to_create = {"name": name, "size": self._size_gb, "dataCenter": self._data_center}
        return {"network": [_NEW_ID], "global": []}

    def data_centers(self, mounts: Json | None) -> list[str]:
        """A network volume ties its workers to the place where it is."""
        if self.to_create:
            return [self.to_create["dataCenter"]]
        if not (mounts and mounts["network"]):
            return []
        return [one["dataCenter"] for one in self._listed("network") if one["id"] in mounts["network"]]
