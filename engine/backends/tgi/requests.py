"""A job's fields as TGI needs them."""

from engine.backends.common import fields
from engine.calls.request import Request
from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT, COMPLETIONS, ENGINE_ROUTES, TOKENIZE, Task

_CHANGES_NOTHING = {
    "top_p": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "seed": (-1,),
    "response_format": ({"type": "text"},),
}
_IGNORED = (
    "top_k min_p presence_penalty logit_bias ignore_eos echo suffix functions guided_choice guided_grammar "
    "structured_outputs"
)


def translate(request: Request) -> None:
    body = request.fields
    if request.path == TOKENIZE:
        fields.rename(body, "prompt", "inputs")
        fields.rename(body, "content", "inputs")
    elif request.generates:
        fields.normalise(request, penalty="repetition_penalty")
        if request.budget:
            raise request.budget.refusal("by TGI.")
        constraint = fields.constraint(body)
        if constraint in fields.OF_GGUF_ENGINES:
            fields.refuse(request, "TGI", constraint, hint="Use `response_format`.")
        _translate_sampling(request)
        if request.path == CHAT:
            _translate_chat(request)
        else:
            _translate_completion(request)
        request.default_limit = True  # TGI refuses a limit past the context, so ask again with what fits
    elif request.path in ENGINE_ROUTES:
        task = ENGINE_ROUTES[request.path].task
        hint = f" Use another ENGINE, and {task.value}." if task in (Task.EMBEDDING, Task.RERANK) else ""
        raise Unsupported(f"TGI has no {request.path}.{hint}", param="route")


def _translate_sampling(request: Request) -> None:
    body = request.fields
    if body.get("temperature") == 0:  # greedy, where these change nothing; yet `top_p` would turn sampling on
        for name in ("top_p", "top_k", "min_p"):
            body.pop(name, None)
    for name, values in _CHANGES_NOTHING.items():
        if name in body and body[name] in values:
            del body[name]
    if "seed" in body:
        body["seed"] = int(body["seed"]) % 2**63  # TGI takes no negative one
    fields.refuse(request, "TGI", *_IGNORED.split(), *fields.VLLM_ONLY)


def _translate_chat(request: Request) -> None:
    body = request.fields
    if "repetition_penalty" in body:  # chat has no such field, but reads `presence_penalty` + 2 as one
        penalty = body.pop("repetition_penalty")
        if type(penalty) not in (int, float):
            raise InvalidRequest("`repetition_penalty` must be a number.", param="repetition_penalty")
        body["presence_penalty"] = penalty - 2
    if body.get("tool_choice") == "none":
        body.pop("tools", None)
    wanted = body.get("response_format")
    if isinstance(wanted, dict) and "value" in wanted:  # already in TGI's own form
        return
    schema = fields.json_schema(request)
    if schema:
        if not isinstance(schema, dict) or "properties" not in schema:
            raise Unsupported(
                "`response_format` needs a schema with `properties` on TGI.", param="response_format"
            )
        body["response_format"] = {"type": "json", "value": schema}
    if "guided_regex" in body:
        body["response_format"] = {"type": "regex", "value": body.pop("guided_regex")}


def _translate_completion(request: Request) -> None:
    body = request.fields
    if body.get("logprobs") is False:
        del body["logprobs"]
    fields.refuse(request, "TGI", "logprobs", "response_format", "guided_regex", hint=f"Use {CHAT}.")
    if not all(isinstance(part, str) for part in fields.listed(body.get("prompt"))):
        raise Unsupported(f"`prompt` must be text for TGI: {COMPLETIONS} takes no token ids.", param="prompt")
