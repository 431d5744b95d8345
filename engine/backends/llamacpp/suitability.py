"""Refuses a GGUF that would answer its task with numbers that mean nothing, judging by its header."""

from engine.backends.common.bert import has_wordpiece
from engine.backends.llamacpp.options import Options
from engine.models.doubled import MARK
from engine.models.model_info import ModelInfo
from utils.errors import ConfigError
from utils.routes import Task


def check(name: str, info: ModelInfo, options: Options, task: Task | None) -> None:
    """`task` is None for the main model. A reranker whose header does not say what it is gets --reranking."""
    if not info.keys:
        return
    if _has_classifier(info) and (task is Task.RERANK or not options.embeds(info)):
        options.flags.words += options.default("RERANKING")
    found = options.task(info)
    is_made_to_embed = task is Task.EMBEDDING and found is not Task.RERANK and options.has("POOLING")
    if task and found is not task and not is_made_to_embed:
        fault: str | None = f"it is no {task.label} model. {_advice(task, found)}"
    elif found is Task.RERANK:
        fault = rerank_fault(info) or _pooling_fault(options)
    else:
        fault = None
    if fault:
        raise ConfigError(f"Cannot use {name!r} (MODEL_NAME): {fault}".strip())


def rerank_fault(info: ModelInfo) -> str | None:
    """Why this model would score wrongly, if it would."""
    if not info.tensors or MARK in info.keys:
        return None
    if not _has_classifier(info):
        return "it is no rerank model: it has no classifier, so its scores would mean nothing."
    if info.source_bytes:  # still to be converted, and the converter refuses a reranker that it cannot keep
        return None
    is_bert = info.keys.get("general.architecture") == "bert"
    if is_bert and not {"cls.weight", "cls.output.weight"} <= info.tensors.keys():
        return (
            "this GGUF lacks the reranker's pooler or classifier, so its scores would be wrong. "
            "Name the model's original repository, which Stoker converts, or set ENGINE=vllm."
        )
    labels = info.keys.get("bert.classifier.output_labels", [])
    if not isinstance(labels, list) or len(labels) > 1:
        return "it is no rerank model: its classifier has several labels."
    if has_wordpiece(info.keys) and not (is_bert and "token_types.weight" in info.tensors):
        return "llama.cpp would not give this kind of BERT's own scores. Set ENGINE=vllm."
    return None


def _has_classifier(info: ModelInfo) -> bool:
    if info.source_bytes:  # the tensors of a conversion that is still to come are not named
        return Options((), {}).task(info) is Task.RERANK
    return any(tensor.startswith("cls.") for tensor in info.tensors)


def _pooling_fault(options: Options) -> str | None:
    if options.value("POOLING") in (None, "rank"):
        return None
    return "it is a reranker, and --pooling in ENGINE_ARGS would turn its classifier off."


def _advice(task: Task, found: Task | None) -> str:
    if found in (Task.EMBEDDING, Task.RERANK):
        return f"Name it in {found.value}."
    return "To embed with it anyway, give --pooling in ENGINE_ARGS." if task is Task.EMBEDDING else ""
