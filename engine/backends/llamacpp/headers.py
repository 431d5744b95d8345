"""What is known of the model that llama-server is to load, from as little of its header as will do."""

import contextlib
import dataclasses
import logging
import os
import tempfile
from pathlib import Path

from engine import models
from engine.backends.llamacpp import probe
from engine.backends.llamacpp.options import Options
from engine.launch import Planner
from engine.models import model_info
from engine.models.model_info import ModelInfo
from engine.runtime.diagnosis import Cause
from utils.errors import ConfigError
from utils.routes import Task

log = logging.getLogger("stoker.engine")


def of_model(name: str, program: list[str], options: Options, planner: Planner, has_gpu: bool) -> ModelInfo:
    if options.named_model():
        info = _info_by_flags(options, planner, has_gpu)
    else:
        info = _info_by_name(name, program, options, planner, has_gpu)
    if planner.text_only or options.has("MMPROJ") or options.flags.has("--no-mmproj", "--no-mmproj-offload"):
        return dataclasses.replace(info, projector_bytes=0)
    return info


def _info_by_name(
    name: str, program: list[str], options: Options, planner: Planner, has_gpu: bool
) -> ModelInfo:
    """Before a download, the engine is shown the header: it may be too old for the model."""
    on_disk = planner.locate(name, gguf=True)
    needs_sizes = has_gpu or planner.dry_run or planner.task or planner.is_sizing
    if on_disk and on_disk.path.is_file() and (planner.fetching or not needs_sizes):
        return brief(on_disk.path, options)
    if planner.fetching:  # for another machine, so all that matters is whether it brings a base
        info = planner.model_info(name, gguf=True)
        return info if info.is_adapter else ModelInfo()
    with tempfile.TemporaryDirectory() as folder:
        stub = Path(folder, "header.gguf")
        info = planner.model_info(name, gguf=True, stub=stub)
        complaint = probe.too_old_for(program, stub) if stub.exists() else None
        if complaint:
            message = f"Cannot use {name!r}: {Cause.TOO_OLD.value}. It said: {complaint.strip()}"
            if not planner.dry_run:
                raise ConfigError(message)
            log.warning("On this machine: %s", message)
    return info


def _info_by_flags(options: Options, planner: Planner, has_gpu: bool) -> ModelInfo:
    """For a model that the engine's own options name, and that the engine may fetch itself."""
    path = options.value("MODEL")
    if path:
        if planner.dry_run and not (planner.settings.engine_command or os.path.isfile(path)):
            raise ConfigError(f"There is no file {path!r} (--model in ENGINE_ARGS, or LLAMA_ARG_MODEL).")
        if has_gpu or planner.dry_run:
            return model_info.of_disk(Path(path))
        return brief(Path(path), options)
    name = hub_name(options)
    if has_gpu and name:
        try:
            return planner.model_info(name, gguf=True)
        except ConfigError as error:
            return ModelInfo(unread=error.message)
    return ModelInfo(unread="The engine fetches the model itself.")


def hub_name(options: Options) -> str | None:
    """The model that --hf-repo and --hf-file name, in the form of MODEL_NAME."""
    repository = None if options.value("MODEL") else options.value("HF_REPO")
    file = options.flags.value("-hff", "--hf-file") or options.env.get("LLAMA_ARG_HF_FILE")
    return f"{repository.partition(':')[0]}/{file}" if repository and file else repository


def brief(path: Path, options: Options) -> ModelInfo:
    """With no GPU to fit, the keys before the vocabulary are enough, and take no time to read.

    A model that may be a reranker is judged by its tensors, so its whole header is read.
    """
    info = ModelInfo(models.gguf_metadata(path) if path.is_file() else {})
    is_encoder = info.keys.get(f"{info.keys.get('general.architecture')}.attention.causal") is False
    may_rerank = options.task(info) is Task.RERANK or is_encoder
    return model_info.of_disk(path) if info.keys and may_rerank else info


def of_draft(options: Options, planner: Planner) -> ModelInfo | None:
    path = options.value("SPEC_DRAFT_MODEL")
    if path:
        return model_info.of_disk(Path(path))
    repository = options.value("SPEC_DRAFT_HF_REPO")
    if repository:
        with contextlib.suppress(ConfigError):  # the engine fetches it, and may accept a name that we do not
            return planner.model_info(repository, gguf=True)
    return None
