"""Every group of settings, in the order in which `stoker check` and the reference page show them."""

from stoker.platforms.http.settings import HttpSettings
from stoker.platforms.vast.settings import VastSettings
from utils.settings import ServerSettings, Settings
from utils.settings.environ import SettingsGroup

GROUPS: tuple[type[SettingsGroup], ...] = (Settings, ServerSettings, HttpSettings, VastSettings)
VARIABLES = frozenset(name.upper() for group in GROUPS for name in group.model_fields)
