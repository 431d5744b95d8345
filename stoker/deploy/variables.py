"""Which of this machine's variables an endpoint gets."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from engine import backends
from engine.backends.ollama import store as ollama_store
from engine.backends.vllm import variables as vllm_variables
from engine.launch import adapter_sources
from engine.models import names
from engine.roles import roles
from stoker.all_settings import GROUPS
from stoker.check.findings import misspelt
from stoker.deploy.options import Options
from stoker.deploy.screen import flags_in
from stoker.platforms.http.settings import EndpointSettings
from utils.errors import ConfigError
from utils.settings import Settings, environ, shell

KEY = "RUNPOD_API_KEY"
INIT_TIMEOUT = "RUNPOD_INIT_TIMEOUT"
# These describe this machine. So do the other groups of settings, which are for servers that listen.
_LOCAL = {"stoker_cache", "gpu_memory_gb", "engine_command", "engine_url", "hf_token", "private_media_hosts"}
_HUB_TOKEN = re.compile(r"""(--hf[-_]token|-hft|HF_TOKEN|HUB_TOKEN)[\s=]+["']?[^\s$"']""")


def to_send(env: Mapping[str, str], options: Options) -> dict[str, str]:
    """The worker's settings as the user wrote them, and whatever else `options` ask for."""
    if EndpointSettings.load(env).load_balanced:
        raise ConfigError("This command makes queue endpoints: unset ENDPOINT_TYPE, or use RunPod's console.")
    settings = Settings.load(env)
    for name in options.extra_variables:
        if name not in env:
            shown = name.partition("=")[0]  # what follows may be a secret
            raise ConfigError(f"--env takes the name of a variable that is set, and {shown} is not.")
    wanted = {*_workers_variables(settings, env), *options.extra_variables, INIT_TIMEOUT}
    sent = {name: env[name] for name in sorted(wanted) if name in env}
    if not re.fullmatch(r"[1-9][0-9]{0,6}", sent.get(INIT_TIMEOUT, "1")):
        raise ConfigError(f"{INIT_TIMEOUT} is not accepted: it must be a whole number of seconds.")
    _refuse_secrets(sent, env[KEY], settings, options)
    if options.hf_secret:
        sent["HF_TOKEN"] = f"{{{{ RUNPOD_SECRET_{options.hf_secret} }}}}"
    elif options.send_hf_token:
        if not settings.hf_token:
            raise ConfigError("--send-hf-token has nothing to send: set HF_TOKEN.")
        sent["HF_TOKEN"] = settings.hf_token
    _check_models(sent)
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


def _refuse_secrets(sent: Mapping[str, str], runpod_key: str, settings: Settings, options: Options) -> None:
    for name, value in sent.items():
        if runpod_key in value:
            raise ConfigError(f"{name} holds your RunPod key, which no worker needs: it is never sent.")
        has_token = _HUB_TOKEN.search(value) or (settings.hf_token and settings.hf_token in value)
        if has_token and not options.send_hf_token:
            raise ConfigError(f"{name} holds a Hub token, which is sent only with --send-hf-token.")


def _check_models(sent: Mapping[str, str]) -> None:
    """The worker must have a model, and be able to fetch each one."""
    models = [] if "ENGINE_URL" in sent else model_names(Settings.load(sent))
    if not models:
        raise ConfigError(
            "The worker would run no model of its own: such an endpoint is made in the console."
        )
    for name in models:
        place = _local_place(name)
        if place:
            raise ConfigError(
                f"{name!r} is {place}, which RunPod's workers cannot read. "
                "Upload the model to the Hugging Face Hub, and name its repository."
            )


def first_model(env: Mapping[str, str]) -> str | None:
    """The model that the endpoint is named after. Another worker's variables may name it."""
    borrowed = Settings.borrowed(env)
    if "model_name" in borrowed:
        _, model = borrowed["model_name"]
        return str(model)
    return env.get("MODEL_NAME") or env.get("EMBEDDING_MODEL") or env.get("RERANK_MODEL")


def model_names(settings: Settings) -> list[str]:
    """Those that the worker fetches, adapters included."""
    named = (role.settings.model_name for role in roles(settings) if not role.settings.engine_url)
    return [*filter(None, named), *adapter_sources(settings).values()]


def _held_back(env: Mapping[str, str], sent: Mapping[str, str]) -> list[str]:
    """The variables that seem meant for a worker, and are not sent."""
    meant = {name.upper() for group in GROUPS for name in group.model_fields} | environ.dotenv().keys()
    meant.add("HF_ENDPOINT")  # the plan reads headers there
    meant.update(re.findall(r"\$\{?(\w+)", " ".join(sent.values())))
    settings = Settings.load(sent)
    if settings.engine == "vllm":
        meant |= vllm_variables.known_names()
    prefixes = backends.configured(settings).variable_prefixes
    others = env.keys() - {KEY, *sent, *shell.variables(sent.get("ENGINE_ARGS", ""))}
    return sorted(name for name in others if name in meant or name.startswith(prefixes))


def warnings(env: Mapping[str, str], sent: Mapping[str, str]) -> Iterator[str]:
    yield from misspelt(env)
    kept = _held_back(env, sent)
    if kept:
        token = ", and --send-hf-token the token" if "HF_TOKEN" in kept else ""
        yield f"Set here, and not sent: {', '.join(kept)}. --env NAME sends one{token}."
    for name, value in sent.items():
        for path in (word.rpartition("=")[2] for word in flags_in(name, value)):
            if os.path.isfile(path) or ("/" in path and os.path.isdir(path)):
                yield f"{name} names {path}, which is on this machine: the image must have it too."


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
