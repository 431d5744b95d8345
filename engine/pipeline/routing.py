"""Which of an engine's models a request means, and the list of them all."""

from collections.abc import Iterable, Sequence
from typing import Any

from engine.calls.errors import no_model
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.link import Link
from utils.routes import ENGINE_ROUTES, MODELS


def choose_model(link: Link, request: Request, profile: Profile) -> None:
    """Put the engine's own name for the model in the body, and note the name that the caller will see."""
    refusal = None if link.has_model_for(request.path) else no_model(request.path)
    if refusal:
        raise refusal
    request.counted_model = profile.served or ""
    wanted = request.fields.get("model")
    if request.adapter:
        request.fields["model"] = request.adapter
        request.model = request.counted_model = str(wanted)
        return
    name = profile.choose(wanted) if request.path in ENGINE_ROUTES else None
    if not name:
        return
    if wanted and wanted not in profile.models and not link.backend.normalised:
        return  # a server of unknown kind may serve names that it does not list, so it is asked first
    request.fields["model"] = profile.models[name]
    if link.backend.normalised or name != profile.models[name]:
        request.model = request.counted_model = name


async def listing(links: Sequence[Link], on_demand: Sequence[str], name: str | None) -> Any:
    """The reply to /v1/models, over all of a worker's engines; or the entry of the model that is named."""
    replies = []
    for link in links:
        # Listing a model does not load it.
        profile = (link.profile or _of_names([link.name])) if link.name else await link.ready()
        replies.append(profile.models_reply() if profile.models else await link.client.json(MODELS, None))
    if on_demand:
        replies.append(_of_names(on_demand).models_reply())
    reply = replies[0]
    if len(replies) > 1:
        reply = {"object": "list", "data": [model for one in replies for model in one["data"]]}
    if name is None:
        return reply
    entries = {entry["id"]: entry for entry in reply["data"]}
    return entries[_of_names(entries).named(name)]


def _of_names(names: Iterable[str]) -> Profile:
    return Profile({name: name for name in names}, slots=0)
