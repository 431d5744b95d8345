"""Which of this machine's variables an endpoint gets."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from urllib.parse import urlsplit

from engine import backends
from engine.backends.ollama import store as ollama_store
from engine.backends.vllm import variables as vllm_variables
from engine.loading.sources import Sources
from engine.models import names
from engine.roles import roles
from stoker.all_settings import VARIABLES
from stoker.check.findings import misspelt
from stoker.deploy import secrets
from stoker.deploy.screen import flags_in
from stoker.platforms.http.settings import HttpSettings
from stoker.project.shape import Shape
from utils.errors import ConfigError
from utils.settings import VOLUME, Settings, environ, project_file, shell

KEY = "RUNPOD_API_KEY"
INIT_TIMEOUT = "RUNPOD_INIT_TIMEOUT"
MODELS = ("MODEL_NAME", "EMBEDDING_MODEL", "RERANK_MODEL")
# These describe this machine. So do addresses, ports and API_KEY.
_LOCAL = {"stoker_cache", "gpu_memory_gb", "engine_command", "engine_url", "hf_token", "private_media_hosts"}
_OF_A_LOAD_BALANCER = {name.upper() for name in HttpSettings.model_fields} - {"ENDPOINT_TYPE", "PORT_HEALTH"}
_HUB_TOKEN = re.compile(r"""(--hf[-_]token|-hft|HF_TOKEN|HUB_TOKEN)[\s=]+["']?[^\s$"']""")


def written(env: Mapping[str, str], file: Shape) -> dict[str, str]:
    """The worker's settings as the user wrote them, and every other variable in stoker.toml."""
    settings = Settings.load(env)
    own = project_file.read().variables.keys() - VARIABLES
    wanted = {*_workers_variables(settings, env), *own, *_OF_A_LOAD_BALANCER, INIT_TIMEOUT}
    sent = {name: env[name] for name in sorted(wanted) if name in env}
    return sent | ({"HF_TOKEN": secrets.placeholder(file.hf_secret)} if file.hf_secret else {})


def by_flag(
    env: Mapping[str, str], names: Iterable[str], hf_secret: str | None, *, send_hf_token: bool
) -> dict[str, str]:
    """The variables that flags send. It also refuses a secret in any variable that would be sent."""
    sent = {}
    for name in names:
        if name not in env:
            shown = name.partition("=")[0]  # what follows may be a secret
            raise ConfigError(f"--env takes the name of a variable that is set, and {shown} is not.")
        sent[name] = env[name]
    hub_token = Settings.load(env).hf_token
    for name, value in (written(env, Shape()) | sent).items():
        if env[KEY] in value:
            raise ConfigError(f"{name} holds your RunPod key, which no worker needs: it is never sent.")
        if (_HUB_TOKEN.search(value) or (hub_token and hub_token in value)) and not send_hf_token:
            raise ConfigError(f"{name} holds a Hub token, which is sent only with --send-hf-token.")
    if hf_secret:
        sent["HF_TOKEN"] = secrets.placeholder(hf_secret)
    elif send_hf_token:
        if not hub_token:
            raise ConfigError("--send-hf-token has nothing to send: set HF_TOKEN.")
        sent["HF_TOKEN"] = hub_token
    return sent


def _workers_variables(settings: Settings, env: Mapping[str, str]) -> set[str]:
    """The variables behind the settings that are set, without those that are for this machine."""
    fields = settings.model_fields_set - _LOCAL
    for name in settings.model_fields_set:
        if name.endswith("_url") and (name in _LOCAL or _is_nearby(getattr(settings, name))):
            fields -= {name, name.replace("_url", "_api_key")}  # a key goes only where its server's URL does
    borrowed = Settings.borrowed(env)
    variables = {borrowed[name][0] if name in borrowed else name.upper() for name in fields}
    if "LLAMA_CACHED_MODEL" in variables:  # the two together name the model
        variables.add("LLAMA_CACHED_GGUF_PATH")
    return variables


def check_models(sent: Mapping[str, str]) -> None:
    """The worker must have a model, and be able to fetch each one."""
    models = [] if "ENGINE_URL" in sent else model_names(Settings.load(sent))
    if not models:
        raise ConfigError(
            "The worker would run no model of its own. Name a MODEL, or set `model` in stoker.toml."
        )
    for name in models:
        place = None if is_on_volume(name) else _local_place(name)
        if place:
            raise ConfigError(
                f"{name!r} is {place}, which RunPod's workers cannot read. "
                f"Upload it to the Hub and name its repository, or to a volume and name {VOLUME}/FILE."
            )
    for folder in Sources(Settings.load(sent).lora_sources).folders:
        if not folder.is_relative_to(VOLUME):
            raise ConfigError(
                f"LORA_SOURCES names {folder}, a folder on this machine, which RunPod's workers cannot read. "
                f"Upload its adapters to the Hub and name their owner, or to {VOLUME}/FOLDER on a volume."
            )


def is_on_volume(model: str) -> bool:
    return model.startswith(f"{VOLUME}/")


def first_model(env: Mapping[str, str]) -> str | None:
    """The model that the endpoint is named after. Another worker's variables may name it."""
    borrowed = Settings.borrowed(env)
    if "model_name" in borrowed:
        _, model = borrowed["model_name"]
        return str(model)
    return next(filter(None, map(env.get, MODELS)), None)


def model_names(settings: Settings) -> list[str]:
    """Those that the worker fetches, with adapters and BASE_MODEL."""
    named = (role.settings.model_name for role in roles(settings) if not role.settings.engine_url)
    return [*filter(None, [*named, settings.base_model]), *names.adapter_sources(settings).values()]


def _held_back(env: Mapping[str, str], sent: Mapping[str, str]) -> list[str]:
    """The variables that seem meant for a worker, and are not sent."""
    meant = {*VARIABLES, *environ.dotenv()}
    meant.add("HF_ENDPOINT")  # the plan reads headers there
    meant.update(re.findall(r"\$\{?(\w+)", " ".join(sent.values())))
    settings = Settings.load(sent)
    if settings.engine == "vllm":
        meant |= vllm_variables.known_names()
    prefixes = backends.configured(settings).variable_prefixes
    others = env.keys() - {KEY, *sent, *shell.variables(sent.get("ENGINE_ARGS", ""))}
    return sorted(name for name in others if name in meant or name.startswith(prefixes))


def warnings(env: Mapping[str, str], sent: Mapping[str, str], travelling: Collection[str]) -> Iterator[str]:
    yield from misspelt(env)
    token = Settings.load(env).hf_token
    if token and sent.get("HF_TOKEN", token) != token and not sent["HF_TOKEN"].startswith("{{"):
        yield "The endpoint keeps its HF_TOKEN, which differs from yours. --send-hf-token replaces it."
    kept = _held_back(env, sent)
    if kept:
        also = ", and --send-hf-token the token" if "HF_TOKEN" in kept else ""
        yield f"Set here, and not sent: {', '.join(kept)}. --env NAME sends one{also}."
    for name, value in sent.items():
        for path in (word.rpartition("=")[2] for word in flags_in(name, value)):
            is_here = os.path.isfile(path) or ("/" in path and os.path.isdir(path))
            if is_here and os.path.normpath(path) not in travelling:
                yield f"{name} names {path}, which is on this machine and does not travel."


def _local_place(model: str) -> str | None:
    if _is_path(model):
        return "a path on this machine"
    in_registry = ollama_store.full_name(model)
    return "in a registry on this network" if in_registry and _is_nearby(f"//{in_registry}") else None


def _is_path(name: str) -> bool:
    with contextlib.suppress(ConfigError):
        return bool(names.parse(name).folder)
    return name.startswith(("/", ".", "~"))


def _is_nearby(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        return not ipaddress.ip_address(host).is_global
    return "." not in host or host.endswith((".local", ".localhost", ".lan", ".docker.internal"))
