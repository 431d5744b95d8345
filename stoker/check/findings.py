"""Plans a start as a worker would, here and on common cards, and looks for mistakes."""

import contextlib
import dataclasses
import difflib
import logging
import logging.handlers
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from engine import backends, shares
from engine.fitting import DoesNotFit, Fit
from engine.launch import Launch, Planner
from engine.loading.sources import Sources
from engine.models.names import NotConverted
from engine.roles import Role, roles
from engine.runtime.machine import Machine, UnknownGpuMemory
from stoker.all_settings import GROUPS, VARIABLES
from stoker.check import choosing
from stoker.platforms.http.settings import EndpointSettings
from stoker.project import shape
from utils import logs
from utils.errors import ConfigError, FaultyHost, StokerError
from utils.settings import Settings, environ, other_workers
from utils.settings.environ import SettingsGroup

CARDS = (16, 24, 48, 80, 141)
_SIMILAR = 0.88  # MODEL_NAEM is 0.90 like MODEL_NAME, and HF_TOKEN_PATH 0.76 like HF_TOKEN
_SHORTEST_COMPARED = 6  # names such as PORT are too like other programs'


class Plan(NamedTuple):
    """A start on one set of GPUs."""

    launch: Launch | None = None  # None if it is refused
    fit: Fit | None = None  # if it is refused, the smallest that was tried
    refusal: str = ""
    beside: "Mapping[str, Plan]" = MappingProxyType({})  # the other models' plans, by their setting's name
    is_unsized: bool = False  # it is refused because the GPU's memory is not known
    groups: Sequence[shares.Group] = ()  # with EXTRA_MODELS, the chat models that stay loaded together

    @property
    def fits(self) -> bool | None:
        """None if there is no GPU, or the model cannot be sized."""
        if self.refusal:
            return None if self.is_unsized else False
        return True if self.fit and self.fit.need and self.fit.gpus else None

    @property
    def command(self) -> list[str]:
        return logs.masked_words(self.launch.command, self.launch.environment) if self.launch else []


@dataclasses.dataclass
class Findings:
    env: dict[str, str]
    groups: list[SettingsGroup]
    settings: Settings
    machine: Machine = dataclasses.field(default_factory=Machine)
    plan: Plan = dataclasses.field(default_factory=Plan)
    cards: dict[int, Plan] = dataclasses.field(default_factory=dict)  # by gigabytes
    notes: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)  # mistakes, apart from the fit
    choice: choosing.Choice | None = None  # if ENGINE is not set

    @property
    def fits(self) -> bool | None:
        """With no GPU here and none stated, whether any of the cards would do."""
        if self.plan.fits is not None or self.plan.is_unsized or not self.cards:
            return self.plan.fits
        return any(plan.fits for plan in self.cards.values())

    def masked(self, text: str) -> str:
        settings = self.settings
        words = [
            *settings.engine_command,
            *settings.engine_args,
            *settings.extra_model_args,
            *settings.embedding_args,
            *settings.rerank_args,
        ]
        return logs.masked(text, logs.secrets_in(words, self.env))


def examine(gpu_gb: Sequence[float], load_handler: Callable[[], object]) -> Findings:
    """`gpu_gb` stands in for this machine's GPUs. A setting that no start would take raises ConfigError."""
    environ.export_files()
    env = environ.environment()
    found = Findings(env, [group.load(env) for group in GROUPS], Settings.load(env))
    found.notes += other_workers.notices(env, found.settings.engine)
    found.problems += misspelt(env)
    for step in (shape.from_file, load_handler):
        try:
            with _printing_to_stderr():
                step()
        except ConfigError as error:
            found.problems.append(error.message)
    missing = [folder for folder in Sources(found.settings.lora_sources).folders if not folder.is_dir()]
    found.notes += [f"LORA_SOURCES names {folder}, which is no folder on this machine." for folder in missing]
    backends.configured(found.settings)  # refuses an engine that does not exist
    if not all(role.settings.engine_url for role in roles(found.settings)):
        _plan_on_fitting_engine(found, gpu_gb)
    return found


def _plan_on_fitting_engine(found: Findings, gpu_gb: Sequence[float]) -> None:
    is_chosen = found.settings.is_set("engine") or found.settings.engine_command
    try:
        _plan_starts(found, gpu_gb)
        found.choice = None if is_chosen else choosing.USUAL
        return
    except NotConverted as refusal:
        if is_chosen:
            raise
        found.choice = choosing.after(refusal)
    engine = found.choice.engine
    found.settings = Settings.load({**found.env, "ENGINE": engine})
    found.notes.append(f"`stoker deploy` sets ENGINE={engine} itself. To start a worker another way, set it.")
    try:
        _plan_starts(found, gpu_gb)
    except ConfigError as error:
        raise found.choice.explaining(error) from None


def _plan_starts(found: Findings, gpu_gb: Sequence[float]) -> None:
    on_platform = "RUNPOD_WEBHOOK_GET_JOB" in found.env or EndpointSettings.load(found.env).load_balanced
    found.machine = Machine.detect()
    if not found.machine.usable_gpus:  # GPU_MEMORY_GB then describes another machine
        gpu_gb = gpu_gb or found.settings.gpu_memory_gb
    planner = Planner(found.settings, found.machine, port=0, on_platform=on_platform, dry_run=True)
    with _collected_log() as notes:
        try:
            found.plan = _plan(_on_cards(planner, gpu_gb) if gpu_gb else planner)
        except UnknownGpuMemory as error:
            found.plan = Plan(refusal=error.message, is_unsized=True)
            found.problems.append(error.message)
    for size in CARDS:
        with _collected_log() as notes_on_largest:
            found.cards[size] = _plan(_on_cards(planner, [size]))
    if found.plan.fits is None:  # only a plan for a GPU logs why the model cannot be sized
        notes += notes_on_largest
    wanted = found.settings.max_model_len
    given = found.plan.fit.context if found.plan.launch and found.plan.fit else None
    if wanted and given and given < wanted:
        found.notes.append(f"MAX_MODEL_LEN is {wanted:,}, but the model gives a request only {given:,}.")
    found.cards = {size: plan for size, plan in found.cards.items() if plan.fits is not None}
    found.notes += dict.fromkeys(record.getMessage() for record in notes)


def plan_on_cards(planner: Planner, gpu_gb: Sequence[float]) -> Plan:
    """A start on GPUs of these sizes, with nothing logged. `planner` keeps the headers that it has read."""
    with _collected_log():
        return _plan(_on_cards(planner, gpu_gb))


def _on_cards(planner: Planner, gpu_gb: Sequence[float]) -> Planner:
    settings = planner.settings.model_copy(update={"gpu_memory_gb": tuple(gpu_gb)})
    machine = Machine(tuple(f"{size:g} GB" for size in gpu_gb), len(gpu_gb))
    return dataclasses.replace(planner, settings=settings, machine=machine)


def _plan(planner: Planner) -> Plan:
    """The main model's plan, with the others `beside` it. Without a main model, the last side model's."""
    started = [role for role in roles(planner.settings) if not role.settings.engine_url]
    chats = [role for role in started if not role.task]
    plans: dict[str, Plan] = {}
    groups: list[shares.Group] = []
    try:
        for role in started:
            if len(chats) > 1 and role is chats[0]:
                groups = shares.share_out([(chat, chat.adopted(planner)) for chat in chats])
            plans[role.setting] = _plan_of(role, planner)
    except (DoesNotFit, FaultyHost) as error:
        smallest = error.fit if isinstance(error, DoesNotFit) else None
        return Plan(None, smallest, error.message, plans)
    first = plans.pop((chats or started[-1:])[0].setting)
    return first._replace(beside=plans, groups=groups)


def _plan_of(role: Role, planner: Planner) -> Plan:
    backend = backends.configured(role.settings)
    try:
        with role.planning(backend):
            launch = backend.plan(role.adopted(planner))
    except UnknownGpuMemory:
        raise
    except StokerError as error:
        raise role.reworded(error) from None
    return Plan(launch, launch.fit)


def misspelt(env: Mapping[str, str]) -> Iterator[str]:
    compared = [name for name in VARIABLES if len(name) >= _SHORTEST_COMPARED]
    for name in sorted(env.keys() - VARIABLES - other_workers.ALIASES - other_workers.RETIRED.keys()):
        if name != name.upper() and name.upper() in env:  # it is judged in upper case
            continue
        for meant in difflib.get_close_matches(name.upper(), compared, 1, _SIMILAR):
            if meant not in env:
                yield f"{name} is not a setting, and is ignored. Did you mean {meant}?"


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Whatever a handler or its subprocesses print as it loads would spoil the JSON on stdout."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def _collected_log() -> Iterator[list[logging.LogRecord]]:
    """Yields the records that Stoker logs meanwhile, which are not printed."""
    logger = logging.getLogger("stoker")
    collector = logging.handlers.BufferingHandler(sys.maxsize)
    level = logger.level
    handlers = logger.handlers
    logger.setLevel(logging.INFO)
    logger.handlers = [collector]
    try:
        yield collector.buffer
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
