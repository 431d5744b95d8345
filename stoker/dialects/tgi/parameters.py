"""A TGI request, checked by TGI's rules and worded as a completions body."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.backends.base import Backend
from engine.calls.profile import Profile
from stoker.dialects.completions import MAX_STOP_CHARS, MAX_STOPS
from utils import jsonio
from utils.errors import InvalidRequest, ModelNotFound, Unsupported, first_mistake
from utils.prompts import MARKDOWN_PICTURES
from utils.spelling import Spelling

MAX_BEST_OF = 2
MAX_TOP_N = 5
_ADDED_TOKENS = 2  # the most special tokens that a tokenizer adds to a text
_SAME_NAME = {"top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty"}
_SEEDS = 2**31 - 1  # TGI's seeds have 64 bits, and every engine takes one below this


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class Grammar(BaseModel):
    type: Annotated[Literal["json", "json_object", "json_schema", "regex"], BeforeValidator(_lower)]
    value: Any


class Parameters(BaseModel):
    """Unknown keys are ignored, as TGI ignores them."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    max_new_tokens: int | None = Field(None, gt=0, lt=2**32)
    do_sample: bool = False
    temperature: float = Field(1, gt=0)
    top_k: int | None = Field(None, gt=0, lt=2**31)
    top_p: float | None = Field(None, gt=0, lt=1)
    typical_p: float | None = Field(None, gt=0, lt=1)
    repetition_penalty: float | None = Field(None, gt=0)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]] = Field([], max_length=MAX_STOPS)
    seed: int | None = Field(None, ge=0, lt=2**64)
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(0, ge=0, le=MAX_TOP_N)
    best_of: int = Field(1, gt=0, le=MAX_BEST_OF)
    truncate: int | None = Field(None, gt=0)
    grammar: Grammar | None = None
    adapter_id: str | None = None
    watermark: bool = False

    @property
    def samples(self) -> bool:
        return self.do_sample or self.temperature != 1 or any((self.top_k, self.top_p, self.typical_p))


def read(body: dict[str, Any], stream: bool) -> tuple[str, Parameters]:
    """The prompt and the parameters, or InvalidRequest."""
    Spelling(("inputs", "parameters", "stream")).check(body)
    inputs = body.get("inputs")
    if not isinstance(inputs, str) or not inputs:
        hint = "" if "inputs" in body else " Legacy vLLM's dialect takes `prompt`, on /generate."
        raise InvalidRequest(f"`inputs` must be a string that is not empty.{hint}", param="inputs")
    params = _parameters_of(body)
    if params.best_of > 1 and (stream or params.seed is not None or not params.samples):
        raise InvalidRequest("`best_of` above 1 needs sampling, no `seed` and no stream.", param="best_of")
    return inputs, params


def _parameters_of(body: dict[str, Any]) -> Parameters:
    given = body.get("parameters")
    if given is None:
        given = {"do_sample": True}
    if not isinstance(given, dict):
        raise InvalidRequest("`parameters` must be an object.", param="parameters")
    Spelling(Parameters.model_fields).check(given)
    for name in Parameters.model_fields:
        if body.get(name) is not None and name not in given:
            raise InvalidRequest(f"`{name}` is not accepted here: put it in `parameters`.", param=name)
    try:
        return Parameters.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as failure:
        place, reason = first_mistake(failure)
        name = "".join(f"[{step}]" if step.isdecimal() else f".{step}" for step in place).removeprefix(".")
        raise InvalidRequest(f"`{name}` is not accepted: {reason}.", param=name.partition("[")[0]) from None


def check_adapter(name: str, profile: Profile) -> None:
    """On completions a worker with one model answers to any name, so an unknown adapter is refused here."""
    try:
        profile.named(name)
    except ModelNotFound as error:
        raise ModelNotFound(error.message, param="adapter_id") from None


def translated(inputs: str, params: Parameters, backend: Backend) -> dict[str, Any]:
    """The completions body. It has no `stop`: engines remove a stop string, and TGI keeps it."""
    most_tokens = len(inputs.encode(errors="replace")) + _ADDED_TOKENS  # a token has at least one byte
    may_truncate = params.truncate is not None and most_tokens > params.truncate
    _check_support(params, backend, may_truncate)
    body = {
        "prompt": inputs,
        MARKDOWN_PICTURES: True if "![](" in inputs else None,
        "model": params.adapter_id,
        "max_tokens": params.max_new_tokens,
        "temperature": params.temperature if params.samples else 0,
        "seed": None if params.seed is None else params.seed % _SEEDS,
        "logprobs": _logprobs(params, backend),
        "truncate_prompt_tokens": params.truncate if may_truncate else None,
        **params.model_dump(include=_SAME_NAME),
    }
    if params.grammar:
        body |= _constraint(params.grammar)
    return {name: value for name, value in body.items() if value is not None}


def _check_support(params: Parameters, backend: Backend, may_truncate: bool) -> None:
    unsupported = {
        "watermark": params.watermark,
        "decoder_input_details": params.decoder_input_details,
        "typical_p": params.typical_p and "typical_p" not in backend.extra_fields,
        "truncate": may_truncate and "truncate_prompt_tokens" not in backend.extra_fields,
    }
    for name, is_asked_for in unsupported.items():
        if is_asked_for:
            raise Unsupported(f"`{name}` is not supported with {backend.name} as the engine.", param=name)


def _logprobs(params: Parameters, backend: Backend) -> int | None:
    if params.top_n_tokens:
        return params.top_n_tokens
    needs_them = params.best_of > 1 or (params.details and "logprobs" in backend.extra_fields)
    return 1 if needs_them else None


def _constraint(grammar: Grammar) -> dict[str, Any]:
    value = grammar.value
    if grammar.type == "regex":
        if not isinstance(value, str):
            raise InvalidRequest("`grammar.value` must be a regular expression.", param="grammar")
        return {"guided_regex": value}
    if isinstance(value, str) and not jsonio.too_wide(value):
        with contextlib.suppress(ValueError):  # it stays a string, which is refused below
            value = jsonio.loads(value)
    if grammar.type == "json_schema" and isinstance(value, dict):
        value = value.get("schema", value)
    if not isinstance(value, dict):
        raise InvalidRequest("`grammar.value` must be a JSON schema.", param="grammar")
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": value}}}
