"""The endpoint that is wanted: from the flags, the project, the defaults, and what is live already."""

import contextlib
import functools
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.models import names
from stoker.check import choosing
from stoker.deploy import pools, record, secrets, state, variables, volumes
from stoker.deploy.api import Api, Json, is_load_balancer
from stoker.deploy.pools import Pool
from stoker.deploy.sizing import Sizer
from stoker.deploy.state import State
from stoker.platforms.http.settings import EndpointSettings
from stoker.project import bundle, image
from stoker.project.shape import Shape
from utils import logs
from utils.errors import ConfigError
from utils.settings import Settings

_NAME_CHARS = 60
_SLOW_BYTES_PER_S = 50 * 10**6  # of a download or a conversion
_INSTALL_MINUTES = 5  # at the most, with a slow mirror or large requirements
_JOB_TIMEOUT_S = 600  # the console's default. The API's is half of it
_IDLE_TIMEOUT_S = 300  # RunPod's own 5 s would have a second request pay for a second download
_MAX_WORKERS = 2
_BY_WAIT = {"type": "QUEUE_DELAY", "queueDelay": 4}  # the only scaler of a queue that takes an idle time-out
_LOAD_BALANCED = {"ENDPOINT_TYPE": "load-balancer", "PORT": "80", "PORT_HEALTH": "80"}
_STATE_KEYS = {"job_timeout": "timeout", "hf_secret": "$HF_TOKEN"}  # where not the flag's


@dataclass
class Wishes:
    name: str
    env: Mapping[str, str]  # this machine's variables
    flags: Shape
    file: Shape
    model: str | None  # the command's argument
    extra_variables: tuple[str, ...]
    send_hf_token: bool
    unset: tuple[str, ...]


def default_name(model: str) -> str:
    """The same for each spelling of one model, whatever its revision."""
    with contextlib.suppress(ConfigError):  # an Ollama name, or one that the plan refuses
        ref = names.parse(model)
        if ref.repo:
            model = f"{ref.repo} {ref.inner} {ref.quant}"
    without_secrets = logs.masked(model, ()).partition("?")[0]
    name = "-".join(["stoker", *re.findall(r"[a-z0-9_.]+", without_secrets.lower())])
    if len(name) <= _NAME_CHARS:
        return name
    return f"{name[: _NAME_CHARS - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class Plan:
    """Building one reads from RunPod and the Hub, and changes nothing. Each step needs those before it."""

    def __init__(self, wishes: Wishes, api: Api, existing: Json | None) -> None:
        self.wishes = wishes
        self._api = api
        self.live = state.of(existing) if existing else None
        self.wanted: State = {}
        self.env: dict[str, str] = {}
        self._written = variables.written(wishes.env, wishes.file)
        self.merge = record.Merge(self.live, self._keys_to_unset())
        self.is_load_balanced = self._is_load_balanced(existing)

        self._by_flag = self._variables_by_flag()
        self.choice: choosing.Choice | None = None  # why this engine, if nothing here names it
        self._keep_named_engine()
        self._settle_variables()
        self._settle_engine()
        self._pack()
        self._settle_volume()
        self._settle_gpus()
        self._settle_workers()
        self._settle_times()
        self.wanted["env"] = self.env | self._placeholders
        self.wanted = record.following(self.live, self.wanted, self.merge.sources)

    @property
    def request(self) -> Json:
        """To create the endpoint, or else to update it. It is empty if nothing differs."""
        if self.live:
            return state.update(self.wanted, state.differing(self.live, self.wanted))
        kind = "LOAD_BALANCER" if self.is_load_balanced else "QUEUE"
        return {
            "name": self.wishes.name,
            "type": kind,
            "flashboot": "FLASHBOOT",
            **state.creation(self.wanted),
        }

    def _settle(self, key: str, value_for: Callable[[Any], Any]) -> Any:
        flag, written = (getattr(shape, key) for shape in (self.wishes.flags, self.wishes.file))
        key = _STATE_KEYS.get(key, key)
        self.wanted[key] = self.merge.settle(key, flag, written, value_for)
        return self.wanted[key]

    def _settle_variable(self, name: str, default: str | None = None) -> None:
        key = record.key_of(name)
        value = self.merge.settle(
            key, self._by_flag.get(name), self._written.get(name), lambda given: given or default
        )
        if value is not None:
            self.env[name] = value

    def _keys_to_unset(self) -> list[str]:
        keys = []
        for name in self.wishes.unset:
            key = name.lstrip("-").replace("-", "_")
            if key in (*Shape.model_fields, "handler") and key not in ("name", "load_balancer"):
                keys.append(_STATE_KEYS.get(key, key))
            elif self.live and name in state.variables(self.live):
                keys += [record.key_of(name), f"--env {name}"]
            else:
                raise ConfigError(
                    f"--unset {name} is neither a variable of the endpoint nor a flag of its shape."
                )
        return keys

    def _is_load_balanced(self, existing: Json | None) -> bool:
        env = self.wishes.env
        by_variable = EndpointSettings.load(env).load_balanced if "ENDPOINT_TYPE" in env else None
        wishes = (self.wishes.flags.load_balancer, by_variable, self.wishes.file.load_balancer)
        wanted = next((wish for wish in wishes if wish is not None), None)
        if existing is None:
            return bool(wanted)
        is_now = is_load_balancer(existing)
        if wanted not in (None, is_now):
            raise ConfigError(
                f"{self.wishes.name} is a {'load balancer' if is_now else 'queue'}, and RunPod cannot change "
                "that. Deploy under another --name, or --delete it first."
            )
        return is_now

    def _variables_by_flag(self) -> dict[str, str]:
        """One that `--env` has sent before is sent again when its value here changes."""
        wishes = self.wishes
        live = state.variables(self.live) if self.live else {}
        names = list(wishes.extra_variables)
        for name in live:
            last_sent = self.merge.noted(f"--env {name}")
            if last_sent:
                self.merge.note(f"--env {name}", last_sent)
            if last_sent and name in wishes.env and state.digest(wishes.env[name]) != last_sent:
                names.append(name)
        sent = variables.by_flag(
            wishes.env, names, wishes.flags.hf_secret, send_hf_token=wishes.send_hf_token
        )
        for name in set(names) - {"HF_TOKEN"}:  # it may be someone else's token next time
            self.merge.note(f"--env {name}", state.digest(sent[name]))
        if wishes.model:
            sent["MODEL_NAME"] = wishes.model
        elif not variables.first_model(wishes.env):  # the live model stays
            sent |= {name: live[name] for name in variables.MODELS if name in live}
        return sent

    def _settle_variables(self) -> None:
        known = {*self._written, *self._by_flag, *(state.variables(self.live) if self.live else ())}
        defaults = _LOAD_BALANCED if self.is_load_balanced else {}
        for name in sorted(known | defaults.keys()):
            if not name.startswith(bundle.PREFIX):
                self._settle_variable(name, defaults.get(name))
        ports = [f"{self.env.get('PORT', 80)}/http"] if self.is_load_balanced else None
        self.wanted["ports"] = self.live["ports"] if self.live else ports
        variables.check_models(self.env)

    def _keep_named_engine(self) -> None:
        """Unlike other settings, ENGINE stays when it is no longer written down: the weights would decide."""
        was_written = self.merge.noted(record.key_of("ENGINE")) not in (None, state.digest(None))
        is_named = "ENGINE" in self._written or "ENGINE" in self._by_flag or self._names_image
        engine = self._live_engine
        if was_written and engine and not is_named:
            self._written["ENGINE"] = engine
            self.choice = choosing.Choice(engine, "an earlier deploy named it; --unset ENGINE drops that")

    @property
    def _names_image(self) -> bool:
        return bool(self.wishes.flags.image or self.wishes.file.image)

    @property
    def _live_engine(self) -> str | None:
        return state.variables(self.live).get("ENGINE") if self.live else None

    def _settle_engine(self) -> None:
        """The weights choose, unless ENGINE or an image of the user's says which engine it is."""
        is_named = "ENGINE" in self.env
        self._settle_image(self.env.get("ENGINE", ""))
        if is_named or not self._has_usual_image:
            self.sizer = self._sized()
            return
        self.choice = choosing.USUAL
        try:
            self.sizer = self._sized()
            if not self.sizer.unread or self._live_engine in (None, self.choice.engine):
                return
            self.choice = choosing.Choice(
                str(self._live_engine), "it runs now and the weights cannot be read"
            )
        except names.NotConverted as refusal:
            self.choice = choosing.after(refusal)
        del self.env["ENGINE"]
        self._settle_image(self.choice.engine)
        try:
            self.sizer = self._sized()
        except ConfigError as error:
            raise self.choice.explaining(error) from None

    @property
    def _has_usual_image(self) -> bool:
        """Whether the image is Stoker's choice, and not one that a flag, the project or the console gave."""
        return not self._names_image and self.merge.was_set_by_stoker("image", self.wanted["image"])

    def _sized(self) -> Sizer:
        wishes = self.wishes
        gpu_count = wishes.flags.gpu_count or wishes.file.gpu_count or (self.live and self.live["gpu_count"])
        return Sizer(self.env, Settings.load(wishes.env).hf_token, gpu_count or 1)

    def _settle_image(self, engine_name: str) -> None:
        engine = Settings.load({"ENGINE": engine_name}).engine
        named = self._settle("image", lambda given: given or image.of_engine(engine))
        self._settle("registry", lambda given: given)
        held = image.engine_in(named)
        if held and "ENGINE" in self.env and engine in image.CUDA and engine != held:
            raise ConfigError(f"ENGINE is {engine}, but the image's name says {held}. Change one of them.")
        self._settle_variable("ENGINE", held)

    def _pack(self) -> None:
        self.installs = image.is_an_engines(self.wanted["image"])
        self.bundle: bundle.Bundle | None
        if self.installs:
            self.bundle = bundle.for_engine_image(Path(), self.wanted["image"])
        else:
            self.bundle = bundle.for_stoker_image(Path())
        if self.bundle and self.bundle.has_handler:
            self.merge.note("handler", "own")
        elif self.merge.noted("handler"):
            raise ConfigError(
                f"{self.wishes.name} runs a project's handler, and this folder has no handler.py. Deploy "
                "from the project's folder, or add --unset handler to go without."
            )
        parts = self.bundle.variables if self.bundle else {}
        self.secrets = {secrets.name_for(self.wishes.name, part): part for part in parts.values()}
        self._placeholders = {
            variable: secrets.placeholder(secrets.name_for(self.wishes.name, part))
            for variable, part in parts.items()
        }
        if self.bundle:
            self.wanted |= {"entrypoint": self.bundle.entrypoint, "cmd": self.bundle.command}
        elif self.live and bundle.PREFIX not in str(self.live["entrypoint"]):  # the console's own
            self.wanted |= {"entrypoint": self.live["entrypoint"], "cmd": self.live["cmd"]}
        else:
            self.wanted |= {"entrypoint": None, "cmd": None}

    def _settle_volume(self) -> None:
        center = self.wishes.flags.data_center or self.wishes.file.data_center
        self.volumes = volumes.Volumes(self._api, center, self.sizer.disk_gb)
        mounted = self._settle("volume", self.volumes.mounts_for)
        if self.sizer.on_volume and not mounted:
            raise ConfigError(f"{self.sizer.on_volume[0]!r} lies on a volume: name that with --volume.")
        homes = self.volumes.data_centers(mounted)
        chosen = self._settle("data_center", lambda given: [given] if given else homes or None)
        if homes and chosen and not set(homes) & set(chosen):
            raise ConfigError(
                f"The volume is in {homes[0]}, so workers cannot run in {chosen[0]} (--data-center)."
            )
        self._centers = homes or chosen or []

    def _settle_gpus(self) -> None:
        usual_cuda = image.CUDA.get(self.sizer.settings.engine, image.CUDA["llama.cpp"])
        cuda = self._settle("min_cuda", lambda given: state.cuda(given or usual_cuda))
        self.cuda: str = cuda["minCudaVersion"] or usual_cuda
        catalogue = functools.cache(lambda count: pools.within(self._api.cards(count), self._centers))

        count: int | None = self._settle("gpu_count", lambda given: given)

        def placement(cards: tuple[str, ...] | None) -> Json:
            nonlocal count
            if cards:
                chosen = pools.named(cards, catalogue(count or 1), self.sizer, self.cuda, count or 1)
            else:
                in_use = self.live["gpu"]["pools"] if self.live else ()
                chosen = pools.cheapest(catalogue, self.sizer, self.cuda, count, in_use)
            count = chosen[0].count
            excluded = sorted(card for pool in chosen for card in pool.excluded)
            return {"pools": [pool.id for pool in chosen], "excludedTypes": excluded}

        gpu = self._settle("gpu", placement)
        # Where the number is free, it is the one that goes with the pools, whether those are new or kept.
        usual = count or (self.live["gpu_count"] if self.live else 1)
        settled = self._settle("gpu_count", lambda given: given or usual)
        self.pools: list[Pool] = pools.placed(gpu, settled, catalogue(settled), self.sizer)
        self._settle("disk", lambda given: given or self.sizer.disk_gb)

    def _settle_workers(self) -> None:
        least = self._settle("min_workers", lambda given: given or 0)
        most = self._settle("max_workers", lambda given: given or max(_MAX_WORKERS, least))
        if least > most:
            raise ConfigError(f"min_workers is {least}, which is more than max_workers, {most}.")
        jobs = min(pool.jobs_at_once(self.sizer) for pool in self.pools)
        usual = {"type": "REQUEST_COUNT", "requestCount": jobs} if self.is_load_balanced else _BY_WAIT
        scaling = self.wanted["scaling"] = self.merge.settle("scaling", None, None, lambda _: usual)
        takes_idle_timeout = self.is_load_balanced or scaling["type"] == _BY_WAIT["type"]
        idle_s = self._settle(
            "idle_timeout", lambda given: given or (_IDLE_TIMEOUT_S if takes_idle_timeout else None)
        )
        if idle_s and not takes_idle_timeout:
            self.wanted["scaling"] = _BY_WAIT

    def _settle_times(self) -> None:
        settings = self.sizer.settings
        usual_s = max(_JOB_TIMEOUT_S, settings.request_timeout or 0)
        self._settle("job_timeout", lambda given: round(1000 * (given or usual_s)))
        # Longer than STARTUP_TIMEOUT, so that Stoker reports a stuck engine before RunPod ends the worker.
        start_s = settings.startup_timeout + self.sizer.weights_bytes / _SLOW_BYTES_PER_S
        minutes = math.ceil(start_s / 60) + 1 + (_INSTALL_MINUTES if self.installs else 0)
        self._settle_variable(variables.INIT_TIMEOUT, str(60 * minutes))
        if not re.fullmatch(r"[1-9][0-9]{0,6}", self.env.get(variables.INIT_TIMEOUT, "1")):
            raise ConfigError(
                f"{variables.INIT_TIMEOUT} is not accepted: it must be a whole number of seconds."
            )
